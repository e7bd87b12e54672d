"""The check that comes before a whole step is timed."""

import pytest
import torch

from samesum.experiments.benchmarks import models


@pytest.mark.parametrize(("sequences", "tokens"), [(2, 1), (1, 64)])
def test_the_peers_pass_and_a_step_with_another_weight_fails(cpu_ranks, sequences, tokens):
    def job(group):
        names = list(models.step_candidates(group, "tiny", sequences, tokens, 64))
        weight = models.runners(group, "tiny")[1].model.blocks[1].mlp.down_proj.weight
        weight.mul_(2)
        with pytest.raises(AssertionError, match="our off mode"), torch.no_grad():
            models.step_candidates(group, "tiny", sequences, tokens, 64)
        weight.div_(2)
        return names

    assert cpu_ranks.run(job, world_size=1) == [["ours", "our off mode", "compiled transformers"]]
