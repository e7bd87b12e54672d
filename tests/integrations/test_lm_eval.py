"""`SamesumLM` against lm-eval's own `HFLM`, in fp32."""

import json
from contextlib import closing
from pathlib import Path

import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model
from lm_eval.models.huggingface import HFLM

from samesum import Engine, InputError
from samesum.integrations.lm_eval import SamesumLM
from tests.adapter_files import save_random_adapter
from tests.checkpoints import TEXT, random_model, save_tokenizer

pytestmark = pytest.mark.usefixtures("borrowed_ranks")
FP32 = {"dtype": "float32", "device": "cpu"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    random_model(vocab_size=100, max_position_embeddings=96, eos_token_id=0).save_pretrained(folder)
    return save_tokenizer(folder)


@pytest.fixture(scope="module")
def pair(folder):
    with closing(get_model("samesum").create_from_arg_string(f"pretrained={folder},tp=2", FP32)) as ours:
        yield ours, HFLM(str(folder), **FP32)


def both(pair, kind, *arguments):
    return [getattr(model, kind)([Instance(kind, {}, each, 0) for each in arguments], True) for model in pair]


def assert_same_likelihoods(pair, *arguments):
    ours, theirs = both(pair, "loglikelihood", *arguments)
    assert [x[0] for x in ours] == pytest.approx([x[0] for x in theirs], abs=1e-3)
    assert [x[1] for x in ours] == [x[1] for x in theirs] and all(x[0] < 0 for x in ours)
    return [x[1] for x in ours]


def test_a_context_that_ends_in_a_space_is_empty_or_is_too_long(pair):
    assert_same_likelihoods(pair, ("the cat sat on ", "the"), ("", "the cat sat"), ("<eos>the", " cat"))
    with pytest.warns(UserWarning, match="lose their first tokens"):
        assert_same_likelihoods(pair, (TEXT * 2, " the cat"))


@pytest.mark.parametrize("max_length", [96, 95])
def test_a_document_is_scored_from_its_first_token_in_rolling_windows(pair, monkeypatch, max_length):
    monkeypatch.setattr(pair[0], "max_length", max_length)
    monkeypatch.setattr(pair[1], "_max_length", max_length)
    assert len(pair[0].engine.encode(TEXT * 3)) > 240
    ours, theirs = both(pair, "loglikelihood_rolling", ("the cat sat on the mat",), (TEXT * 3,), ("",))
    assert ours == pytest.approx(theirs, abs=1e-3)


def test_each_request_keeps_its_own_limit_and_a_string_is_one_stop(pair):
    [whole], _ = both(pair, "generate_until", ("the cat", {"until": [], "max_gen_toks": 40}))
    steps, stop = pair[0].engine.stats.steps, whole[8:12]
    assert both(pair, "generate_until", ("the cat", {"until": stop, "max_gen_toks": 40})) == [[whole[:8]]] * 2
    assert pair[0].engine.stats.steps - steps < 12
    settings = [{"max_gen_toks": 2}, {"max_gen_toks": 12}, {"until": "the end", "max_gen_toks": 12}]
    ours, theirs = both(pair, "generate_until", *(("the cat", each) for each in settings))
    assert ours == theirs and len(ours[0]) < len(ours[1]) == len(ours[2])


def test_samples_follow_lm_evals_seed_unless_the_request_has_one(pair):
    def sample(torch_seed, **own):
        torch.manual_seed(torch_seed)
        return both(
            pair[:1], "generate_until", ("the", {"max_gen_toks": 9, "do_sample": True, "temperature": 2.0} | own)
        )

    assert sample(1) == sample(1) != sample(2)
    assert sample(3, seed=2) == sample(2)


def test_add_bos_token_adds_one_that_the_tokenizer_would_not(tmp_path):
    random_model(vocab_size=100).save_pretrained(save_tokenizer(tmp_path, bos_token="<eos>"))
    for adding in (None, True, False):
        ours, theirs = (
            kind(str(tmp_path), add_bos_token=adding, **FP32).tok_encode("the") for kind in (SamesumLM, HFLM)
        )
        assert ours == theirs and (ours[0] == 0) == bool(adding)


def test_a_penalty_is_applied_and_a_setting_that_is_not_is_named(pair):
    plain, penalised = ({"until": [], "max_gen_toks": 24, "repetition_penalty": penalty} for penalty in (1.0, 2.0))
    ours, theirs = both(pair, "generate_until", ("the", plain), ("the", penalised))
    assert ours == theirs and ours[0] != ours[1]
    with pytest.warns(UserWarning, match="num_beams=2, colour='red'"):
        both(pair[:1], "generate_until", ("the", {"max_gen_toks": 2, "num_beams": 2, "colour": "red"}))


def test_bad_arguments_are_named(pair, folder):
    for call, cause in (
        (lambda: SamesumLM(folder, max_length=97), "at most the model's 96"),
        (lambda: SamesumLM(folder, peft="adapter"), "give its folder as pretrained"),
        (lambda: SamesumLM(pair[0].engine, tp=2), "already made"),
        (lambda: both(pair, "generate_until", ("the", {})), "max_gen_toks is 256"),
        (lambda: pair[0].apply_chat_template([]), "no chat template"),
    ):
        with pytest.raises(InputError, match=cause):
            call()


@pytest.mark.slow
def test_smollm2_with_its_chat_template(smollm2):
    with closing(SamesumLM(smollm2, **FP32)) as ours:
        pair, chat = (ours, HFLM(str(smollm2), **FP32)), [{"role": "user", "content": "Name a colour."}]
        prompt = ours.apply_chat_template(chat)
        assert prompt == pair[1].apply_chat_template(chat)
        assert ours.chat_template(True) == pair[1].chat_template(True)
        greedy = assert_same_likelihoods(pair, ("The capital of France is ", "Paris"), ("", "Hello"), (prompt, "Red"))
        assert greedy == [True, False, False]
        rolling = both(pair, "loglikelihood_rolling", ("The boats come in before dawn.",))
        assert rolling[0] == pytest.approx(rolling[1], abs=1e-3)
        requests = [("The capital of France is", {"until": ".", "max_gen_toks": 9}), (prompt, {"max_gen_toks": 4})]
        texts = both(pair, "generate_until", *requests)
        assert texts[0] == texts[1] and texts[0][0] == " Paris"


@pytest.mark.slow
def test_from_lm_evals_command_line(samesum, folder, pair):
    Path("rows.jsonl").write_text(json.dumps({"text": TEXT}))
    Path("tasks").mkdir()
    task = {"task": "mine", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}}}
    task |= {"test_split": "test", "output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
    task["dataset_kwargs"]["cache_dir"] = "cache"
    Path("tasks/mine.yaml").write_text(json.dumps(task))
    model = ("--model", "samesum", "--model_args", f"pretrained={folder},dtype=float32", "--device", "cpu")
    tasks = ("--include_path", "tasks", "--tasks", "mine", "--output_path", "out", "--log_samples")
    assert samesum("lm-eval", *model, *tasks).status == 0
    [sample] = map(json.loads, next(Path("out").rglob("samples_*")).read_text().splitlines())
    [[expected]] = both(pair[1:], "loglikelihood_rolling", (TEXT,))
    assert float(sample["filtered_resps"][0]) == pytest.approx(expected, abs=1e-3)
    assert get_model("hf") is HFLM


def test_an_adapter_is_evaluated_with_its_own_template_and_is_never_left_out_in_silence(folder, tmp_path):
    adapter = save_random_adapter(tmp_path / "a", folder, seed=0, r=2)
    save_tokenizer(adapter, chat_template="{{ messages[0].content }}!")
    with closing(SamesumLM(adapter, add_bos_token=False, **FP32)) as model:
        assert model.apply_chat_template([{"role": "user", "content": "1"}]) == "1!"
        [(logprob, _)] = model.loglikelihood([Instance("loglikelihood", {}, ("the", " cat"), 0)], True)
        adapted, base = model.engine.score(["the cat"] * 2, adapter=[None, False])
        start = len(model.engine.encode("the")) - 1
        assert logprob == pytest.approx(sum(adapted.logprobs[start:])) != sum(base.logprobs[start:])
    for name in ("peft", "lora_modules"):
        with pytest.raises(InputError, match="give its folder as pretrained"):
            SamesumLM(folder, **{name: f"a={adapter}"})
    with pytest.warns(match="has a chat template"):
        engine = Engine(folder, lora_modules={"a": adapter}, **FP32)
    with pytest.warns(match="runs the base model"):
        SamesumLM(engine)
