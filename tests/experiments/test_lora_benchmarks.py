"""The part of `speed` that measures LoRA."""

from dataclasses import replace
from unittest import mock

import pytest

from samesum import InputError, LoRA
from samesum.core.numerics.orders import MIB
from samesum.experiments import Context
from samesum.experiments.benchmarks import lora
from samesum.experiments.performance import speed

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("borrowed_ranks")]


def test_a_step_has_pefts_gradient_and_is_not_timed_against_another_adapter(cpu_ranks):
    def job(group):
        row = lora.whole_step(group, "tiny", LoRA(), packs=1, length=3)
        peft_trainer = lora._peft_trainer

        def with_other_values(checkpoint, *arguments):
            trainable = lora.Trainable.of(checkpoint.spec, lora=LoRA())
            other = lora._with_random_adapter(replace(checkpoint, seed=1), trainable)
            return peft_trainer(replace(checkpoint, updates=other.updates), *arguments)

        with (
            mock.patch.object(lora, "_peft_trainer", with_other_values),
            mock.patch.object(lora, "require_like_norms"),
            pytest.raises(AssertionError, match="the gradients differ"),
        ):
            lora.whole_step(group, "tiny", LoRA(), packs=1, length=3)
        return row

    [row] = cpu_ranks.run(job, world_size=1)
    assert 0 < row["gradient_error"] < 0.05 and "PEFT" in row["peer"]


def test_rollouts_with_a_step_run_and_a_lack_of_memory_is_a_row(monkeypatch):
    context = Context(quick=True, part="lora")
    with_experts = speed.EXPERIMENT.cases(context)[-1]
    assert speed.EXPERIMENT.row(context, with_experts)["fits"]
    monkeypatch.setattr(lora, "_peaks", mock.Mock(side_effect=InputError("too little memory on rank 0")))
    assert not speed.EXPERIMENT.row(context, with_experts)["fits"]


def test_the_kv_cache_counts_in_the_peak_of_rollouts_and_not_in_that_of_a_step():
    before, step, after = (
        lora.Peak(*(MIB * count for count in peak)) for peak in ((20, 40, 62), (50, 10, 70), (21, 30, 55))
    )
    row = lora.memory_row(55 * MIB, before, step, after)
    assert (row["value"], row["step_peak_mib"], row["rollouts_peak_mib"], row["card_mib"]) == (1.1, 50, 60, 70)
