"""What a node with a GPU for each rank runs. Each test also runs with its ranks on one GPU."""

import json
import os
import subprocess
import sys

import pytest
import torch

from samesum import Engine, jax_reference
from samesum.check.run import run_check
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.settings.settings import Settings
from samesum.testing import assert_same_bits
from samesum.torch_backend import launch
from samesum.torch_backend.arrays import to_torch
from tests.commands import ENVIRONMENT, TORCHRUN
from tests.values import telling_terms

PROMPTS = [list(range(3, 3 + length)) for length in (40, 1, 70, 9)]
SAMPLED = {"max_tokens": 4, "temperature": 0.8, "seed": 1}


@pytest.fixture(
    params=[pytest.param("own", marks=pytest.mark.multi_gpu), pytest.param("shared", marks=pytest.mark.gpu)]
)
def visible(request, monkeypatch):
    """What the ranks get as CUDA_VISIBLE_DEVICES: all GPUs, or the first."""
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(torch.cuda.device_count())))).split(",")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(gpus := gpus[: None if request.param == "own" else 1]))
    return gpus


@pytest.mark.parametrize("transport", ["symmetric", "nccl"])
def test_collectives(visible, transport):
    messages = [telling_terms((4, rows, 1000), "bfloat16") for rows in (3, 5000)]

    def job(group):
        inputs = [to_torch(terms[group.rank], group.device) for terms in messages]
        sums = [(group.all_reduce(x), group.all_gather(group.reduce_scatter(x), rows=len(x))) for x in inputs]
        return torch.cuda.current_device(), sums

    for rank, (gpu, sums) in enumerate(launch(job, 4, device="cuda", transport=transport)):
        assert gpu == rank % len(visible)
        for terms, results in zip(messages, sums, strict=True):
            for result in results:
                assert_same_bits(result, jax_reference.all_reduce(terms))


def test_the_main_job_at_tp_2_4_and_8(visible):
    report = run_check(open_checkpoint("tiny"), Settings(device="cuda"), [2, 4, 8])
    assert report.timing == ("measured" if len(visible) > 1 else "shared")
    assert {row.status for row in report.rows} == {"pass"}


def test_replicas_share_experts_under_overlap_with_few_sms(visible):
    overlap = {"enable_dbo": True, "dbo_decode_token_threshold": 2, "dbo_prefill_token_threshold": 16, "comm_sms": 4}
    with Engine(
        "tiny-moe", device="cuda", tp=2, dp=2, enable_expert_parallel=True, sp_min_token_num=8, **overlap
    ) as engine:
        assert engine.generate(PROMPTS, **SAMPLED) == Engine("tiny-moe", backend="jax", device="cuda").generate(
            PROMPTS, **SAMPLED
        )
        assert engine.stats.split_steps and engine.stats.graph_steps


def test_under_torchrun(visible, tmp_path):
    (prompts := tmp_path / "prompts.jsonl").write_text("".join(json.dumps({"token_ids": x}) + "\n" for x in PROMPTS))
    score = ["-m", "samesum", "score", "--device", "cuda", "--prompts", prompts]
    environment = ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": ",".join(visible)}
    on_ranks, predicted = (
        subprocess.run(command, env=environment, check=True, capture_output=True, timeout=240).stdout
        for command in (
            [*TORCHRUN, "--nproc-per-node=2", *score, "--tp", "2"],
            [sys.executable, *score, "--backend", "jax"],
        )
    )
    assert on_ranks == predicted and predicted.count(b"logprobs") == len(PROMPTS)
