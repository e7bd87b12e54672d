"""Training with experts that are spread over all replicas."""

import numpy as np
import pytest
import torch

from samesum import InputError, LoRA, Trainer
from tests.training.runs import assert_same_states, batch, groups, short, states

SPREAD = {"enable_expert_parallel": True}
SP = {"enable_sp": True, "fuse_gemm_comms": False}
ASYNC = {"fuse_gemm_comms": True}


def weighted_sum(weights):
    return lambda index, logprobs: -(logprobs * torch.tensor(weights[index]).float()).sum()


def uneven(seed):
    """Return five packs of different sizes, the last of one row. So the last round leaves a replica idle."""
    return batch(seed, (131, 9, 157, 40, 160, 2), packs=1)


def run(options, draw=uneven):
    """Make a step with weights and one with a loss function, and return their results and all states."""
    with Trainer(**options) as trainer:
        first = trainer.step(*draw(0))
        sequences, weights = draw(1)
        second = trainer.step(sequences, loss=weighted_sum(weights))
        return [first, second, trainer.generate([[3, 4, 5]], max_tokens=2)], states(trainer)


def assert_like_one_rank(options, layouts, draw=uneven):
    expected, expected_states = run(options, draw)
    for layout in layouts:
        results, actual_states = run(options | SPREAD | layout, draw)
        assert_same_states(actual_states, expected_states)
        assert results == expected, layout


def test_the_weights_are_those_of_one_rank(small, device):
    assert_like_one_rank(small("experts", device), [{"tp": 2, "dp": 2, "recompute": True, **SP}])


@pytest.mark.large
@pytest.mark.parametrize(
    ("name", "recipe", "layouts"),
    [
        ("experts", {"lora": LoRA(r=4, target_modules="all-linear")}, [{"tp": 4, "dp": 2, **ASYNC}, {"tp": 2}]),
        ("experts", {"frozen": ["*experts.3.*", "*up_proj*", "*embed*"]}, [{"tp": 3, "dp": 2}, {"dp": 3}]),
        ("experts", {"quantization": "fp8-token", "lora": LoRA(r=4)}, [{"tp": 2, "dp": 3}]),
        ("experts", {"quantization": "fp8-token"}, [{"tp": 2, "dp": 2}]),
        ("others", {"share_prefixes": True, "pack_tokens": 256}, [{"tp": 2, "dp": 3, **ASYNC}]),
    ],
    ids=["lora", "frozen", "fp8 with lora", "fp8", "shared prompts and a shared expert"],
)
def test_each_kind_of_run_has_the_weights_of_one_rank(name, recipe, layouts, small, device):
    assert_like_one_rank(small(name, device) | recipe, layouts, groups if "share_prefixes" in recipe else uneven)


@pytest.mark.large
def test_a_small_r1_with_an_adapter_over_fp8_has_the_weights_of_one_rank(borrowed_ranks):
    options = {"model": "tiny-latent", "device": "cpu", "quantization": "fp8-block", "max_num_batched_tokens": 32}
    recipe = {"lora": LoRA(r=4, target_modules="all-linear"), "lr": 1e-2, "pack_tokens": 27}
    assert_like_one_rank(options | recipe, [{"tp": 2, "dp": 2, "recompute": True}], short)


@pytest.mark.slow
def test_an_adapter_has_the_weights_of_one_rank(small, device):
    assert_like_one_rank(small("experts", device) | {"lora": LoRA(r=4)}, [{"tp": 2, "dp": 2}])


@pytest.mark.slow
def test_a_run_resumes_with_it_on_or_off(small, tmp_path):
    options = small("experts") | {"pack_tokens": 27}
    with Trainer(**options) as trainer:
        for seed in range(3):
            trainer.step(*short(seed))
            if seed == 0:
                trainer.save(tmp_path / "run")
        expected = states(trainer)
    with Trainer.resume(tmp_path / "run", device="cpu", dp=2, **SPREAD) as trainer:
        trainer.step(*short(1))
        trainer.save(tmp_path / "run")
    with Trainer.resume(tmp_path / "run", device="cpu", dp=2) as trainer:
        trainer.step(*short(2))
        assert_same_states(states(trainer), expected)


@pytest.mark.slow
def test_outside_full_mode_calls_give_the_bits_of_one_step_and_a_resume_keeps_it_on(small, tmp_path):
    options = small("experts") | SPREAD | {"pack_tokens": 27, "invariance": "batch", "dp": 2}
    sequences, weights = short(0)
    with Trainer(**options) as trainer:
        trainer.step(sequences, weights)
        expected = states(trainer)
    with Trainer(**options) as trainer:
        trainer.forward_backward(sequences[:2], weights[:2])
        trainer.step(sequences[2:], weights[2:])
        assert_same_states(states(trainer), expected)
        trainer.save(tmp_path / "run")
    Trainer.resume(tmp_path / "run", device="cpu").close()
    with pytest.raises(InputError, match="has --enable-expert-parallel"):
        Trainer.resume(tmp_path / "run", device="cpu", enable_expert_parallel=False)


def test_a_step_counts_each_row_once_for_each_of_its_experts(small):
    sequences, weights = short(0)
    with Trainer(**small("others") | {"pack_tokens": 27}) as trainer:
        by_pack = [trainer.forward_backward(sequences[i : i + 2], weights[i : i + 2]).expert_load for i in (0, 2, 4)]
        step = trainer.step(sequences, batch_loss=lambda logprobs: -torch.cat(logprobs).sum())
    assert list(step.expert_load) == [1]  # the first layer is dense
    assert step.expert_load[1] == np.sum([load[1] for load in by_pack], axis=0).tolist()
    assert len(step.expert_load[1]) == 8 and sum(step.expert_load[1]) == 3 * step.computed_tokens
