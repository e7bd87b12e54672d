"""The example of GRPO with LoRA, on two layouts."""

import statistics

import pytest

from samesum import Trainer
from samesum.experiments.examples import grpo_lora
from tests.training.runs import assert_same_states, states


def rewards_on_two_layouts(size, **options):
    """Train at TP 1 and at TP 2 with DP 2, require one run with every ratio at 1, and return each step's reward."""
    rewards = []
    final_states = []
    for tp, dp in ((1, 1), (2, 2)):
        with Trainer(
            **options, share_prefixes=True, lora=grpo_lora.LORA, lr=grpo_lora.LEARNING_RATE, tp=tp, dp=dp
        ) as trainer:
            steps = list(grpo_lora.train(trainer, size))
            final_states.append(states(trainer))
        assert all((step.ratios == 1).all() and len(step.ratios) >= size.prompts * size.group for step in steps)
        rewards.append([step.reward for step in steps])
    assert rewards[0] == rewards[1]
    assert_same_states(*final_states)
    assert all(moment.any() for (part, _), moment in final_states[0].items() if part == "first_moments")
    return rewards[0]


@pytest.mark.slow
@pytest.mark.usefixtures("borrowed_ranks")
def test_a_quick_run_is_on_policy_and_ends_in_one_adapter():
    rewards = rewards_on_two_layouts(grpo_lora.QUICK, model="tiny", layers=1, device="cpu", pack_tokens=160)
    assert len(rewards) == grpo_lora.QUICK.steps


@pytest.mark.gpu
def test_smollm2_raises_its_reward_on_policy_and_ends_in_one_adapter(smollm2):
    rewards = rewards_on_two_layouts(grpo_lora.Size(), model=smollm2, device="cuda", pack_tokens=grpo_lora.PACK_TOKENS)
    print("rewards:", *(f"{reward:.3f}" for reward in rewards))
    assert statistics.fmean(rewards[-4:]) > statistics.fmean(rewards[:2]) + 0.15, rewards
