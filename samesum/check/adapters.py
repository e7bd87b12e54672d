"""The adapters that a check mixes in its batches, and which prompt runs with which."""

from collections.abc import Sequence
from dataclasses import replace

from samesum.core.adapters.adapter import Adapter
from samesum.core.adapters.dummy import dummy_adapter
from samesum.core.adapters.lora import LoRA
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.scheduling.steps import Runner
from samesum.core.settings.settings import Settings

LARGEST_RANK = 19  # more than one group of a chain
# By slot. The first is on every projection, and the second on only some of those that run as one matmul.
LORAS = {
    1: LoRA(r=3, alpha=5, rank_pattern={"o_proj": LARGEST_RANK}),
    2: LoRA(r=8, alpha=4, use_rslora=True, target_modules=r".*\.(v_proj|o_proj|up_proj)"),
}


def with_slots(settings: Settings) -> Settings:
    """Return the settings with room for the check's adapters."""
    return replace(settings, max_loras=len(LORAS), max_lora_rank=LARGEST_RANK)


def adapters_for(checkpoint: Checkpoint) -> dict[int, Adapter]:
    """Return the check's adapters for a model, by slot."""
    spec = checkpoint.spec
    return {slot: dummy_adapter(spec, lora.resolve(spec), checkpoint.seed + slot) for slot, lora in LORAS.items()}


def load_adapters(runner: Runner, checkpoint: Checkpoint) -> None:
    """Put the check's adapters into a runner's slots."""
    for slot, adapter in adapters_for(checkpoint).items():
        runner.set_adapter(slot, adapter)


def mixed_slot(prompt: Sequence[int]) -> int:
    """Return the slot of a prompt's adapter, or 0 for none. It depends on nothing else, so all schedules agree."""
    return (len(prompt) - 1) % (len(LORAS) + 1)
