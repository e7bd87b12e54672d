import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.checkpoints import save_small
from tests.commands import ENVIRONMENT, TORCHRUN

pytestmark = pytest.mark.usefixtures("borrowed_ranks")
PROMPTS = '{"prompt": "sums"}\n{"token_ids": [7]}\n{"token_ids": [1, 2, 3, 1002]}\n'


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.mark.slow
def test_score_writes_the_same_file_on_ranks_on_jax_and_under_torchrun(samesum, device):
    Path("p.jsonl").write_text(PROMPTS)
    score = ("score", "--prompts", "p.jsonl", "--device", device)
    assert samesum(*score, "--out", "torch.jsonl", "--tp", 3).status == 0
    assert samesum(*score, "--out", "jax.jsonl", "--backend", "jax").status == 0
    command = [*TORCHRUN, "--nproc-per-node=2", "-m", "samesum", *score, "--tp", "2"]
    printed = subprocess.check_output(command, env=ENVIRONMENT, text=True, timeout=200)
    assert Path("torch.jsonl").read_text() == Path("jax.jsonl").read_text() == printed
    assert [(line["token_ids"], len(line["logprobs"])) for line in lines(printed)] == [
        (list(b"sums"), 3),
        ([7], 0),
        ([1, 2, 3, 1002], 3),
    ]


def test_generate_stops_at_the_end_token(samesum, tmp_path):
    Path("p.jsonl").write_text('{"token_ids": [5, 6, 7]}')
    generate = ("generate", "--prompts", "p.jsonl", "--backend", "jax", "--device", "cpu", "--max-tokens", 4, "--json")
    [whole] = lines(samesum(*generate, "--model", save_small(tmp_path)).out)
    [cut] = lines(samesum(*generate, "--model", save_small(tmp_path, eos_token_id=whole["token_ids"][1])).out)
    assert (len(whole["token_ids"]), whole["finish_reason"], cut["finish_reason"]) == (4, "length", "stop")
    assert cut["logprobs"] == whole["logprobs"][:2]


@pytest.mark.slow
def test_generate_prints_text(samesum, smollm2):
    flags = ("--model", smollm2, "--device", "cpu", "--max-tokens", 2)
    assert samesum("generate", "--prompt", "The capital of France is", *flags)[:2] == (0, " Paris.\n")


def cut_off(folder):
    weights = save_small(folder) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    return folder


@pytest.mark.parametrize(
    ("flags", "prompts", "cause"),
    [
        (["--model", "nowhere"], PROMPTS, "no model 'nowhere'"),
        (["--model", cut_off], PROMPTS, "model.safetensors is cut off"),
        (
            ["--model", lambda path: save_small(path, {"model.norm.weight": None})],
            PROMPTS,
            "model.norm.weight is missing",
        ),
        (["--model", save_small], PROMPTS, "no tokenizer.json"),
        ([], '{"token_ids": [1003]}', "line 1: token 1003 is out of range"),
        ([], json.dumps({"prompt": "a" * 5000}), "exceed the context length of 4096"),
        ([], PROMPTS + "{oops", "line 4: not valid JSON"),
        (["--model", "llama-3.3-70b", "--layers", 100_000], PROMPTS, "too little memory"),
        (["--model", "llama-3.3-70b", "--layers", 100_000, "--backend", "jax"], PROMPTS, "too little memory"),
        (["--tp", 9], PROMPTS, "9 ranks are more than the 8 leaves"),
        (["--order", "ring"], PROMPTS, "order 'ring'"),
        (["--size-limit", 64], PROMPTS, "--order by-size"),
        (["--tp", 2, "--no-enable-sp", "--fuse-gemm-comms"], PROMPTS, "conflicts with --no-enable-sp; drop one"),
        (["--tp", 2, "--sp-min-token-num", 0], PROMPTS, "--sp-min-token-num is 0; use a whole number of at least 1"),
        (["--tp", 2, "--sp-min-token-num", 9000], PROMPTS, "raise --max-num-batched-tokens"),
        (["--enable-sp"], PROMPTS, "add --tp 2"),
        (["--tp", 2, "--enable-sp", "--order", "nccl-ring"], PROMPTS, "would change the bits"),
        (["--tp", 2, "--fused-ops", "pytorch"], PROMPTS, "--invariance off"),
        (["--pipeline-parallel-size", 2], PROMPTS, "pipeline parallelism"),
        (["--quantization", "awq"], PROMPTS, "quantization 'awq'"),
        (["--model", save_small, "--quantization", "fp8-tensor"], '{"token_ids": [1]}', "give --calibration-prompts"),
        (["--quantization", "fp8-block", "--calibration-prompts", "p.jsonl"], PROMPTS, "calibration is for"),
        (["--out", "p.jsonl"], PROMPTS, "would overwrite the prompts"),
        (["--out", "missing/out.jsonl"], PROMPTS, "does not exist"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_bad_input_exits_2_names_the_cause_and_leaves_the_output_whole(samesum, tmp_path, flags, prompts, cause):
    Path("p.jsonl").write_text(prompts)
    Path("out.jsonl").write_text("earlier results")
    flags = [flag(tmp_path / "model") if callable(flag) else flag for flag in flags]
    status, out, err = samesum("score", "--device", "cpu", "--prompts", "p.jsonl", "--out", "out.jsonl", *flags)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err
    assert (Path("out.jsonl").read_text(), Path("p.jsonl").read_text()) == ("earlier results", prompts)


@pytest.mark.gpu
def test_too_little_gpu_memory(samesum):
    status, _, err = samesum("score", "--device", "cuda", "--prompt", "ab", "--model", "llama-3.3-70b", "--layers", 400)
    assert status == 2
    assert "too little memory" in err


def test_a_hub_name_that_cannot_be_fetched():
    command = [sys.executable, "-m", "samesum", "score", "--prompt", "a", "--model", "nobody/nothing"]
    ended = subprocess.run(command, env=ENVIRONMENT | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
    assert (ended.returncode, ended.stderr.count("\n")) == (2, 1)
    assert "no model 'nobody/nothing'" in ended.stderr


def test_a_lines_own_fields_apply_and_score_takes_what_generate_wrote(samesum):
    Path("p.jsonl").write_text('{"id": "a", "prompt": "sums", "max_tokens": 2}\n{"id": 0, "text": "x"}\n"y"')
    flags = ("--backend", "jax", "--device", "cpu", "--layers", 1)
    assert samesum("generate", "--prompts", "p.jsonl", "--max-tokens", 3, "--out", "out", *flags) == (0, "", "")
    generated = lines(Path("out").read_text())
    assert [(line.get("id"), len(line["token_ids"])) for line in generated] == [("a", 2), (0, 3), (None, 3)]
    status, out, err = samesum("score", "--prompts", "out", *flags)
    assert (status, err) == (0, "")
    for scored, line in zip(lines(out), generated, strict=True):
        assert (scored.get("id"), scored["token_ids"]) == (line.get("id"), line["prompt_token_ids"] + line["token_ids"])
        assert scored["logprobs"][-len(line["logprobs"]) :] == line["logprobs"]


def test_a_terminal_gets_one_bar(samesum, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    status, _, err = samesum("score", "--prompt", "sums", "--backend", "jax", "--device", "cpu", "--layers", 1)
    assert status == 0 and "tiny:   0%" in err and "\n" not in err
