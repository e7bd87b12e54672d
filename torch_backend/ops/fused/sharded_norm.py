"""A norm of a rank's tokens, with the reduce-scatter before it, the all-gather after it, or both."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samesum.core.numerics.formats import ceil_div
from samesum.core.numerics.orders import as_order, reduce_scatter_sum
from samesum.torch_backend.arrays import describe
from samesum.torch_backend.comm.channel import CHANNELS
from samesum.torch_backend.ops.collectives.all_gather import all_gather, own_part
from samesum.torch_backend.ops.collectives.reduce_scatter import reduce_scatter
from samesum.torch_backend.ops.collectives.shapes import gathered_like, padded_rows, scattered_like
from samesum.torch_backend.ops.fused.operands import NORM_ARGUMENTS, as_rows, from_rows, fuses, local_norm
from samesum.torch_backend.ops.gradients import Rule
from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.rows.norm import norm_backward
from samesum.torch_backend.packing import packed_like

_sharded_norm_kernel = triton_form("collectives.sharded_norm", "sharded_norm")


def _sharded_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, scheme: str | None, static: Tensor | None,
    order: str | None, gather: bool, rows: int | None, name: str, dim: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    channel, how_to_norm = CHANNELS[name], (eps, scheme, static)
    if not fuses(channel, x):
        shard = reduce_scatter(x, order, name, dim) if order else x
        normed, sums = local_norm(shard, residual, weight, *how_to_norm)
        return all_gather(normed, rows, name, dim) if gather else normed, sums
    weight, earlier = weight.contiguous(), None if residual is None else as_rows(residual, dim)
    terms = (
        as_rows(padded_rows(x, channel.size, dim), dim).unflatten(0, (channel.size, -1)) if order else as_rows(x, dim)
    )
    channel.check_rows(rows, ceil_div(x.shape[dim], channel.size if order else 1))
    sums = x.new_empty(terms.shape[-2:])
    out = packed_like(sums.expand(channel.size, -1, -1) if gather else sums, scheme)
    how = reduce_scatter_sum(as_order(order), channel.size, x.nbytes, channel.rank) if order else None
    chunks = channel.fitting(len(sums), 2 * channel.size * max(sums[0].nbytes, out.shape[-1] * out.itemsize))

    def move() -> None:
        for chunk in chunks:
            norm = (None if earlier is None else earlier[chunk], weight, *how_to_norm, out[..., chunk, :], sums[chunk])
            _sharded_norm_kernel(terms[..., chunk, :], *norm, how, channel.symmetric.workspace)

    what = f"{'reduce_scatter_' * bool(order)}norm{'_all_gather' * gather} of {describe(x)} on dimension {dim}"
    channel.call(what + f" in order {order}" * bool(order) + f" to {scheme}" * bool(scheme), move)
    return from_rows(out.flatten(0, -2), x, dim, rows), from_rows(sums, x, dim)


def _sharded_norm_like(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, scheme: str | None, static: Tensor | None,
    order: str | None, gather: bool, rows: int | None, name: str, dim: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    sums = scattered_like(x, order, name, dim) if order else x.new_empty(x.shape)
    return packed_like(gathered_like(sums, rows, name, dim) if gather else sums, scheme), sums


def _kept(
    results: Sequence[Tensor], x: Tensor, residual: object, weight: Tensor, eps: float, scheme: str | None,
    static: object, order: str | None, gather: bool, rows: object, name: str, dim: int,
) -> tuple[Any, ...] | None:  # fmt: skip
    return None if scheme else (results[1], weight, eps, x.shape[dim] if order else None, gather, name, dim)


def _backward(
    needed: Sequence[bool], grads: Sequence[Tensor | None], sums: Tensor, weight: Tensor, eps: float,
    scattered: int | None, gathered: bool, name: str, dim: int,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The weight's gradient is summed over all ranks' tokens, as without sequence parallelism."""
    grad, passed = (torch.zeros_like(sums) if x is None else x for x in grads)
    rows = None
    if gathered and grads[0] is not None:
        rows, grad = grad.shape[dim], own_part(grad, sums.shape[dim], name, dim)
    own, of_weight = norm_backward(grad, sums, weight, eps, passed)
    if needed[2]:
        _, of_weight = norm_backward(*(all_gather(x, rows, name, dim) for x in (grad, sums)), weight, eps, None)
    return own if scattered is None else all_gather(own, scattered, name, dim), own, of_weight


# reduce_scatter if there is an order, then the same norm, then all_gather of the norm if `gather`
sharded_norm = define(
    f"sharded_norm({NORM_ARGUMENTS}, str? order, bool gather, SymInt? rows, str group, int dim) -> (Tensor, Tensor)",
    cpu=_sharded_norm,
    fake=_sharded_norm_like,
    backward=Rule(_kept, _backward),
    collective=True,
)
