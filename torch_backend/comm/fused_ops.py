"""Collectives joined with a matmul or a norm, as ops.

On symmetric memory each runs our kernels, on chunks that fit the workspace. On the other transports it is the ops that
it stands for, one after the other. The bits are the same.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from samesum.core.errors import InputError
from samesum.core.numerics.formats import ceil_div
from samesum.core.numerics.orders import all_reduce_spans, as_order, reduce_scatter_sum
from samesum.torch_backend import ops
from samesum.torch_backend.arrays import describe
from samesum.torch_backend.comm import collective_ops
from samesum.torch_backend.comm.collective_ops import GROUPS, gathered_like, padded_rows, scattered_like, to_dim
from samesum.torch_backend.library import define, triton_form

if TYPE_CHECKING:
    from samesum.torch_backend.comm.group import Group

_gather_kernel = triton_form("collectives.all_gather_matmul", "all_gather_matmul")
_scatter_kernel = triton_form("collectives.matmul_reduce_scatter", "matmul_reduce_scatter")
_norm_kernel = triton_form("collectives.all_reduce_norm", "all_reduce_norm")
_sharded_norm_kernel = triton_form("collectives.sharded_norm", "sharded_norm")


def _fuses(group: "Group", x: Tensor) -> bool:
    group._check(x, summed=True, has_rows=True)
    return group.transport == "symmetric" and group.size > 1 and bool(x.shape[:-1].numel())


def _rows(x: Tensor, dim: int) -> Tensor:
    """[rows width], with `dim` outermost."""
    return x.detach().movedim(dim, 0).contiguous().view(x.shape[:-1].numel(), x.shape[-1])


def _unflatten(rows: Tensor, like: Tensor, dim: int, count: int | None = None) -> Tensor:
    """Undoes `_rows`, for any length along `dim`. Keeps the first `count` there."""
    inner = like.movedim(dim, 0).shape[1:-1]
    return to_dim(rows.view(len(rows) // inner.numel(), *inner, rows.shape[1])[:count], dim)


def _fitting(group: "Group", total: int, bytes_each: int, multiple: int = 1) -> list[slice]:
    """Chunks of about one size, so that all take the same kernel."""
    most = group._workspace_bytes // bytes_each // multiple * multiple
    if not most:
        raise InputError(
            f"this call needs a workspace of {bytes_each * multiple} bytes, and the group has "
            f"{group._workspace_bytes}; use group.fork(workspace_bytes=...)"
        )
    step = ceil_div(total, ceil_div(total, most) * multiple) * multiple
    return [slice(first, first + step) for first in range(0, total, step)]


def _all_gather_matmul(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    borders: Sequence[int],
    rows: int | None,
    name: str,
    dim: int,
    keep: bool,
) -> tuple[Tensor, Tensor]:
    group = GROUPS[name]
    if not (_fuses(group, x) and x.numel()):
        whole = collective_ops.all_gather(x, rows, name, dim)
        return ops.linear(whole, weight, bias, borders), whole if keep else x.new_empty(0)
    group._check_rows(rows, x.shape[dim])
    shard, weight, bias = _rows(x, dim), weight.contiguous(), None if bias is None else bias.contiguous()
    out = x.new_empty((group.size, len(shard), len(weight)))
    whole = x.new_empty((group.size, *shard.shape) if keep else 0)
    chunks = _fitting(group, len(shard), group.size * shard[0].nbytes)

    def move() -> None:
        for chunk in chunks:
            staged = _gather_kernel(shard[chunk], weight, bias, borders, out[:, chunk], group._symmetric.workspace)
            if keep:
                whole[:, chunk] = staged

    group._call(f"all_gather_matmul of {describe(x)} on dimension {dim}", move)
    return _unflatten(out.flatten(0, 1), x, dim, rows), _unflatten(whole.flatten(0, 1), x, dim, rows) if keep else whole


def _matmul_reduce_scatter(
    x: Tensor, weight: Tensor, bias: Tensor | None, borders: Sequence[int], order: str, name: str, dim: int
) -> Tensor:
    group = GROUPS[name]
    if not (_fuses(group, x) and len(weight)):
        return collective_ops.reduce_scatter(ops.linear(x, weight, bias, borders), order, name, dim)
    rows, weight, bias = _rows(x, dim), weight.contiguous(), None if bias is None else bias.contiguous()
    own = ceil_div(x.shape[dim], group.size) * len(rows) // x.shape[dim]
    how = reduce_scatter_sum(as_order(order), group.size, len(rows) * len(weight) * x.itemsize, group.rank)
    chunks = _fitting(group, len(weight), group.size * own * x.itemsize, multiple=16)
    outs = [x.new_empty((own, len(weight[chunk]))) for chunk in chunks]

    def move() -> None:
        for chunk, out in zip(chunks, outs, strict=True):
            part = None if bias is None else bias[chunk]
            _scatter_kernel(rows, weight[chunk], part, borders, out, how, group._symmetric.workspace)

    shape = [*x.shape[:-1], len(weight)]
    group._call(f"matmul_reduce_scatter to {shape} of {x.dtype} on dimension {dim} in order {order}", move)
    return _unflatten(outs[0] if len(outs) == 1 else torch.cat(outs, dim=1), x, dim)


def _local_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    if residual is None:
        return ops.norm(x, weight, eps), x.clone(memory_format=torch.contiguous_format)
    return ops.add_norm(x, residual, weight, eps)


def _all_reduce_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, order: str, name: str
) -> tuple[Tensor, Tensor]:
    group = GROUPS[name]
    if not as_order(order).is_uniform:
        raise InputError(f"order {order} follows an element's place in the message; use all_reduce, then add_norm")
    if not _fuses(group, x):
        return _local_norm(collective_ops.all_reduce(x, order, name), residual, weight, eps)
    rows, weight, earlier = _rows(x, 0), weight.contiguous(), None if residual is None else _rows(residual, 0)
    out, sums, symmetric = torch.empty_like(rows), torch.empty_like(rows), group._symmetric
    how, chunks = all_reduce_spans(as_order(order), group.size, 1, 1)[0].sum, _fitting(group, len(rows), rows[0].nbytes)

    def move() -> None:
        for chunk in chunks:
            part = None if earlier is None else earlier[chunk]
            _norm_kernel(
                rows[chunk], part, weight, eps, out[chunk], sums[chunk], how, symmetric.workspace, symmetric.push_bytes
            )

    group._call(f"all_reduce_norm of {describe(x)} in order {order}", move)
    return out.view(x.shape), sums.view(x.shape)


def _sharded_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float,
    order: str | None, gather: bool, rows: int | None, name: str, dim: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    group = GROUPS[name]
    if not _fuses(group, x):
        shard = collective_ops.reduce_scatter(x, order, name, dim) if order else x
        normed, sums = _local_norm(shard, residual, weight, eps)
        return collective_ops.all_gather(normed, rows, name, dim) if gather else normed, sums
    weight, earlier = weight.contiguous(), None if residual is None else _rows(residual, dim)
    terms = _rows(padded_rows(x, group.size, dim), dim).unflatten(0, (group.size, -1)) if order else _rows(x, dim)
    group._check_rows(rows, ceil_div(x.shape[dim], group.size if order else 1))
    sums = x.new_empty(terms.shape[-2:])
    out = x.new_empty((group.size, *sums.shape) if gather else sums.shape)
    how = reduce_scatter_sum(as_order(order), group.size, x.nbytes, group.rank) if order else None
    chunks = _fitting(group, len(sums), group.size * sums[0].nbytes)

    def move() -> None:
        for chunk in chunks:
            part, space = None if earlier is None else earlier[chunk], group._symmetric.workspace
            _sharded_norm_kernel(terms[..., chunk, :], part, weight, eps, out[..., chunk, :], sums[chunk], how, space)

    what = f"{'reduce_scatter_' * bool(order)}norm{'_all_gather' * gather} of {describe(x)} on dimension {dim}"
    group._call(what + f" in order {order}" * bool(order), move)
    return _unflatten(out.flatten(0, -2), x, dim, rows), _unflatten(sums, x, dim)


def gathered_product_like(
    x: Tensor, weight: Tensor, _: object, __: object, rows: int | None, group: str, dim: int, keep: bool
) -> tuple[Tensor, Tensor]:
    whole = gathered_like(x, rows, group, dim)
    return ops.product_like(whole, weight), whole if keep else x.new_empty(0)


def scattered_product_like(x: Tensor, weight: Tensor, _: object, __: object, *scattering: object) -> Tensor:
    return scattered_like(ops.product_like(x, weight), *scattering)


def _sharded_norm_like(x: Tensor, *arguments: object) -> tuple[Tensor, Tensor]:
    order, gather, rows, group, dim = arguments[3:]
    sums = scattered_like(x, order, group, dim) if order else x.new_empty(x.shape)
    return gathered_like(sums, rows, group, dim) if gather else torch.empty_like(sums), sums


# all_gather, then linear. The second result is the gathered x if `keep`, and otherwise empty.
all_gather_matmul = define(
    "all_gather_matmul(Tensor x, Tensor weight, Tensor? bias, int[] borders, SymInt? rows, str group, int dim, "
    "bool keep) -> (Tensor, Tensor)",
    cpu=_all_gather_matmul,
    fake=gathered_product_like,
    collective=True,
)
# linear, then reduce_scatter
matmul_reduce_scatter = define(
    "matmul_reduce_scatter(Tensor x, Tensor weight, Tensor? bias, int[] borders, str order, str group, int dim) "
    "-> Tensor",
    cpu=_matmul_reduce_scatter,
    fake=scattered_product_like,
    collective=True,
)
# all_reduce, then add_norm, or with no residual, norm -> the norm and what it read
all_reduce_norm = define(
    "all_reduce_norm(Tensor x, Tensor? residual, Tensor weight, float eps, str order, str group) -> (Tensor, Tensor)",
    cpu=_all_reduce_norm,
    fake=lambda x, *_: (x.new_empty(x.shape), x.new_empty(x.shape)),
    collective=True,
)
# reduce_scatter if there is an order, then the same norm, then all_gather of the norm if `gather`
sharded_norm = define(
    "sharded_norm(Tensor x, Tensor? residual, Tensor weight, float eps, str? order, bool gather, SymInt? rows, "
    "str group, int dim) -> (Tensor, Tensor)",
    cpu=_sharded_norm,
    fake=_sharded_norm_like,
    collective=True,
)
