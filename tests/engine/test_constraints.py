"""Masks, biases and penalties, as an engine's user sees them."""

import json
import re
from collections import Counter
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest

from samesum import Engine, InputError, SamplingParams
from tests.checkpoints import save_small, save_tokenizer

pytestmark = pytest.mark.usefixtures("borrowed_ranks")
HAS_LLGUIDANCE = find_spec("llguidance") is not None
needs_llguidance = pytest.mark.skipif(not HAS_LLGUIDANCE, reason="needs the extra grammars")
# A run on a GPU may skip nothing, and may lack the extra. There a grammar is a mask like that of allowed_token_ids.
on_cpu_only = pytest.mark.parametrize("device", ["cpu"], indirect=True, scope="module")
LONG = list(range(1, 62))
END = 0
SAMPLED = SamplingParams(max_tokens=6, temperature=1.0, seed=3)
PROCESSED = replace(SAMPLED, logprobs=100, logprobs_mode="processed_logprobs")
ALL_AT_ONCE = replace(
    PROCESSED,
    min_tokens=3,
    allowed_token_ids=[END, 7, 40, 41, 99],
    logit_bias={7: 0.3, 99: -0.7, 50: 100, END: -3},
    repetition_penalty=1.3,
    frequency_penalty=0.37,
    presence_penalty=-0.9,
)
MIXED = [
    ALL_AT_ONCE,
    SAMPLED,
    SamplingParams(max_tokens=6, frequency_penalty=-0.3, presence_penalty=0.1, logprobs=2),
    replace(PROCESSED, allowed_token_ids=[98, 3], top_k=5, top_p=0.9),
    replace(SAMPLED, logit_bias={END: 100}, min_tokens=4),
]
WITH_GRAMMARS = [
    replace(PROCESSED, regex="(the|cat| on){2,3}", max_tokens=12, frequency_penalty=0.5),
    ALL_AT_ONCE,
    replace(SAMPLED, regex="a+", logit_bias={END: 100}, min_tokens=4),
    replace(SAMPLED, choice=["cat", "the cat"], max_tokens=8, min_tokens=8),
    replace(SAMPLED, choice=["the"], ignore_eos=True),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save_small(tmp_path_factory.mktemp("model"), num_hidden_layers=1, vocab_size=100, eos_token_id=END)
    return save_tokenizer(folder)


@pytest.fixture(scope="module")
def engine(folder, device, borrowed_ranks):
    """Its cache has three pages."""
    with Engine(folder, device=device, tp=3, kv_cache_tokens=192, enforce_eager=False) as engine:
        yield engine


@pytest.fixture(scope="module")
def plain(folder, device, borrowed_ranks):
    with Engine(folder, device=device, enable_prefix_caching=False, max_num_seqs=1, enforce_eager=True) as engine:
        yield engine


def prompts_for(params):
    """Return prompts that are about to need a second page."""
    return [[*LONG, 70 + index] for index in range(len(params))]


def generate_both_ways(params, engine, plain):
    """Check that a crowded batch on three ranks equals each request alone on one, and return it."""
    prompts = prompts_for(params)
    before = engine.stats
    together = engine.generate(prompts, params=params)
    assert engine.stats.preemptions > before.preemptions and engine.stats.graph_steps > before.graph_steps
    assert together == plain.generate(prompts, params=params)
    return together


@pytest.mark.slow
def test_jax_predicts_them_in_short_chunks(plain, folder, device):
    params = MIXED + (WITH_GRAMMARS if HAS_LLGUIDANCE else [])
    prompts = [prompt[-20:] for prompt in prompts_for(params)]
    reference = Engine(folder, backend="jax", device=device, max_num_batched_tokens=16)
    assert plain.generate(prompts, params=params) == reference.generate(prompts, params=params)


def test_the_batch_the_ranks_and_preemption_change_no_bit(engine, plain):
    _, unconstrained, penalised, narrow, held_back = generate_both_ways(MIXED, engine, plain)
    assert [unconstrained] == plain.generate([unconstrained.prompt_token_ids], params=SAMPLED)
    assert all(top.keys() <= {3, 98} for top in narrow.top_logprobs)
    assert held_back.token_ids.index(END) == 4 and held_back.finish_reason == "stop"
    for sample in (penalised, held_back):
        [score] = plain.score([sample.prompt_token_ids + sample.token_ids])
        assert sample.logprobs == score.logprobs[len(LONG) :]


def test_processed_logprobs_follow_vllms_order(plain):
    params = replace(ALL_AT_ONCE, repetition_penalty=1, max_tokens=8)  # the others can be redone from raw logprobs
    [sample] = plain.generate([[7, 7]], params=params)
    [score] = plain.score([[7, 7, *sample.token_ids]], logprobs=100)
    assert max(Counter(sample.token_ids[:-1]).values()) > 1
    for place, (top, raw) in enumerate(zip(sample.top_logprobs, score.top_logprobs[1:], strict=True)):
        counts = Counter(sample.token_ids[:place])
        tokens = [token for token in params.allowed_token_ids if token != END or place >= 3]
        logits = np.array([raw[token] + params.logit_bias.get(token, 0) for token in tokens])
        logits -= [0.37 * counts[token] - 0.9 * (token in counts) for token in tokens]
        assert top.keys() == set(tokens)
        np.testing.assert_allclose([top[token] for token in tokens], logits - np.logaddexp.reduce(logits), atol=1e-5)

    # The bias comes first, so the penalty halves it too.
    params = replace(PROCESSED, max_tokens=1, logit_bias={7: 100, 8: 70}, repetition_penalty=2)
    assert plain.generate([[7]], params=params)[0].token_ids == [8]


def test_a_mask_keeps_a_token_whose_weight_in_the_whole_vocabulary_is_zero(plain):
    [sample] = plain.generate([[5]], params=replace(PROCESSED, temperature=1e-6, allowed_token_ids=[77]))
    assert sample.token_ids == [77] * 6 and sample.logprobs == [0] * 6


def test_no_stop_counts_before_min_tokens(plain):
    [letter] = plain.encode("a")
    repeated = SamplingParams(max_tokens=9, logit_bias={letter: 100}, min_tokens=4)
    [by_text] = plain.generate([[5]], params=replace(repeated, stop="aa"))
    [by_token] = plain.generate([[5]], params=replace(repeated, stop_token_ids=[letter]))
    assert (by_text.token_ids, by_text.text, by_text.stop_reason) == ([letter] * 5, "aaa", "aa")
    assert by_token.token_ids.index(letter) == 4 and by_token.stop_reason == letter


def test_no_max_tokens_fills_the_context_or_the_cache(folder, device):
    with Engine(folder, device=device, kv_cache_tokens=64) as small:
        [in_cache] = small.generate([[5] * 62], max_tokens=None, ignore_eos=True)
    assert len(in_cache.token_ids) == 3 and in_cache.finish_reason == "length"
    with Engine(folder, device=device, max_model_len=5) as short:
        samples = short.generate([[5], [5] * 4], max_tokens=None, ignore_eos=True)
        assert [len(sample.token_ids) for sample in samples] == [4, 1]
        with pytest.raises(InputError, match="4 tokens and 2 new ones exceed"):
            short.generate([[5] * 4], max_tokens=None, min_tokens=2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"min_tokens": 17}, "at most max_tokens"),
        ({"min_tokens": 1, "allowed_token_ids": [END, 4], "stop_token_ids": [4]}, "cannot be reached"),
        ({"presence_penalty": 2.5}, "from -2 to 2"),
        ({"frequency_penalty": float("nan")}, "from -2 to 2"),
        ({"logit_bias": [1]}, "give a dict"),
        ({"logit_bias": {"x": 1}}, "whole number"),
        ({"logit_bias": {1: float("nan")}}, "use a number"),
        ({"logit_bias": {"100": 1}}, "out of range"),
        ({"logit_bias": dict.fromkeys(range(1025), 1)}, "at most 1,024"),
        ({"allowed_token_ids": []}, "is empty"),
        ({"allowed_token_ids": [100]}, "out of range"),
        ({"json_schema": "{"}, "no JSON object"),
        ({"json_schema": {}, "regex": ""}, "only one"),
        ({"regex": "a" * 200_000}, "longer than the limit"),
        ({"choice": "yes"}, "give a list"),
    ],
)
def test_bad_settings_are_refused(plain, settings, message):
    with pytest.raises(InputError, match=message):
        plain.generate([[5]], **settings)


@needs_llguidance
@on_cpu_only
def test_grammars_keep_the_bits_beside_other_requests(engine, plain):
    matched, _, held_back, chosen, unended = generate_both_ways(WITH_GRAMMARS, engine, plain)
    assert re.fullmatch("(the|cat| on){2,3}", matched.text) and matched.token_ids[-1] == END
    assert held_back.token_ids.index(END) == 4
    assert chosen.text in ("cat", "the cat") and chosen.token_ids[-1] == END
    assert (unended.text, unended.finish_reason) == ("the", "stop") and END not in unended.token_ids


@needs_llguidance
@on_cpu_only
def test_a_stream_whose_scheduler_starts_afresh_goes_on_in_its_grammar(plain):
    params = replace(WITH_GRAMMARS[0], min_tokens=3, stop="t")
    pieces = []
    for piece in plain.stream([5], params=params):
        pieces.append(piece)
        plain.reset_prefix_cache()
    [whole] = plain.generate([[5]], params=params)
    assert len(pieces) > 3 and pieces[-1].generation == whole and "".join(piece.text for piece in pieces) == whole.text


@needs_llguidance
@on_cpu_only
def test_a_dead_end_fails_only_its_own_request(engine):
    params = [replace(SAMPLED, regex="a🙂"), replace(SAMPLED, choice=["at"], allowed_token_ids=engine.encode("a"))]
    with pytest.warns(UserWarning, match="a grammar could not go on"):
        *failed, other = engine.generate([[5]] * 2 + [[6]], params=[*params, SAMPLED])
    assert [(sample.text, sample.finish_reason) for sample in failed] == [("a", "error")] * 2
    assert "no token of the model" in failed[0].error and "allowed_token_ids" in failed[1].error
    assert [other] == engine.generate([[6]], params=SAMPLED)

    submitted = engine.submit([6], params=SAMPLED)
    with pytest.raises(InputError, match=r"the prompt: the grammar is refused: .*unclosed group"):
        engine.submit([5], regex="(")
    assert list(engine.finished()) == [(submitted, other)]


@needs_llguidance
@on_cpu_only
def test_a_model_with_no_end_token_stops_when_its_json_is_whole(device):
    fields = {"name": {"enum": ["é", "b"]}, "age": {"type": "integer", "minimum": 3, "maximum": 12}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    with Engine("tiny", layers=1, device=device) as engine:
        [sample] = engine.generate("a", json_schema=schema, max_tokens=40, logit_bias=dict.fromkeys(b" \t\r\n", -100))
    person = json.loads(bytes(sample.token_ids))
    assert list(person) == ["name", "age"] and 3 <= person["age"] <= 12 and sample.finish_reason == "stop"
