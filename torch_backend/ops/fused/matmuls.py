"""A matmul that overlaps the all-gather before it, or the reduce-scatter after it.

Each is the other's backward pass.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samesum.core.numerics.formats import ceil_div, dtype_name
from samesum.core.numerics.fp8 import BLOCK
from samesum.core.numerics.orders import as_order, reduce_scatter_sum
from samesum.torch_backend.arrays import describe
from samesum.torch_backend.comm.channel import CHANNELS
from samesum.torch_backend.lora import lora_term
from samesum.torch_backend.ops.collectives.all_gather import all_gather, shard_of
from samesum.torch_backend.ops.collectives.reduce_scatter import reduce_scatter
from samesum.torch_backend.ops.collectives.shapes import gathered_like, resized_rows, scattered_like
from samesum.torch_backend.ops.fused.operands import (
    Factors,
    as_rows,
    from_rows,
    fuses,
    term_as_rows,
    term_for_outputs,
    term_of_shard_rows,
)
from samesum.torch_backend.ops.gradients import Backward, Gradients, Wanted, refusal
from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.matmuls.backward import summed_input_gradient
from samesum.torch_backend.ops.matmuls.gradients import parameter_gradients, transposed
from samesum.torch_backend.ops.matmuls.lora_gradients import (
    LORA_BACKWARD_ARGUMENTS,
    SavedLora,
    adapter_gradients,
    h_gradient,
    input_term,
    unsaved_input,
)
from samesum.torch_backend.ops.matmuls.products import LORA_ARGUMENTS, product_like
from samesum.torch_backend.ops.matmuls.regrouping import regrouped_by_leaf
from samesum.torch_backend.ops.matmuls.scaled_linear import FACTORS

_gather_kernel = triton_form("collectives.all_gather_matmul", "all_gather_matmul")
_scatter_kernel = triton_form("collectives.matmul_reduce_scatter", "matmul_reduce_scatter")


def _all_gather_matmul(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    borders: Sequence[int],
    scales: Tensor | None,
    dtype: torch.dtype | None,
    rows: int | None,
    group: str,
    dim: int,
    keep: bool,
    overlap: bool = True,
    *lora: Any,
) -> tuple[Tensor, Tensor]:
    channel = CHANNELS[group]
    term = lora_term(*lora)
    factors = Factors(weight, bias, borders, scales, dtype).rounded_like(x)
    if not (fuses(channel, x) and x.numel() and overlap):
        gathered = all_gather(x, rows=rows, group=group, dim=dim)
        return factors.multiply(gathered, term), gathered if keep else x.new_empty(0)

    channel.check_rows(rows, x.shape[dim])
    shard = as_rows(x, dim)
    term = term and term_as_rows(term, dim, channel.size * x.shape[dim])
    out = x.new_empty((channel.size, len(shard), len(weight)), dtype=dtype)
    gathered = x.new_empty((channel.size, *shard.shape) if keep else 0)
    chunks = channel.fitting(len(shard), channel.size * shard[0].nbytes)

    def move() -> None:
        workspace = channel.symmetric.workspace
        for chunk in chunks:
            chunk_term = term and term_of_shard_rows(term, channel.size, chunk)
            staged = _gather_kernel(
                shard[chunk], factors.weight, factors.bias, borders, scales, out[:, chunk], workspace, chunk_term
            )
            if keep:
                gathered[:, chunk] = staged

    channel.call(f"all_gather_matmul of {describe(x)} on dimension {dim}", move)
    product = from_rows(out.flatten(0, 1), x, dim, rows)
    return product, from_rows(gathered.flatten(0, 1), x, dim, rows) if keep else gathered


def gathered_product_like(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    borders: Sequence[int],
    scales: Tensor | None,
    dtype: torch.dtype | None,
    rows: int | None,
    group: str,
    dim: int,
    keep: bool,
    *_: object,
) -> tuple[Tensor, Tensor]:
    """Return empty tensors with the shapes of `all_gather_matmul`'s results."""
    gathered = gathered_like(x, rows, group, dim)
    return product_like(gathered, weight, dtype), gathered if keep else x.new_empty(0)


WHOLE_ON_EACH_RANK = "whole"  # takes an order's place where every rank holds the whole weight, so nothing is summed


def _all_gather_matmul_backward(
    grad_product: Tensor | None,
    grad_gathered: Tensor | None,
    wanted: Wanted,
    x: Tensor | None,
    x_shape: torch.Size,
    weight: Tensor,
    scales: Tensor | None,
    group: str,
    dim: int,
    keep: bool,
    overlap: bool,
    order: str | None,
    output_cuts: Sequence[int],
    output_leaves: int,
    lora: SavedLora,
) -> Gradients:
    """Multiply and reduce-scatter for x. Only this rank's rows were saved, so gather them again for the weight or A."""
    if scales is not None or order is None or grad_product is None:
        raise refusal("all_gather_matmul")
    gradients = {}
    grad_h = h_gradient(grad_product, lora, output_cuts, output_leaves)
    if "x" in wanted:

        def rows_for_x(rows: Tensor) -> Tensor:
            """Take this rank's rows if it needs no other's, and otherwise pad all rows for the reduce-scatter."""
            if order == WHOLE_ON_EACH_RANK:
                return shard_of(rows, x_shape[dim], group, dim)
            return resized_rows(rows, CHANNELS[group].size * x_shape[dim], dim)

        grad = rows_for_x(grad_product)
        term = input_term(None if grad_h is None else rows_for_x(grad_h), lora)
        if order == WHOLE_ON_EACH_RANK:
            gradients["x"] = summed_input_gradient(grad, [weight], output_cuts, output_leaves, group="", **term)
        elif overlap:
            gradients["x"] = _scattered_input_gradient(
                grad, weight, output_cuts, output_leaves, order, group, dim, **term
            )
        else:
            partial = summed_input_gradient(grad, [weight], output_cuts, output_leaves, group="", **term)
            gradients["x"] = reduce_scatter(partial, order=order, group=group, dim=dim)
        if keep and grad_gathered is not None:
            gradients["x"] = gradients["x"] + shard_of(grad_gathered, x_shape[dim], group, dim)
    if "weight" in wanted or "lora_a" in wanted:
        x = all_gather(x, rows=grad_product.shape[dim], group=group, dim=dim)
    gradients |= parameter_gradients(grad_product, x, wanted)
    output_group = "" if order == WHOLE_ON_EACH_RANK else group
    return gradients | adapter_gradients(grad_product, grad_h, x, lora, wanted, output_group=output_group)


def _scattered_input_gradient(
    grad: Tensor, weight: Tensor, cuts: Sequence[int], leaves: int, order: str, group: str, dim: int, **lora: Any
) -> Tensor:
    """Compute `input_gradient` and its reduce-scatter as one op."""
    weight = transposed([weight], groups=1, dtype=grad.dtype)
    borders = cuts
    if len(cuts) > leaves + 1:
        grad, borders = regrouped_by_leaf(grad, cuts, leaves)
        weight, _ = regrouped_by_leaf(weight, cuts, leaves)
    return matmul_reduce_scatter(
        grad, weight, bias=None, borders=borders, scales=None, dtype=None, order=order, group=group, dim=dim, **lora
    )


GATHER_ARGUMENTS = f"Tensor x, {FACTORS}, SymInt? rows, str group, int dim, bool keep, bool overlap=True"
GATHER_RESULTS = "(Tensor product, Tensor gathered)"

# Runs `all_gather`, and then `linear` or `scaled_linear`. `gathered` is empty unless `keep` asks for it. Without
# `overlap` they run one after the other. The gradient of x is reduce-scattered in `order`, and the outputs are cut into
# leaves for it as in `linear`. An adapter's h and slots are those of all ranks' rows.
all_gather_matmul = define(
    f"all_gather_matmul({GATHER_ARGUMENTS}, {LORA_ARGUMENTS}) -> {GATHER_RESULTS}",
    cpu=_all_gather_matmul,
    fake=gathered_product_like,
    backward=Backward(
        _all_gather_matmul_backward,
        f"str? order=None, int[]? output_cuts=None, int output_leaves=1, {LORA_BACKWARD_ARGUMENTS}",
        unsaved_input,
    ),
    collective=True,
)


def _matmul_reduce_scatter(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    borders: Sequence[int],
    scales: Tensor | None,
    dtype: torch.dtype | None,
    order: str,
    group: str,
    dim: int,
    *lora: Any,
) -> Tensor:
    channel = CHANNELS[group]
    term = lora_term(*lora)
    factors = Factors(weight, bias, borders, scales, dtype).rounded_like(x)
    outputs = len(weight)
    if not (fuses(channel, x) and outputs):
        return reduce_scatter(factors.multiply(x, term), order=order, group=group, dim=dim)

    dtype = dtype or x.dtype
    rows = as_rows(x, dim)
    term = term and term_as_rows(term, dim, x.shape[dim])
    shard_rows = ceil_div(x.shape[dim], channel.size) * len(rows) // x.shape[dim]
    rank_sum = reduce_scatter_sum(as_order(order), channel.size, len(rows) * outputs * dtype.itemsize, channel.rank)
    chunks = channel.fitting(outputs, channel.size * shard_rows * dtype.itemsize, multiple=BLOCK)
    outs = [x.new_empty((shard_rows, len(weight[chunk])), dtype=dtype) for chunk in chunks]

    def move() -> None:
        workspace = channel.symmetric.workspace
        for chunk, out in zip(chunks, outs, strict=True):
            part = factors.for_outputs(chunk)
            chunk_term = term and term_for_outputs(term, chunk)
            _scatter_kernel(rows, part.weight, part.bias, borders, part.scales, out, rank_sum, workspace, chunk_term)

    product = f"{dtype_name(dtype)}{[*x.shape[:-1], outputs]}"
    channel.call(f"matmul_reduce_scatter to {product} on dimension {dim} in order {order}", move)
    return from_rows(outs[0] if len(outs) == 1 else torch.cat(outs, dim=1), x, dim)


def scattered_product_like(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    borders: Sequence[int],
    scales: Tensor | None,
    dtype: torch.dtype | None,
    order: str,
    group: str,
    dim: int,
    *_: object,
) -> Tensor:
    """Return an empty tensor with the shape of `matmul_reduce_scatter`'s result."""
    return scattered_like(product_like(x, weight, dtype), order, group, dim)


def _matmul_reduce_scatter_backward(
    grad: Tensor,
    wanted: Wanted,
    x: Tensor | None,
    x_shape: torch.Size,
    weight: Tensor,
    scales: Tensor | None,
    group: str,
    dim: int,
    lora: SavedLora,
) -> Gradients:
    """Gather the gradient and multiply for x, and use the gathered gradient for the weight too."""
    if scales is not None:
        raise refusal("matmul_reduce_scatter in FP8")
    grad_h = h_gradient(grad, lora)
    if grad_h is not None:
        grad_h = all_gather(grad_h, rows=x_shape[dim], group=group, dim=dim)
    grad_x, gathered_grad = all_gather_matmul(
        grad,
        transposed([weight], groups=1, dtype=grad.dtype),
        bias=None,
        borders=[0, len(weight)],
        scales=None,
        dtype=None,
        rows=x_shape[dim],
        group=group,
        dim=dim,
        keep=True,
        **input_term(grad_h, lora),
    )
    gradients = {"x": grad_x} | parameter_gradients(gathered_grad, x, wanted)
    return gradients | adapter_gradients(gathered_grad, grad_h, x, lora, wanted)


SCATTER_ARGUMENTS = f"Tensor x, {FACTORS}, str order, str group, int dim"

# Runs `linear` or `scaled_linear`, and then `reduce_scatter`.
matmul_reduce_scatter = define(
    f"matmul_reduce_scatter({SCATTER_ARGUMENTS}, {LORA_ARGUMENTS}) -> Tensor",
    cpu=_matmul_reduce_scatter,
    fake=scattered_product_like,
    backward=Backward(_matmul_reduce_scatter_backward, LORA_BACKWARD_ARGUMENTS, unsaved_input),
    collective=True,
)
