"""The engine as RL and evaluation use it: many samples, several turns, and settings for each request."""

import json
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import transformers

from samesum import Engine, InputError, SamplingParams
from tests.checkpoints import save_small, save_tokenizer

pytestmark = pytest.mark.usefixtures("borrowed_ranks")
LONG, SAMPLED = list(range(1, 63)), {"max_tokens": 5, "temperature": 1.0, "seed": 3}
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<eos>{% endfor %}{{ 'the' * add_generation_prompt }}"
MIXED = [
    SamplingParams(max_tokens=4, n=2, temperature=0.8, top_k=5, top_p=0.9, logprobs=2, seed=1),
    SamplingParams(max_tokens=4, repetition_penalty=0.2),
    SamplingParams(max_tokens=3, temperature=2, min_p=0.9, logprobs=20, logprobs_mode="processed_logprobs"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save_small(tmp_path_factory.mktemp("model"), num_hidden_layers=1, vocab_size=100)
    return save_tokenizer(folder, chat_template=TEMPLATE)


@pytest.fixture(scope="module")
def engine(folder, device, borrowed_ranks):
    """Its cache has three pages."""
    with Engine(folder, device=device, tp=2, kv_cache_tokens=192) as engine:
        yield engine


@pytest.fixture(scope="module")
def plain(folder, device, borrowed_ranks):
    with Engine(folder, device=device, enable_prefix_caching=False, max_num_seqs=1) as engine:
        yield engine


def test_sharing_and_preemption_change_no_bit_and_n_is_n_copies(engine, plain):
    samples = engine.generate([LONG, LONG + [7] * 4], n=3, **SAMPLED)
    assert samples == plain.generate([LONG] * 3 + [LONG + [7] * 4] * 3, **SAMPLED)
    assert len({tuple(sample.token_ids) for sample in samples}) == 6
    assert engine.stats.preemptions and engine.stats.cached_tokens and not plain.stats.cached_tokens


def test_jax_predicts_each_requests_own_settings(engine, folder, device):
    reference, prompts = Engine(folder, backend="jax", device=device), [LONG + [7] * 4, [5, 6], [9]]
    first, _, repeating, narrow = found = engine.generate(prompts, params=MIXED)
    assert found == reference.generate(prompts, params=MIXED) and reference.stats.cached_tokens == 64
    assert engine.score(prompts[1:], temperature=0.7) == reference.score(prompts[1:], temperature=0.7)
    for token, logprob, top in zip(first.token_ids, first.logprobs, first.top_logprobs, strict=True):
        assert top[token] == logprob and len(top) in (2, 3)
    assert repeating.top_logprobs is None and set(repeating.token_ids) <= {5, 6}
    assert all(len(top) < 20 and np.exp(list(top.values())).sum() == pytest.approx(1) for top in narrow.top_logprobs)


def test_processed_logprobs_are_those_of_score_at_that_temperature(engine):
    [new] = engine.generate([[5]], **SAMPLED | {"temperature": 0.7}, logprobs_mode="processed_logprobs")
    tempered, raw = (engine.score([[5, *new.token_ids]], temperature=t)[0].logprobs for t in (0.7, 1))
    assert new.logprobs == tempered != raw


FILTERS = {"temperature": 0.8, "top_k": 12, "top_p": 0.9, "min_p": 0.02, "repetition_penalty": 1.4}


@pytest.mark.parametrize("names", [FILTERS, ["top_k"], ["top_p"], ["min_p"], ["repetition_penalty"]], ids="-".join)
def test_processed_logprobs_are_those_of_score_under_the_same_filters(engine, plain, names):
    settings = {"temperature": 1.0} | {name: FILTERS[name] for name in names}
    samples = engine.generate([LONG, [5]], max_tokens=6, logprobs=3, logprobs_mode="processed_logprobs", **settings)
    sequences = [sample.prompt_token_ids + sample.token_ids for sample in samples]
    scores = engine.score(sequences, logprobs=3, entropy=True, **settings)
    assert scores == plain.score(sequences, logprobs=3, entropy=True, **settings)
    for sample, score, raw in zip(samples, scores, engine.score(sequences), strict=True):
        assert sample.logprobs == score.logprobs[-6:] != raw.logprobs[-6:]
        assert sample.top_logprobs == score.top_logprobs[-6:]


def test_scores_have_the_entropy_of_their_top_logprobs_and_keep_their_own_token(engine):
    [bare] = engine.score([LONG], temperature=0.8)
    [whole] = engine.score([LONG], temperature=0.8, logprobs=100, entropy=True)
    assert bare.top_logprobs is None and bare.entropies is None and whole.logprobs == bare.logprobs
    logprobs = np.array([list(top.values()) for top in whole.top_logprobs])
    assert logprobs.shape == (61, 100) and [next(iter(top)) for top in whole.top_logprobs] == bare.best_token_ids
    np.testing.assert_allclose(whole.entropies, -(np.exp(logprobs) * logprobs).sum(axis=1), rtol=1e-5)

    narrow, single = engine.score([LONG, [5]], temperature=0.8, top_k=1, logprobs=20, entropy=True)
    assert narrow.entropies == whole.entropies and single.entropies == single.top_logprobs == []
    for token, best, top in zip(LONG[1:], narrow.best_token_ids, narrow.top_logprobs, strict=True):
        assert top.keys() == {token, best} and np.exp(list(top.values())).sum() == pytest.approx(1)


def test_jax_predicts_scores_under_filters_in_any_chunks(engine, folder, device):
    prompts = [LONG + LONG[:9], [5, 6, 5, 7]]
    options = FILTERS | {"logprobs": 4, "entropy": True}
    reference = Engine(folder, backend="jax", device=device, max_num_batched_tokens=16)
    assert engine.score(prompts, **options) == reference.score(prompts, **options)


@pytest.mark.parametrize("options", [{"top_p": 0}, {"logprobs": -1}, {"entropy": 0.1}, {"repetition_penalty": 0}])
def test_bad_options_of_score_are_refused(engine, options):
    with pytest.raises(InputError, match="; use "):
        engine.score([[5, 6]], **options)


def test_a_stop_ends_the_tokens_and_is_left_out_of_the_text(engine):
    settings = SAMPLED | {"max_tokens": 12, "temperature": 50}
    [whole] = engine.generate("the", **settings)
    [three] = engine.generate("the", **settings | {"max_tokens": 3})
    stop = whole.text[len(three.text) - 1 : len(three.text) + 1]  # across two tokens
    by_text, by_token = (
        engine.generate("the", **settings, **own)[0]
        for own in ({"stop": ["never", stop]}, {"stop_token_ids": [whole.token_ids[3]]})
    )
    assert by_text.token_ids == by_token.token_ids == whole.token_ids[:4]
    assert (by_text.text, by_text.stop_reason, by_text.finish_reason) == (three.text[:-1], stop, "stop")
    assert (by_token.text, by_token.stop_reason, whole.finish_reason) == (three.text, whole.token_ids[3], "length")


def test_a_text_keeps_its_first_space_under_sentencepiece(tmp_path, device):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"▁w{n}": n for n in range(211)}, "▁w0"))
    words.decoder = tokenizers.decoders.Metaspace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(save_small(tmp_path))
    with Engine(tmp_path, device=device, layers=1) as engine:
        with pytest.warns(UserWarning, match="n gives copies"):
            whole, _ = engine.generate([[1, 2]], max_tokens=2, n=2)
        assert whole.text == " w{} w{}".format(*whole.token_ids)
        assert engine.generate([[1, 2]], stop=" w")[0].token_ids == whole.token_ids[:1]


def test_chat_applies_the_template(engine):
    messages, expected = [{"role": "user", "content": "the cat"}], engine.generate("user: the cat<eos>the", **SAMPLED)
    assert engine.chat(messages, **SAMPLED) == engine.generate({"messages": messages}, **SAMPLED) == expected
    in_parts = [{"role": "user", "content": [{"type": "text", "text": "the cat"}]}]
    assert engine.chat([in_parts, messages], max_tokens=1)[0].prompt_token_ids == expected[0].prompt_token_ids
    template = {"chat_template": "{{ tools[0].name }}{{ end }}", "end": " sat"}
    with_tools = {"messages": messages, "tools": [{"name": "the"}], "chat_template_kwargs": template}
    assert engine.score(with_tools)[0].token_ids == engine.encode("the sat")
    assert engine.score({"messages": messages})[0].token_ids == engine.encode("user: the cat<eos>")


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_slow_request_holds_up_no_turn_and_a_next_turn_finds_its_history(folder, device, plain, replicas):
    with Engine(folder, device=device, dp=replicas) as engine:
        slow, dropped, first = (engine.submit(x, max_tokens=n) for x, n in (([3], 40), ([4], 40), (LONG, 4)))
        ended = {}
        for id, generation in engine.finished():
            ended[id] = generation
            if id == first:
                second = engine.submit([*LONG, *generation.token_ids, 9], **SAMPLED)
                engine.abort(dropped)
                assert engine.generate([[8]], max_tokens=2) == plain.generate([[8]], max_tokens=2)
                with pytest.raises(InputError, match="2 requests are unfinished"):
                    engine.load_weights({"model.norm.weight": np.ones(72)})
        assert list(ended) == [first, second, slow] and engine.stats.cached_tokens == 64
    assert [ended[second]] == plain.generate([ended[second].prompt_token_ids], **SAMPLED)
    assert [ended[slow]] == plain.generate([[3]], max_tokens=40)


def test_submitted_requests_outlive_the_ranks_and_a_loop_that_is_left(engine):
    expected = engine.generate([[5]], n=2, **SAMPLED)
    quick, both = engine.submit([6], max_tokens=1), engine.submit([5], n=2, **SAMPLED)
    loop = engine.finished()
    assert next(loop)[0] == quick
    engine.close()
    with pytest.raises(InputError, match="was closed"):
        next(loop)
    assert list(engine.finished()) == [(both, sample) for sample in expected]
    with pytest.warns(UserWarning, match="submitted twice with one seed"):
        ids = [engine.submit([5], **SAMPLED) for _ in range(2)]
    for id in (*ids, quick):
        engine.abort(id)
    assert not list(engine.finished())


def test_the_cache_grows_under_its_graphs_and_keeps_its_pages(device):
    long = [list(range(1000)) * 3] if device == "cuda" else [LONG * 3]
    with Engine("tiny", layers=1, device=device) as engine, Engine("tiny", layers=1, device=device) as fresh:
        first = engine.generate([LONG * 2], max_tokens=3)
        fresh.generate([[n] * 99 for n in range(300 if device == "cuda" else 0)] + long, max_tokens=1)
        assert engine.generate(long, max_tokens=3) == fresh.generate(long, max_tokens=3)
        captures, cached = engine.stats.captures, engine.stats.cached_tokens
        engine.score([[n] * 99 for n in range(300 if device == "cuda" else 9)])
        assert engine.generate([LONG * 2], max_tokens=3) == first
        assert (engine.stats.captures, engine.stats.cached_tokens) == (captures, cached + 64)


def test_new_weights_empty_the_cache(folder, device):
    with Engine(folder, device=device) as engine:
        before = engine.generate([LONG * 2], max_tokens=1)
        engine.load_weights({"model.layers.0.self_attn.v_proj.weight": np.ones((48, 72))})
        assert engine.generate([LONG * 2], max_tokens=1) != before and not engine.stats.cached_tokens
        assert engine.generate([LONG * 2], max_tokens=1) != before and engine.stats.cached_tokens


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: x.generate("a", n=0), "n is 0"),
        (lambda x: x.generate("a", top_k=2.5), "top-k is 2.5"),
        (lambda x: x.generate("a", min_p=float("nan")), "min-p is nan"),
        (lambda x: x.generate("a", repetition_penalty=0), "repetition penalty is 0"),
        (lambda x: x.generate("a", stop=["a", ""]), "texts that are not empty"),
        (lambda x: x.generate("a", stop_token_ids=[100]), r"prompts\[0\]: stop token 100 is out of range"),
        (lambda x: x.generate("a", logprobs=True), "logprobs is True"),
        (lambda x: x.generate("a", logprobs_mode="raw_logits"), "'raw_logits' is not supported"),
        (lambda x: x.generate("a", params=MIXED), "3 params for 1 prompts"),
        (lambda x: x.generate("a", params={"n": 2}), "params has a dict"),
        (lambda x: x.generate("a", params=MIXED[0], top_k=3), "top_k has no effect beside params"),
        (lambda x: x.score("a", temperature=0), "the temperature is 0"),
        (lambda x: x.submit(["a", "b"]), "the prompt is"),
        (lambda x: x.submit("a", best_of=2), "no setting best_of"),
        (lambda x: x.abort(10**6), "no request 1000000"),
        (lambda x: x.chat("hello"), "the conversations are a str"),
        (lambda x: x.chat([{"role": "user"}]), 'has no "content"'),
        (lambda x: x.chat([{"role": "user", "content": "a"}], chat_template="{{ raise_exception('no') }}"), "it: no"),
        (lambda _: Engine(backend="jax").chat([{"role": "user", "content": "a"}]), "tiny has no chat template"),
        (lambda _: Engine(gpu_memory_utilization=90), "at most 1"),
    ],
)
def test_bad_settings_are_refused_before_any_work(plain, call, cause):
    steps = plain.stats.steps
    with pytest.raises(InputError, match=cause):
        call(plain)
    assert plain.stats.steps == steps and not list(plain.finished())


def test_the_command_takes_the_same_settings(samesum, folder, device, plain):
    Path("prompts.csv").write_text("id,prompt,stop,top_k\n7,the cat,E,\n8,the mat,,1\n")
    flags = ("--n", 2, "--temperature", 1, "--max-tokens", 3, "--logprobs", 1, "--min-p", 0.1, "--chat", "--out", "out")
    assert samesum("generate", "--model", folder, "--device", device, "--prompts", "prompts.csv", *flags).status == 0
    lines = [json.loads(line) for line in Path("out").read_text().splitlines()]
    params = [SamplingParams(n=2, temperature=1, max_tokens=3, logprobs=1, min_p=0.1, top_k=k) for k in (0, 1)]
    expected = plain.chat([[{"role": "user", "content": text}] for text in ("the cat", "the mat")], params=params)
    assert [(x["id"], x["logprobs"]) for x in lines] == list(zip("7788", (x.logprobs for x in expected), strict=True))
    assert lines[3]["top_logprobs"][0] == {str(lines[3]["token_ids"][0]): lines[3]["logprobs"][0]}
    assert samesum("score", "--model", folder, "--device", device, "--prompts", "out")[::2] == (0, "")
