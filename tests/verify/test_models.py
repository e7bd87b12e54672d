"""Whatever kind of model made a file, `verify` finds it again with no flag."""

import shutil
from pathlib import Path

import pytest

from tests.adapter_files import save_random_adapter
from tests.checkpoints import DEEPSEEK_V3, GEMMA, GPT_OSS, PHI3, save_fp8, save_small

pytestmark = [pytest.mark.large, pytest.mark.usefixtures("borrowed_ranks")]
PROMPTS = '{"token_ids": [5, 6, 7]}\n{"token_ids": [9], "seed": 2, "top_k": 4}\n'


def write_prompts():
    Path("prompts.jsonl").write_text(PROMPTS)
    return "prompts.jsonl"


def small(**fields):
    return lambda: ["--model", save_small(Path("model"), **fields)]


def with_adapter(*flags):
    def save():
        save_random_adapter(Path("adapter"), save_small(Path("model").absolute()), seed=1, r=32)
        return list(flags)

    return save


MODELS = {
    "experts": lambda: ["--model", "tiny-moe", "--seed", 4, "--tp", 2, "--enable-expert-parallel"],
    "batch mode": lambda: [*small()(), "--invariance", "batch", "--tp", 3],
    "order": lambda: [*small()(), "--order", "rank-narrow", "--tp", 2],
    "cut": lambda: [*small()(), "--layers", 1, "--dtype", "float16", "--bits-version", 1, "--max-model-len", 30],
    "dummy": lambda: [*small()(), "--load-format", "dummy", "--seed", 9],
    "gemma": small(**GEMMA),
    "gpt-oss": small(**GPT_OSS),
    "deepseek": small(**DEEPSEEK_V3),
    "phi": small(**PHI3),
    "long angles": lambda: [*small(**PHI3)(), "--max-model-len", PHI3["max_position_embeddings"]],
    "stored in fp8": lambda: ["--model", save_fp8(Path("model"), "fp8, static")],
    "calibrated": lambda: [*small()(), "--quantization", "fp8-tensor", "--calibration-prompts", "prompts.jsonl"],
    "adapter as model": with_adapter("--model", "adapter"),
    "named adapter": with_adapter(
        "--model", "model", "--lora-modules", "a=adapter", "--adapter", "a", "--max-lora-rank", 32
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_file_verifies_from_another_folder(samesum, monkeypatch, tmp_path, name):
    flags = [*MODELS[name](), "--device", "cpu", "--prompts", write_prompts()]
    for command, *settings in (["generate", "--max-tokens", 4], ["score"]):
        status, _, err = samesum(command, *flags, *settings, "--temperature", 0.9, "--out", f"{command}.jsonl")
        assert status == 0, err
    Path("both.jsonl").write_text(Path("generate.jsonl").read_text() + Path("score.jsonl").read_text())
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    status, out, err = samesum("verify", "../both.jsonl")
    assert status == 0 and "verified: 4 results" in out, out + err


def test_an_adapter_that_has_moved_is_unchecked_until_it_is_given(samesum):
    samesum("score", *MODELS["named adapter"](), "--device", "cpu", "--prompts", write_prompts(), "--out", "out.jsonl")
    shutil.move("adapter", "moved")
    status, out, _ = samesum("verify", "out.jsonl")
    assert status == 1 and "2 are unchecked" in out
    assert samesum("verify", "out.jsonl", "--weights", "moved").status == 0
