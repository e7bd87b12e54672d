"""An all-reduce and the norm after it."""

from typing import Any

from torch import Tensor

from samesum.core.errors import InputError
from samesum.core.numerics.orders import all_reduce_spans, as_order
from samesum.torch_backend.arrays import describe
from samesum.torch_backend.comm.channel import CHANNELS
from samesum.torch_backend.ops.collectives.all_reduce import all_reduce
from samesum.torch_backend.ops.fused.operands import NORM_ARGUMENTS, as_rows, fuses, local_norm
from samesum.torch_backend.ops.gradients import Rule
from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.rows.norm import add_norm_backward
from samesum.torch_backend.packing import packed_like

_norm_kernel = triton_form("collectives.all_reduce_norm", "all_reduce_norm")


def _all_reduce_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, scheme: str | None, static: Tensor | None,
    order: str, name: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    channel, how_to_norm = CHANNELS[name], (eps, scheme, static)
    if not as_order(order).is_uniform:
        raise InputError(f"order {order} follows an element's place in the message; use all_reduce, then add_norm")
    if not fuses(channel, x):
        return local_norm(all_reduce(x, order, name), residual, weight, *how_to_norm)
    rows, weight, earlier = as_rows(x, 0), weight.contiguous(), None if residual is None else as_rows(residual, 0)
    out, sums, symmetric = packed_like(rows, scheme), rows.new_empty(rows.shape), channel.symmetric
    how, chunks = (
        all_reduce_spans(as_order(order), channel.size, 1, 1)[0].sum,
        channel.fitting(len(rows), rows[0].nbytes),
    )

    def move() -> None:
        for chunk in chunks:
            norm = (None if earlier is None else earlier[chunk], weight, *how_to_norm, out[chunk], sums[chunk])
            rounds = symmetric.rounds_for(rows[chunk].nbytes)
            _norm_kernel(rows[chunk], *norm, how, symmetric.workspace, rounds)

    channel.call(f"all_reduce_norm of {describe(x)} in order {order}", move)
    return out.view(*x.shape[:-1], -1), sums.view(x.shape)


def _all_reduce_norm_like(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, scheme: str | None, *_: object
) -> tuple[Tensor, Tensor]:
    return packed_like(x, scheme), x.new_empty(x.shape)


def _kept(results: Any, x: Tensor, residual: object, weight: Tensor, eps: float, scheme: str | None, *_: object) -> Any:
    return None if scheme else (results[1], weight, eps)


# all_reduce; add_norm, or with no residual, norm; and with a scheme, quantize -> that, and what the norm read
all_reduce_norm = define(
    f"all_reduce_norm({NORM_ARGUMENTS}, str order, str group) -> (Tensor, Tensor)",
    cpu=_all_reduce_norm,
    fake=_all_reduce_norm_like,
    backward=Rule(_kept, add_norm_backward),
    collective=True,
)
