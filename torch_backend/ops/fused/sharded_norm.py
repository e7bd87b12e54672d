"""A norm of a rank's tokens, with the reduce-scatter before it, the all-gather after it, or both."""

import torch
from torch import Tensor

from samesum.core.numerics.formats import ceil_div
from samesum.core.numerics.orders import as_order, reduce_scatter_sum
from samesum.torch_backend.arrays import describe
from samesum.torch_backend.comm.channel import CHANNELS
from samesum.torch_backend.ops.collectives.all_gather import all_gather, shard_of
from samesum.torch_backend.ops.collectives.reduce_scatter import reduce_scatter
from samesum.torch_backend.ops.collectives.shapes import gathered_like, padded_rows, scattered_like
from samesum.torch_backend.ops.fused.operands import NORM_ARGUMENTS, NORM_RESULTS, as_rows, from_rows, fuses, local_norm
from samesum.torch_backend.ops.gradients import Backward, Gradients, Wanted, refusal
from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.rows.norm import norm_backward
from samesum.torch_backend.packing import packed_like

_sharded_norm_kernel = triton_form("collectives.sharded_norm", "sharded_norm")


def _sharded_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    scheme: str | None,
    scale: Tensor | None,
    order: str | None,
    gather: bool,
    rows: int | None,
    group: str,
    dim: int,
) -> tuple[Tensor, Tensor]:
    channel = CHANNELS[group]
    if not fuses(channel, x):
        shard = reduce_scatter(x, order=order, group=group, dim=dim) if order else x
        normed, total = local_norm(shard, residual, weight, eps, scheme, scale)
        return all_gather(normed, rows=rows, group=group, dim=dim) if gather else normed, total

    weight = weight.contiguous()
    residual_rows = None if residual is None else as_rows(residual, dim)
    if order:
        terms = as_rows(padded_rows(x, channel.size, dim), dim).unflatten(0, (channel.size, -1))
        rank_sum = reduce_scatter_sum(as_order(order), channel.size, x.nbytes, channel.rank)
    else:
        terms = as_rows(x, dim)
        rank_sum = None
    channel.check_rows(rows, ceil_div(x.shape[dim], channel.size if order else 1))
    total = x.new_empty(terms.shape[-2:])
    normed = packed_like(total.expand(channel.size, -1, -1) if gather else total, scheme)
    row_bytes = max(total[0].nbytes, normed.shape[-1] * normed.itemsize)
    chunks = channel.fitting(len(total), 2 * channel.size * row_bytes)

    def move() -> None:
        for chunk in chunks:
            _sharded_norm_kernel(
                terms[..., chunk, :],
                None if residual_rows is None else residual_rows[chunk],
                weight,
                eps,
                scheme,
                scale,
                normed[..., chunk, :],
                total[chunk],
                rank_sum,
                channel.symmetric.workspace,
            )

    name = ("reduce_scatter_" if order else "") + "norm" + ("_all_gather" if gather else "")
    details = (f" in order {order}" if order else "") + (f" to {scheme}" if scheme else "")
    channel.call(f"{name} of {describe(x)} on dimension {dim}{details}", move)
    return from_rows(normed.flatten(0, -2), x, dim, rows), from_rows(total, x, dim)


def _results_like(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    scheme: str | None,
    scale: Tensor | None,
    order: str | None,
    gather: bool,
    rows: int | None,
    group: str,
    dim: int,
) -> tuple[Tensor, Tensor]:
    total = scattered_like(x, order, group, dim) if order else x.new_empty(x.shape)
    return packed_like(gathered_like(total, rows, group, dim) if gather else total, scheme), total


def _backward(
    grad_normed: Tensor | None,
    grad_total: Tensor | None,
    wanted: Wanted,
    x_shape: torch.Size,
    total: Tensor,
    weight: Tensor,
    eps: float,
    scheme: str | None,
    order: str | None,
    gather: bool,
    group: str,
    dim: int,
) -> Gradients:
    """Return the gradients. The weight's is summed over all ranks' tokens, as it is without sequence parallelism."""
    if scheme:
        raise refusal("sharded_norm in FP8")
    rows = None
    if grad_normed is None:
        grad_normed = torch.zeros_like(total)
    elif gather:
        rows = grad_normed.shape[dim]
        grad_normed = shard_of(grad_normed, total.shape[dim], group, dim)
    grad_total = torch.zeros_like(total) if grad_total is None else grad_total
    grad_shard, _ = norm_backward(grad_normed, total, weight, eps=eps, grad_residual=grad_total)

    gradients = {"x": grad_shard, "residual": grad_shard}
    if "weight" in wanted:
        whole_grad = all_gather(grad_normed, rows=rows, group=group, dim=dim)
        whole_total = all_gather(total, rows=rows, group=group, dim=dim)
        _, gradients["weight"] = norm_backward(whole_grad, whole_total, weight, eps=eps, grad_residual=None)
    if order:
        gradients["x"] = all_gather(grad_shard, rows=x_shape[dim], group=group, dim=dim)
    return gradients


# Runs `reduce_scatter` if there is an `order`, then the norm of `all_reduce_norm`, and then with `gather` an
# `all_gather` of `normed`, which keeps `rows`.
sharded_norm = define(
    f"sharded_norm({NORM_ARGUMENTS}, str? order, bool gather, SymInt? rows, str group, int dim) -> {NORM_RESULTS}",
    cpu=_sharded_norm,
    fake=_results_like,
    backward=Backward(_backward),
    collective=True,
)
