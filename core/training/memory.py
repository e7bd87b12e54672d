"""The memory that training takes."""

import math
from collections.abc import Sequence

import psutil

from samesum.core.errors import InputError
from samesum.core.model.spec import BlockSpec, ExpertsSpec, ModelSpec
from samesum.core.model.tensors import block_shapes, parameter_count
from samesum.core.numerics.constants import LEAVES
from samesum.core.numerics.formats import DTYPES, ceil_div
from samesum.core.scheduling.memory import GPU_LOGITS
from samesum.core.settings.settings import Settings
from samesum.core.training.learner import STATES
from samesum.core.training.packs import Pack

LESS_MEMORY = "lower pack_tokens, turn on recompute, or use more ranks"


def _kept_columns(block: BlockSpec, width: int, tp: int) -> int:
    """For a token: the norms' results, Q, K and V before and after RoPE, the heads' results, and the mixer's."""
    attention, mixer = block.attention, block.mixer
    keys = 2 * max(attention.kv_heads, LEAVES)  # each leaf has a copy of a head that it shares
    columns = ceil_div(attention.head_size * (3 * attention.heads + 2 * keys), tp) + width * (
        2 + 2 * block.output_norms
    )
    if block.dense:
        columns += 3 * ceil_div(block.dense.width, tp)
    if isinstance(mixer, ExpertsSpec):  # a rank has room for every choice of every token
        columns += min(mixer.chosen, ceil_div(mixer.count, tp)) * (2 * mixer.width + width)
    return columns


def activation_bytes(spec: ModelSpec, settings: Settings, rows: int, *, recompute: bool) -> int:
    """An estimate for a pack on a rank, with its fp32 gradients of a layer and the tables. SP would save some."""
    tp, itemsize, blocks = settings.tp, DTYPES[settings.dtype].itemsize, spec.block_counts
    kept = {block: _kept_columns(block, spec.width, tp) for block in blocks}
    layers = 2 * spec.layers * spec.width + (0 if recompute else sum(n * kept[block] for block, n in blocks.items()))
    working = rows * itemsize * (2 * max(kept.values()) + ceil_div(spec.vocabulary, LEAVES) + LEAVES * spec.width)
    largest = max(sum(map(math.prod, block_shapes(block, spec.width).values())) for block in blocks)
    gradients = 4 * ceil_div(largest + 2 * spec.vocabulary * spec.width, tp)
    return rows * layers * itemsize + working + gradients + 8 * min(rows * spec.vocabulary, GPU_LOGITS)


def require_host_room(spec: ModelSpec, settings: Settings) -> None:
    """For training on this machine's CPU. A lower bound, as it leaves out the packs."""
    needed = parameter_count(spec) * (settings.dp * DTYPES[settings.dtype].itemsize + 4 * (len(STATES) + 1))
    if needed > (total := psutil.virtual_memory().total):
        raise InputError(
            f"too little memory: training needs {needed / 2**30:.1f} GiB, "
            f"and this machine has {total / 2**30:.1f} GiB; use fewer --layers, or a GPU"
        )


def require_host_room_for_pack(spec: ModelSpec, settings: Settings, packs: Sequence[Pack], *, recompute: bool) -> None:
    """Refuse a step on a CPU that cannot fit. The system would not raise an error there, but kill a rank."""
    rows = max(len(pack.tokens) for pack in packs)
    needed = settings.tp * activation_bytes(spec, settings, rows, recompute=recompute)
    if needed > (available := psutil.virtual_memory().available):
        raise InputError(
            f"too little memory: a pack of {rows} tokens needs {needed / 2**30:.1f} GiB, and this machine has "
            f"{available / 2**30:.1f} GiB free; {LESS_MEMORY}"
        )
