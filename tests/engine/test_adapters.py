"""Adapters in the engine and on the command line."""

import json

import numpy as np
import pytest

from samesum import Engine, InputError, SamplingParams
from tests.adapter_files import save_random_adapter
from tests.checkpoints import EXPERTS, logprobs_in, save_small
from tests.peft_models import CASES, save_case

pytestmark = pytest.mark.usefixtures("borrowed_ranks")
STEM = list(range(3, 73))  # fills a page
PROMPTS = [[*STEM, 5], [*STEM, 6], [9] * 71, [*STEM, 5], [*STEM, 7]]
CHOICES = ["a", "b", "c", None, "a"]


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    """Those of an engine with experts and three adapters."""
    folder = tmp_path_factory.mktemp("adapters")
    base = save_small(folder / "base", **EXPERTS, num_hidden_layers=1)
    adapters = {
        "a": save_random_adapter(folder / "a", base, seed=1, r=5),
        "b": save_random_adapter(folder / "b", base, seed=2, r=19, use_rslora=True),
        "c": save_random_adapter(folder / "c", base, seed=3, r=2, target_modules=["v_proj", "down_proj"]),
    }
    return {"model": base, "lora_modules": adapters, "max_lora_rank": 19, "max_num_batched_tokens": 128}


@pytest.mark.parametrize("case", [pytest.param(x, marks=() if x == "llama" else pytest.mark.slow) for x in CASES])
def test_in_float32_the_logprobs_are_those_of_peft(case, tmp_path, device):
    model = save_case(case, tmp_path)
    tokens = list(range(5, 200, 9))
    with Engine(tmp_path / "adapter", device=device, dtype="float32") as engine:
        adapted, base = engine.score([tokens, tokens], adapter=[None, False])
    assert np.abs(adapted.logprobs - logprobs_in(model, tokens)).max() < 1e-3
    with model.disable_adapter():
        assert np.abs(base.logprobs - logprobs_in(model, tokens)).max() < 1e-3
    assert np.abs(np.subtract(adapted.logprobs, base.logprobs)).max() > 0.1


@pytest.mark.slow
def test_a_request_has_the_bits_that_jax_gives_it_alone_on_any_layout_and_beside_any_adapters(options, device):
    with Engine(**options, backend="jax", device=device) as engine:
        pairs = zip(PROMPTS, CHOICES, strict=True)
        expected = [engine.generate([prompt], max_tokens=2, adapter=choice)[0] for prompt, choice in pairs]
    assert expected[0].logprobs != expected[3].logprobs
    layouts = [
        {"max_loras": 1},
        {"max_loras": 3, "tp": 3, "max_lora_rank": 40},
        {"max_loras": 2, "tp": 2, "dp": 2, "enable_expert_parallel": True},
    ]
    for layout in layouts:
        with Engine(**options | layout, device=device) as engine:
            assert engine.generate(PROMPTS, max_tokens=2, adapter=CHOICES) == expected, layout


def test_a_running_request_keeps_its_version_when_the_adapter_is_replaced_or_unloaded(options, device):
    long, short = SamplingParams(max_tokens=12, adapter="a"), SamplingParams(max_tokens=2, adapter="a")
    with Engine(**options, device=device) as engine:
        [with_a] = engine.generate([STEM], params=long)
        [with_b] = engine.generate([STEM], max_tokens=2, adapter="b")
        running = engine.submit(STEM, params=long)
        engine.submit([1, 2], params=short)
        results = engine.finished()
        assert next(results)[0] != running
        engine.load_adapter("a", options["lora_modules"]["b"])
        replaced = engine.submit(STEM, params=short)
        engine.unload_adapter("a")
        assert dict(results) == {running: with_a, replaced: with_b}
        engine.close()  # new ranks have empty slots
        assert engine.generate([STEM], max_tokens=2, adapter="b") == [with_b]
    assert with_a.logprobs[:2] != with_b.logprobs


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda engine: engine.generate([[1]], adapter="d"), r"prompts\[0\]: there is no adapter 'd'; use a, b, c"),
        (lambda engine: engine.score([[1, 2]], adapter=["a", "b"]), "2 adapters for 1 prompts"),
        (lambda engine: engine.submit([1], adapter=True), "adapter is True"),
        (lambda engine: engine.unload_adapter("d"), "no adapter 'd'"),
        (lambda engine: engine.load_adapter("d", "./nowhere"), "no adapter './nowhere'"),
        (lambda engine: Engine(enable_lora=True), "to load_adapter"),
        (lambda engine: engine.load_weights({"q_proj.lora_A.weight": np.ones(2)}), "load_adapter"),
        (lambda engine: Engine(max_loras=17), "at most 16"),
        (lambda engine: Engine(lora_modules=["a"]), "NAME=FOLDER"),
    ],
)
def test_bad_input_is_refused(options, call, message):
    with pytest.raises(InputError, match=message):
        call(Engine(**options, device="cpu"))


def test_a_prompt_file_names_adapters_and_a_job_does_not_resume_with_a_changed_one(
    options, samesum, tmp_path, monkeypatch
):
    lines = [{"token_ids": [9, 8, 7], "adapter": choice} for choice in ("c", None, False)]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    sources = options["lora_modules"]
    flags = ["score", "--model", options["model"], "--device", "cpu", "--prompts", "in.jsonl", "--out", "out.jsonl"]
    flags += ["--adapter", "a", "--lora-modules", f"a={sources['a']}", "--lora-modules"]
    with monkeypatch.context() as patch:
        patch.setattr("samesum.cli.journal.Journal.discard", lambda _: None)
        assert samesum(*flags, f"c={sources['c']}") == (0, "", "")
    with Engine(**options, device="cpu") as engine:
        expected = [score.logprobs for score in engine.score([[9, 8, 7]] * 3, adapter=["c", "a", None])]
    assert [json.loads(line)["logprobs"] for line in (tmp_path / "out.jsonl").open()] == expected
    assert len(set(map(tuple, expected))) == 3
    assert samesum(*flags, f"c={sources['a']}").status == 2
    assert "3 of 3 results are done" in samesum(*flags, f"c={sources['c']}").err


def test_the_command_warns_if_no_prompt_uses_the_adapters_that_it_loads(options, samesum, tmp_path):
    (tmp_path / "in.jsonl").write_text(json.dumps({"token_ids": [9, 8]}))
    flags = ["--model", options["model"], "--device", "cpu", "--lora-modules", f"a={options['lora_modules']['a']}"]
    assert "no prompt uses an adapter" in samesum("score", "--prompts", "in.jsonl", *flags).err
