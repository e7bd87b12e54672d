"""Estimates the memory that training takes, and refuses a run on a CPU that cannot fit."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from itertools import starmap

import psutil

from samesum.core.adapters.adapter import padded_rank
from samesum.core.errors import InputError
from samesum.core.model.spec import AttentionSpec, BlockSpec, ExpertsSpec, GatedDeltaSpec, ModelSpec
from samesum.core.model.tensors import EMBEDDING, HEAD, PROJECTION, Shape, block_shapes, joined_under, parameter_count
from samesum.core.model.tied_head import stored_name
from samesum.core.numerics.constants import LEAVES
from samesum.core.numerics.formats import DTYPES, ceil_div, next_power_of_two
from samesum.core.scheduling.memory import GPU_LOGITS
from samesum.core.settings.filters import NO_FILTERS, Filters
from samesum.core.settings.settings import Settings
from samesum.core.training.learner import STATES
from samesum.core.training.packs import Pack
from samesum.core.training.trainable import WHOLE_MODEL, Trainable

LESS_MEMORY = "lower pack_tokens, turn on recompute, or use more ranks"
ROUTED_EXPERT = r"\.experts\."  # is in the names of the routed experts' tensors
MOST_BYTES_KEPT_TWICE = 1 << 30  # a rank keeps sums of gradients up to this size as they were before a call, too
# A rank holds the gradient of its logits up to this size. Past it, the backward pass computes the logits again.
MOST_LOGIT_GRADIENT_BYTES = 5 << 29
# A frozen head holds that gradient for at most so many rows at a time, and a trained one for all.
FROZEN_HEAD_ROWS = 4096


def _kept_by_token_mixer(spec: AttentionSpec | GatedDeltaSpec, tp: int) -> int:
    """Count the values that all ranks keep of a token mixer for each token. One in fp32 counts twice.

    Attention keeps Q, K and V before and after RoPE, and the heads' results. The gated delta rule keeps its
    projections, its fp32 deltas, and its results before and after the gated norm. Latent attention keeps its queries,
    the heads' results, and on every rank the latents: that of the queries also as its norm reads and writes it.
    """
    if isinstance(spec, GatedDeltaSpec):
        key_heads = max(spec.key_heads, LEAVES)  # each leaf has a copy of a head that it shares
        return 2 * key_heads * spec.key_size + spec.heads * (6 * spec.value_size + 2)
    if latent := spec.latent:
        return spec.heads * (spec.head_size + latent.value_size) + tp * (latent.width + 3 * (latent.query_rank or 0))
    key_and_value_heads = 2 * max(spec.kv_heads, LEAVES)
    values_per_head = 5 if spec.gated else 3  # with a gate, that and the gated result too
    return spec.head_size * (values_per_head * spec.heads + 2 * key_and_value_heads)


def _kept_columns(block: BlockSpec, width: int, tp: int, *, keeps_experts: bool) -> int:
    """Count the values that a rank keeps of a block for the backward pass, for each token.

    These are the norms' results, and what the token mixer and the feed-forward part keep. Experts that span the
    replicas keep nothing, as the backward pass runs them again.
    """
    mixer = block.mixer
    attention_columns = ceil_div(_kept_by_token_mixer(block.attention, tp), tp)
    norm_columns = width * (2 + 2 * block.output_norms)
    columns = attention_columns + norm_columns
    if block.dense:
        columns += 3 * ceil_div(block.dense.width, tp)
    if isinstance(mixer, ExpertsSpec):
        if keeps_experts:  # a rank has room for every choice of every token
            columns += min(mixer.chosen, ceil_div(mixer.count, tp)) * (2 * mixer.width + width)
        if mixer.shared_gate:  # the gate's gradient reads the shared expert's result
            columns += width
    return columns


def _dispatched_columns(block: BlockSpec, width: int, settings: Settings) -> int:
    """Count the values that an owner of experts works on at once, for each token of a round's longest pack.

    It has room for every choice of every replica's tokens, and for their rows as they arrive and leave.
    """
    mixer = block.mixer
    if not (settings.experts_span_replicas and isinstance(mixer, ExpertsSpec)):
        return 0
    choices = min(mixer.chosen, ceil_div(mixer.count, settings.ranks))
    return settings.dp * (choices * (3 * mixer.width + 2 * width) + 3 * width)


def _backward_columns(spec: AttentionSpec | GatedDeltaSpec) -> int:
    """Count the values that only a token mixer's backward pass makes for each token. One in fp32 counts twice.

    For latent attention those are the expanded keys and values, and padded to one size the queries, keys, values and
    results, and their gradients.
    """
    if not isinstance(spec, GatedDeltaSpec):
        padded_size = next_power_of_two(max(spec.head_size, spec.value_size))
        return spec.heads * (spec.head_size + spec.value_size + 8 * padded_size) if spec.latent else 0
    keys = max(spec.key_heads, LEAVES) * spec.key_size
    return 2 * (4 * keys + 3 * spec.heads * (spec.key_size + spec.value_size))


def _adapter_columns(block: BlockSpec, tp: int, rank: int) -> int:
    """Count the values of h that a rank keeps of a block for each token, if all its projections have this rank."""
    leaves = ceil_div(LEAVES, tp)  # each has its own h in a row-parallel projection
    projections = (6 if isinstance(block.attention, GatedDeltaSpec) else 3) + leaves
    if block.dense:
        projections += 2 + leaves
    if isinstance(block.mixer, ExpertsSpec):
        projections += 1 + block.mixer.shared_gate + 3 * block.mixer.chosen
    return projections * padded_rank(rank)


def _gradients_at_once(spec: ModelSpec, settings: Settings, trainable: Trainable) -> int:
    """Count the gradients that a replica's backward pass holds at a time: one layer's, and the two tables'."""

    def gradients_of(name: str, shape: Shape) -> int:
        count = trainable.max_rank * sum(shape) if trainable.adapted else math.prod(shape)  # A has K, and B has N
        is_spread = settings.experts_span_replicas and re.search(ROUTED_EXPERT, name)
        return ceil_div(count, settings.dp) if is_spread else count

    block_sizes = [sum(starmap(gradients_of, block_shapes(block, spec.width).items())) for block in spec.block_counts]
    if trainable.adapted:
        return max(block_sizes)
    tables = sum(trainable.trains(stored_name(spec, name)) for name in (EMBEDDING, HEAD))
    return max(block_sizes) + tables * spec.vocabulary * spec.width


def _dequantized_at_once(spec: ModelSpec, settings: Settings) -> int:
    """Count the values of a rank's largest FP8 matmul, whose weight the backward pass dequantises and transposes."""
    if not spec.quantization:
        return 0
    largest = 0
    for block in spec.block_counts:
        sizes: Counter[str] = Counter()
        for name, shape in block_shapes(block, spec.width).items():
            if re.search(PROJECTION, name):
                is_spread = settings.experts_span_replicas and re.search(ROUTED_EXPERT, name)
                ranks = settings.ranks if is_spread else settings.tp
                sizes[joined_under(name.removesuffix(".weight"))] += ceil_div(math.prod(shape), ranks)
        largest = max(largest, *sizes.values())
    return largest


def logit_gradient_bytes(spec: ModelSpec, settings: Settings, rows: int, trainable: Trainable) -> int:
    """Estimate the bytes of the logits' gradient that a rank holds, if the logprobs' gradients are known beforehand.

    Returns 0 where it holds none, and computes the logits again. All ranks get the same answer.
    """
    held_rows = rows if trainable.trains(stored_name(spec, HEAD)) else min(rows, FROZEN_HEAD_ROWS)
    held_bytes = held_rows * ceil_div(spec.vocabulary, settings.tp) * DTYPES[settings.dtype].itemsize
    return held_bytes if held_bytes <= MOST_LOGIT_GRADIENT_BYTES else 0


def _head_pass_bytes(spec: ModelSpec, settings: Settings, rows: int, trainable: Trainable) -> int:
    """Estimate what a head that holds its logits' gradient works on, beside its own gradient and some logits.

    The leaves of a trained head's gradient take the place of the logits' gradient, and are then joined in a copy.
    """
    held_bytes = logit_gradient_bytes(spec, settings, rows, trainable)
    if not held_bytes:
        return 0
    if trainable.trains(stored_name(spec, HEAD)):
        held_bytes = max(held_bytes, 4 * ceil_div(spec.vocabulary, settings.tp) * spec.width)
    return held_bytes + rows * LEAVES * spec.width * DTYPES[settings.dtype].itemsize


def activation_bytes(
    spec: ModelSpec, settings: Settings, rows: int, *, recompute: bool, trainable: Trainable = WHOLE_MODEL
) -> int:
    """Estimate the bytes that a pack of `rows` takes on a rank. SP would save some of them.

    They include the fp32 gradients of one layer, the embedding and the head, as far as those are trained. In FP8 they
    also include two copies of one matmul's weight in the dtype.
    """
    tp = settings.tp
    itemsize = DTYPES[settings.dtype].itemsize
    kept_columns = {
        block: _kept_columns(block, spec.width, tp, keeps_experts=not settings.experts_span_replicas)
        + _adapter_columns(block, tp, trainable.max_rank)
        for block in spec.block_counts
    }

    all_layers_columns = 2 * spec.layers * spec.width
    if not recompute:
        all_layers_columns += sum(count * kept_columns[block] for block, count in spec.block_counts.items())
    working_columns = 2 * max(kept_columns.values()) + ceil_div(spec.vocabulary, LEAVES) + LEAVES * spec.width
    working_columns += ceil_div(max(_backward_columns(block.attention) for block in spec.block_counts), tp)
    working_columns += max(_dispatched_columns(block, spec.width, settings) for block in spec.block_counts)
    working_bytes = max(rows * itemsize * working_columns, _head_pass_bytes(spec, settings, rows, trainable))
    activations = rows * itemsize * all_layers_columns + working_bytes

    gradients = 4 * ceil_div(_gradients_at_once(spec, settings, trainable), tp)
    logits = 8 * min(rows * spec.vocabulary, GPU_LOGITS)
    dequantized = 2 * itemsize * _dequantized_at_once(spec, settings)
    return activations + gradients + logits + dequantized


def filter_bytes(spec: ModelSpec, filters: Filters, rows: int) -> int:
    """Estimate the bytes that the sampler's filters add to `activation_bytes`, for their copies of some logits."""
    return 0 if filters == NO_FILTERS else 8 * min(rows * spec.vocabulary, GPU_LOGITS)


def require_host_room(spec: ModelSpec, settings: Settings, trainable: Trainable = WHOLE_MODEL) -> None:
    """Refuse a model that this machine's memory cannot train on the CPU.

    The estimate is a lower bound, as it leaves out the packs.
    """
    held_weights = settings.dp * parameter_count(spec)
    if settings.experts_span_replicas:
        held_weights -= (settings.dp - 1) * parameter_count(spec, ROUTED_EXPERT)
    weight_bytes = held_weights * (1 if spec.quantization else DTYPES[settings.dtype].itemsize)
    state_and_grad_bytes = 4 * (len(STATES) + 1)
    needed = weight_bytes + trainable.parameter_count(spec) * state_and_grad_bytes
    if needed > (total := psutil.virtual_memory().total):
        raise InputError(
            f"too little memory: training needs {needed / 2**30:.1f} GiB, "
            f"and this machine has {total / 2**30:.1f} GiB; use fewer --layers, or a GPU"
        )


def require_host_room_for_pack(
    spec: ModelSpec, settings: Settings, packs: Sequence[Pack], *, recompute: bool, trainable: Trainable = WHOLE_MODEL
) -> None:
    """Refuse a step on a CPU that cannot fit. The system would not raise an error there, but kill a rank."""
    rows = max(len(pack.tokens) for pack in packs)
    needed = settings.tp * activation_bytes(spec, settings, rows, recompute=recompute, trainable=trainable)
    if needed > (available := psutil.virtual_memory().available):
        raise InputError(
            f"too little memory: a pack of {rows} tokens needs {needed / 2**30:.1f} GiB, and this machine has "
            f"{available / 2**30:.1f} GiB free; {LESS_MEMORY}"
        )
