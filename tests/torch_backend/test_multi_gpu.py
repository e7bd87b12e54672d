"""The paths that need a GPU for each rank."""

import pytest
import torch

from samesum import jax_reference
from samesum.check.run import run_check
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.serving.settings import Settings
from samesum.testing import assert_same_bits
from samesum.torch_backend import launch
from samesum.torch_backend.arrays import to_torch
from tests.values import telling_terms

pytestmark = pytest.mark.multi_gpu


@pytest.mark.parametrize("transport", ["symmetric", "nccl"])
def test_collectives_between_gpus(transport):
    messages = [telling_terms((4, rows, 1000), "bfloat16") for rows in (3, 5000)]

    def job(group):
        inputs = [to_torch(terms[group.rank], group.device) for terms in messages]
        sums = [(group.all_reduce(x), group.all_gather(group.reduce_scatter(x), rows=len(x))) for x in inputs]
        return torch.cuda.current_device(), sums

    for rank, (gpu, sums) in enumerate(launch(job, 4, device="cuda", transport=transport)):
        assert gpu == rank
        for terms, results in zip(messages, sums, strict=True):
            for result in results:
                assert_same_bits(result, jax_reference.all_reduce(terms))


def test_the_main_job_with_a_gpu_for_each_rank():
    report = run_check(open_checkpoint("tiny"), Settings(device="cuda"), [2, 4])
    assert report.timing == "measured"
    assert {row.status for row in report.rows} == {"pass"}
