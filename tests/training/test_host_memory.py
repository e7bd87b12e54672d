"""No process holds a whole model to load or to save it."""

import tracemalloc
from dataclasses import replace

import pytest

from samesum import LoRA, Trainer
from samesum.backends.messages import CallFunction
from samesum.core.adapters.peft_sources import ADAPTER_WEIGHTS
from samesum.core.model.tensors import parameter_count
from samesum.engine import loaded_model
from samesum.families import ExpertsSpec
from tests.checkpoints import save_small
from tests.specs import SPARSE, SPEC
from tests.training.runs import SPECS, contents, short

RANKS = 4
WIDE = replace(SPEC, blocks=(replace(SPARSE, mixer=ExpertsSpec(count=16, chosen=2, width=512)),) * 2, width=256)


def stop_tracing(_=None):
    """Return the peak of what Python and NumPy have allocated. Every read, message and file goes through those."""
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def held_values(rank_state):
    """Count a rank's weights and its masters, which PyTorch has allocated."""
    weights = sum(parameter.numel() for parameter in rank_state.runner.model.parameters())
    return weights, sum(slot.local_size for slot in rank_state.learner._slots)


@pytest.mark.large
def test_no_process_holds_a_whole_model_to_resume_or_save_it(small, cpu_ranks, tmp_path, monkeypatch):
    monkeypatch.setitem(SPECS, "wide", WIDE)
    monkeypatch.setattr("samesum.backends.learning.ELEMENTS_AT_ONCE", 1 << 18)  # a model this small must take many
    monkeypatch.setattr("samesum.core.training.saved._READ_BYTES", 1 << 20)
    layout = {"device": "cpu", "dp": RANKS, "enable_expert_parallel": True}
    values = parameter_count(WIDE)
    weight_bytes = 2 * values
    with Trainer(**small("wide") | layout) as trainer:  # this also gets the imports done
        trainer.step(*short(0))
        trainer.save(tmp_path / "run")

    cpu_ranks.run(lambda _: tracemalloc.start(), world_size=RANKS)
    tracemalloc.start()
    try:
        with Trainer.resume(tmp_path / "run", **layout) as trainer:
            trainer.save(tmp_path / "copy")
            _, host_peak = tracemalloc.get_traced_memory()
            backend = loaded_model(trainer).backend
            rank_peaks = backend.send(CallFunction(stop_tracing))
            held_by_rank = backend.send(CallFunction(held_values))
            trainer.state_dict()
    finally:
        peak_with_state_dict = stop_tracing()
        cpu_ranks.run(stop_tracing, world_size=RANKS)

    assert min(rank_peaks) > 0 and max(host_peak, *rank_peaks) < weight_bytes / 3
    assert max(map(max, held_by_rank)) < 1.1 * values / RANKS
    assert peak_with_state_dict > weight_bytes  # so the measure would show it


@pytest.mark.large
@pytest.mark.parametrize("model_type", ["qwen3_moe", "granitemoe"], ids=["apart", "stacked"])
def test_the_caller_never_holds_a_whole_adapter_to_resume_or_save_it(model_type, borrowed_ranks, tmp_path, monkeypatch):
    monkeypatch.setattr("samesum.backends.learning.ELEMENTS_AT_ONCE", 1 << 16)
    monkeypatch.setattr("samesum.core.training.saved._READ_BYTES", 1 << 18)
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 300}
    base = save_small(tmp_path / "base", model_type=model_type, num_hidden_layers=12, **experts)
    with Trainer(base, lora=LoRA(r=128), device="cpu") as trainer:  # this also gets the imports done
        trainer.save(tmp_path / "run")
    adapter_bytes = (tmp_path / "run" / ADAPTER_WEIGHTS).stat().st_size

    tracemalloc.start()
    try:
        with Trainer.resume(tmp_path / "run", device="cpu", tp=2) as trainer:
            trainer.save(tmp_path / "copy")
            _, peak = tracemalloc.get_traced_memory()
            trainer.state_dict()
    finally:
        peak_with_state_dict = stop_tracing()
    assert peak < adapter_bytes / 2
    assert peak_with_state_dict > adapter_bytes  # so the measure would show it
    assert contents(tmp_path / "copy")[ADAPTER_WEIGHTS] == contents(tmp_path / "run")[ADAPTER_WEIGHTS]
