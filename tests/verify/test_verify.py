"""Honest results verify with no flag, and each forgery fails at its first wrong token."""

import json
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from samesum import Engine, InputError, LoRA, SamplingParams, Trainer
from samesum.verify import Verdict, verify_results
from tests.adapter_files import save_random_adapter
from tests.checkpoints import save_small
from tests.commands import ROOT

pytestmark = pytest.mark.usefixtures("borrowed_ranks")
PROMPT = [5, 6, 7]
SAMPLED = {"max_tokens": 8, "temperature": 1.0, "seed": 3, "ignore_eos": True}
NORM = "model.norm.weight"
EACH_SETTING = [
    SamplingParams(max_tokens=5),
    SamplingParams(max_tokens=70, temperature=0.8, top_k=30, top_p=0.9, min_p=0.01, n=2, logprobs=2, ignore_eos=True),
    SamplingParams(max_tokens=9, temperature=1.0, repetition_penalty=1.5, logprobs_mode="processed_logprobs"),
    SamplingParams(max_tokens=20, presence_penalty=0.5, frequency_penalty=1.5, allowed_token_ids=range(1, 7)),
    SamplingParams(max_tokens=9, temperature=1.0, min_tokens=3, logit_bias={0: 50, 9: 2}),
    SamplingParams(max_tokens=9, temperature=1.0, logit_bias={9: 4}, stop_token_ids=[9]),
    SamplingParams(max_tokens=30, temperature=1.0, stop="e", ignore_eos=True),
]
GRAMMARS = [
    SamplingParams(temperature=1.0, regex="(the|cat|sat){3}", frequency_penalty=1.0),
    SamplingParams(temperature=1.0, choice=["the cat", "the end"], ignore_eos=True),
]


def write(path, results):
    Path(path).write_text("".join(json.dumps(asdict(result)) + "\n" for result in results))
    return path


def only_mismatch(results, **options):
    verdict = verify_results(results, **options)
    [mismatch] = verdict.mismatches
    assert not verdict and not verdict.unchecked
    return mismatch


def with_true_logprobs(engine, generation, tokens):
    """Return the generation with these tokens, and with the logprobs and the text that they really have."""
    [score] = engine.score([generation.prompt_token_ids + tokens])
    text = engine.decode(tokens, skip_special_tokens=True)
    return replace(generation, token_ids=tokens, logprobs=score.logprobs[-len(tokens) :], text=text)


@pytest.fixture(scope="module")
def sample(engine):
    return engine.generate([PROMPT], **SAMPLED)[0]


@pytest.mark.parametrize(
    "options", [{"max_num_batched_tokens": 50}, pytest.param({"backend": "jax"}, marks=pytest.mark.large)], ids=str
)
def test_honest_results_hold_under_each_setting(engine, options):
    params = EACH_SETTING + GRAMMARS
    results = engine.generate([PROMPT] * len(params), params=params)
    assert {result.stop_reason for result in results} == {None, 9, "e"}
    results += (
        engine.generate([[5]], max_tokens=66, temperature=1.0, ignore_eos=True) * 2
    )  # as scores, they would share
    results += engine.score([PROMPT, [5]], temperature=0.7, top_k=5, logprobs=2, entropy=True)
    verdict = verify_results(results, **options)
    assert verdict.mismatches == verdict.unchecked == []
    assert verdict.tokens == sum(len(result.logprobs) for result in results)


@pytest.mark.large
@pytest.mark.parametrize("model", ["tiny", "tiny-hybrid"])
def test_a_device_verifies_its_own_results_and_so_does_jax(device, model):
    params = [replace(params, stop=()) for params in EACH_SETTING]
    with Engine(model, device=device, layers=1 if model == "tiny" else None) as engine:
        results = engine.generate([PROMPT] * len(params), params=params)
    assert verify_results(results, device=device).holds
    assert verify_results(results[3:5], backend="jax").holds


def test_a_chosen_token_fails_though_its_logprob_is_true(engine, sample):
    forged = with_true_logprobs(engine, sample, [*sample.token_ids[:7], sample.token_ids[7] ^ 1])
    mismatch = only_mismatch([sample, forged])
    assert (mismatch.where, mismatch.token, mismatch.computed) == ("results[1]", 7, sample.token_ids[7])
    assert "probably chosen by hand" in mismatch.cause


def test_another_seed_fails(engine, sample):
    [other] = engine.generate([PROMPT], **SAMPLED | {"seed": 4})
    mismatch = only_mismatch([replace(other, origin=sample.origin)])
    assert (mismatch.token, mismatch.field) == (0, "token_ids") and "another seed" in mismatch.cause


@pytest.mark.filterwarnings("ignore:a grammar could not go on")
def test_edits_of_the_numbers_and_of_the_ending_fail(engine, sample):
    [stopped] = engine.generate([PROMPT], **SAMPLED, stop_token_ids=[sample.token_ids[3]])
    [choice] = engine.generate([PROMPT], params=GRAMMARS[1])
    logprobs = [*sample.logprobs[:2], float(np.nextafter(np.float32(sample.logprobs[2]), 0)), *sample.logprobs[3:]]
    forgeries = [
        (replace(sample, logprobs=[-0.1, *sample.logprobs[1:]]), 0, "logprobs"),
        (replace(sample, logprobs=logprobs), 2, "logprobs"),
        (replace(sample, text=sample.text + "!"), 7, "text"),
        (replace(sample, finish_reason="stop"), 7, "finish_reason"),
        (with_true_logprobs(engine, sample, sample.token_ids[:5]), 5, "finish_reason"),
        (replace(sample, origin=stopped.origin), 4, "token_ids"),
        (replace(stopped, stop_reason=None), 3, "stop_reason"),
        (replace(sample, top_logprobs=[{1: -1.0}] * 8), 0, "top_logprobs"),
        (replace(sample, origin=choice.origin), 0, "token_ids"),
    ]
    verdict = verify_results([forged for forged, _, _ in forgeries])
    assert [(wrong.token, wrong.field) for wrong in verdict.mismatches] == [forgery[1:] for forgery in forgeries]
    assert "this one was edited" in verdict.mismatches[0].cause


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        pytest.param({"quantization": "fp8"}, "--quantization fp8-token", marks=pytest.mark.slow),
        pytest.param({"backend": "jax", "arithmetic": "hopper"}, "the arithmetic hopper", marks=pytest.mark.large),
    ],
    ids=["fp8", "card"],
)
def test_other_numerics_are_named(folder, sample, options, cause):
    with Engine(folder, device="cpu", **options) as other:
        [honest] = other.generate([PROMPT], **SAMPLED)
    assert verify_results([honest]).holds
    assert cause in only_mismatch([replace(honest, origin=sample.origin)], cause_seconds=600).cause


def test_one_changed_weight_fails_or_is_unchecked(folder, sample, tmp_path):
    changed = shutil.copytree(folder, tmp_path / "changed")
    assert verify_results([sample], model=changed).holds
    tensors = load_file(folder / "model.safetensors")
    tensors[NORM][3] += 0.01
    save_file(tensors, changed / "model.safetensors")
    with Engine(changed, device="cpu") as other:
        [honest] = other.generate([PROMPT], **SAMPLED)
    assert "other weights" in only_mismatch([replace(honest, origin=sample.origin)], cause_seconds=0).cause
    verdict = verify_results([sample], model=changed)
    assert not verdict and verdict.tokens == 0 and sample.origin.weights in verdict.unchecked[0].reason


@pytest.mark.slow
def test_each_version_of_the_weights_is_needed(folder, tmp_path):
    update = {NORM: load_file(folder / "model.safetensors")[NORM] * 2}
    save_file(update, tmp_path / "update.safetensors")
    first, second = (save_random_adapter(tmp_path / name, folder, seed=seed, r=2) for seed, name in enumerate("ab"))
    with Engine(folder, device="cpu", lora_modules={"tuned": first}) as engine:
        for count, piece in enumerate(engine.stream(PROMPT, **SAMPLED, adapter="tuned"), 1):
            generation = piece.generation
            if count == 2:
                engine.load_weights(update, in_flight="recompute")
            elif count == 5:
                engine.load_adapter("tuned", second, in_flight="recompute")
    assert [change.first_token for change in generation.origin.changes] == [2, 5]
    whole = save_small(tmp_path / "whole", update)
    assert verify_results(write(tmp_path / "out.jsonl", [generation]), weights=[second, whole]).holds
    verdict = verify_results([generation], weights=[tmp_path / "update.safetensors"])
    assert not verdict and not verdict.mismatches and verdict.tokens == 5
    assert "needs the adapter" in verdict.unchecked[0].reason
    mislabelled = f"{generation.origin.changes[0].weights}={folder}"
    assert only_mismatch([generation], weights=[second, mislabelled], cause_seconds=0).token == 2


@pytest.mark.parametrize(
    "lora", [pytest.param(None, marks=pytest.mark.slow), pytest.param(LoRA(r=2), marks=pytest.mark.large)], ids=str
)
def test_a_trainers_samples_verify_with_its_save(tmp_path, lora):
    with Trainer("tiny", layers=1, device="cpu", lr=1e-2, lora=lora) as trainer:
        trainer.step([[1, 2, 3]], [[1.0, 1.0]])
        results = trainer.generate([PROMPT], **SAMPLED)
        trainer.save(tmp_path / "run")
    assert "trained:" in verify_results(results).unchecked[0].reason
    assert verify_results(results, weights=[tmp_path / "run"]).holds
    assert verify_results(results, model=tmp_path / "run").holds


def test_the_command_needs_no_flag_and_samples_at_random(samesum, engine, sample, folder):
    flags = ("--model", folder, "--device", "cpu", "--prompt", "the cat", "--temperature", 1, "--max-tokens", 3)
    assert samesum("generate", *flags, "--n", 20, "--out", "out.jsonl").status == 0
    status, out, err = samesum("verify", "out.jsonl", "--sample", 10)
    assert status == 0 and "at most 3 of the 20 are wrong" in out and "in about" in err
    assert samesum("verify", "out.jsonl", "--dtype", "float16").status == 2

    write("forged.jsonl", [replace(sample, text="")] * 40)
    runs = [samesum("verify", "forged.jsonl", "--sample", 8, "--json") for _ in range(2)]
    places = [{mismatch["where"] for mismatch in json.loads(run.out)["mismatches"]} for run in runs]
    assert [run.status for run in runs] == [1, 1] and len(places[0]) == 8 and places[0] != places[1]


def test_the_bound_of_a_sample_is_the_hypergeometric_one():
    verdict = Verdict(results=10_000, chosen=100)
    assert verdict.chance_to_miss(1) == pytest.approx(0.99)
    assert verdict.most_wrong == 293 and verdict.chance_to_miss(293) > 0.05 >= verdict.chance_to_miss(294)
    assert Verdict(results=5, chosen=5).most_wrong == 0


def test_a_file_of_the_first_release_verifies_with_its_flags(samesum):
    old = ("verify", ROOT / "tests/data/generations_0_1_0.jsonl", "--layers", 1, "--device", "cpu", "--seed", 7)
    assert samesum(*old, "--temperature", 0.7, "--top-k", 20).status == 0
    status, out, _ = samesum(*old, "--temperature", 0.7)
    assert status == 1 and "states no origin" in out


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"invariance": "off", "tp": 1, "bits_version": None}, "cannot be verified"),
        ({"model": "./nowhere"}, "give --model"),
        ({"arithmetic": "(12, 0)"}, "on a card of that kind"),
        ({"layers": "2"}, "bad layers"),
        ({"dtype": None}, "has no dtype"),
        ({"later": 1}, "upgrade samesum"),
        ({"sampling": {"n": 2}}, "unknown setting"),
        ({"sampling": {"temperature": "hot"}}, "use a number"),
        ({"changes": [{"first_token": 8, "weights": "a"}]}, "do not fit"),
    ],
)
def test_a_bad_origin_is_refused(sample, change, cause):
    with pytest.raises(InputError, match=cause):
        verify_results([asdict(sample) | {"origin": sample.origin.as_json() | change}])


def test_no_results_and_errors_never_pass():
    with pytest.raises(InputError, match="no results"):
        verify_results([])
    assert not verify_results([{"token_ids": [1, 2], "error": "the logprobs are not finite"}])


@pytest.mark.slow
@pytest.mark.usefixtures("smollm2")
def test_the_readmes_file_from_a_gpu_verifies_on_a_cpu(samesum):
    status, out, err = samesum("verify", ROOT / "docs/smollm2_gpu.jsonl", "--device", "cpu")
    assert status == 0 and "arithmetic hopper" in out, out + err


def test_an_end_token_that_the_model_lacks_cuts_nothing_short(engine, sample, folder, tmp_path):
    tokens = sample.token_ids[:3]
    settings = {name: value for name, value in sample.origin.sampling.items() if name != "ignore_eos"}
    origin = replace(sample.origin, end_tokens=(tokens[-1],), sampling=settings)
    cut = replace(with_true_logprobs(engine, sample, tokens), text=None, finish_reason="stop", origin=origin)
    assert "states the end tokens" in verify_results([cut]).unchecked[0].reason
    taught = shutil.copytree(folder, tmp_path / "taught")
    (taught / "generation_config.json").write_text(json.dumps({"eos_token_id": tokens[-1]}))
    assert verify_results([cut], weights=[taught]).holds


def test_a_folder_with_the_name_of_a_model_on_the_hub_is_reported_as_a_folder(samesum, sample, folder, tmp_path):
    shutil.copytree(folder, tmp_path / "sent/famous/model")
    write("sent/out.jsonl", [replace(sample, origin=replace(sample.origin, model="famous/model"))])
    assert f"computed with the local folder {tmp_path / 'sent/famous/model'}" in samesum("verify", "sent/out.jsonl").out
