"""Says beforehand roughly how long prefills will take."""

from collections.abc import Sequence

from samesum.core.cores import usable_cores
from samesum.core.cost.work import projections
from samesum.core.model.spec import AttentionSpec, ExpertsSpec, ModelSpec
from samesum.core.numerics.arithmetics import EXACT
from samesum.core.scheduling.requests import Request
from samesum.core.settings.settings import Settings
from samesum.loaded import LoadedModel

_START_SECONDS = 10.0  # to start the ranks, or to compile the reference
# Multiply-adds a second. Those of a CPU are for each core.
_TENSOR_CORE_REFERENCE_RATE = 3.5e9
_EXACT_RATE = 5e9
_GPU_RATE = 2e14


def _multiply_adds(spec: ModelSpec, prefills: Sequence[Request]) -> int:
    """Count the work of the matmuls and of attention, as if no prefix were shared."""
    whole = Settings().shard(spec, 0)
    per_token = 0
    for block, count in spec.block_counts.items():
        shapes = projections(block, spec.width, whole).values()
        per_token += count * sum(shape.outputs * shape.inputs for shape in shapes)
        if isinstance(block.mixer, ExpertsSpec):
            per_token += count * 3 * block.mixer.chosen * block.mixer.width * spec.width
    total = 0
    for prefill in prefills:
        tokens = prefill.inputs
        total += tokens * per_token + (tokens + 1 - prefill.first_target) * spec.vocabulary * spec.width
        for block, count in spec.block_counts.items():
            if isinstance(attention := block.attention, AttentionSpec):
                keys = min(tokens // 2, attention.window or tokens)  # that a token reads, on average
                total += 2 * count * tokens * keys * attention.heads * attention.head_size
    return total


def seconds_for(model: LoadedModel, prefills: Sequence[Request]) -> float:
    """Estimate the time that this machine takes for these requests."""
    cores = usable_cores()
    if model.settings.device == "cuda":
        rate = _GPU_RATE
    else:
        rate = cores * (_EXACT_RATE if model.settings.arithmetic == EXACT else _TENSOR_CORE_REFERENCE_RATE)
    return _START_SECONDS + _multiply_adds(model.checkpoint.spec, prefills) / rate


def in_words(seconds: float) -> str:
    """Round a duration, and give it a unit."""
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{max(seconds, 1):.0f} s"
