"""An all-reduce and the norm after it."""

from torch import Tensor

from samesum.core.errors import InputError
from samesum.core.numerics.orders import all_reduce_spans, as_order
from samesum.torch_backend.arrays import describe
from samesum.torch_backend.comm.channel import CHANNELS
from samesum.torch_backend.ops.collectives.all_reduce import all_reduce
from samesum.torch_backend.ops.fused.operands import NORM_ARGUMENTS, NORM_RESULTS, as_rows, fuses, local_norm
from samesum.torch_backend.ops.gradients import Backward, Gradients, Wanted, refusal
from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.rows.norm import add_norm_backward
from samesum.torch_backend.packing import packed_like

_norm_kernel = triton_form("collectives.all_reduce_norm", "all_reduce_norm")


def _all_reduce_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    scheme: str | None,
    scale: Tensor | None,
    order: str,
    group: str,
) -> tuple[Tensor, Tensor]:
    channel = CHANNELS[group]
    if not as_order(order).is_uniform:
        raise InputError(f"order {order} follows an element's place in the message; use all_reduce, then add_norm")
    if not fuses(channel, x):
        return local_norm(all_reduce(x, order=order, group=group), residual, weight, eps, scheme, scale)

    partial = as_rows(x, 0)
    residual_rows = None if residual is None else as_rows(residual, 0)
    weight = weight.contiguous()
    normed = packed_like(partial, scheme)
    total = partial.new_empty(partial.shape)
    rank_sum = all_reduce_spans(as_order(order), channel.size, 1, 1)[0].sum
    chunks = channel.fitting(len(partial), partial[0].nbytes)

    def move() -> None:
        for chunk in chunks:
            _norm_kernel(
                partial[chunk],
                None if residual_rows is None else residual_rows[chunk],
                weight,
                eps,
                scheme,
                scale,
                normed[chunk],
                total[chunk],
                rank_sum,
                channel.symmetric.workspace,
                channel.symmetric.rounds_for(partial[chunk].nbytes),
            )

    channel.call(f"all_reduce_norm of {describe(x)} in order {order}", move)
    return normed.view(*x.shape[:-1], -1), total.view(x.shape)


def _results_like(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, scheme: str | None, *_: object
) -> tuple[Tensor, Tensor]:
    return packed_like(x, scheme), x.new_empty(x.shape)


def _backward(
    grad_normed: Tensor | None,
    grad_total: Tensor | None,
    wanted: Wanted,
    total: Tensor,
    weight: Tensor,
    eps: float,
    scheme: str | None,
) -> Gradients:
    if scheme:
        raise refusal("all_reduce_norm in FP8")
    return add_norm_backward(grad_normed, grad_total, wanted, total, weight, eps)


# Runs `all_reduce`; then `add_norm`, or `norm` if there is no residual; and then `quantize` if there is a scheme.
# `total` is what the norm read.
all_reduce_norm = define(
    f"all_reduce_norm({NORM_ARGUMENTS}, str order, str group) -> {NORM_RESULTS}",
    cpu=_all_reduce_norm,
    fake=_results_like,
    backward=Backward(_backward),
    collective=True,
)
