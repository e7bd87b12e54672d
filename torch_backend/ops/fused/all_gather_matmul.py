"""An all-gather that overlaps the matmul after it."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from samesum.torch_backend.arrays import describe
from samesum.torch_backend.comm.channel import CHANNELS
from samesum.torch_backend.ops.collectives.all_gather import all_gather
from samesum.torch_backend.ops.collectives.shapes import gathered_like, resized_rows
from samesum.torch_backend.ops.fused.operands import Factors, as_rows, from_rows, fuses, local_matmul, taking_factors
from samesum.torch_backend.ops.gradients import Rule, backward_pass
from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.matmuls.gradients import transposed, weight_gradient
from samesum.torch_backend.ops.matmuls.linear import product_like
from samesum.torch_backend.ops.matmuls.projection import bias_gradient, flat_rows
from samesum.torch_backend.ops.matmuls.scaled_linear import FACTORS

_gather_kernel = triton_form("collectives.all_gather_matmul", "all_gather_matmul")


@taking_factors
def _all_gather_matmul(
    x: Tensor, factors: Factors, rows: int | None, name: str, dim: int, keep: bool, *_: object
) -> tuple[Tensor, Tensor]:
    channel = CHANNELS[name]
    if not (fuses(channel, x) and x.numel()):
        whole = all_gather(x, rows, name, dim)
        return local_matmul(whole, factors), whole if keep else x.new_empty(0)
    channel.check_rows(rows, x.shape[dim])
    shard = as_rows(x, dim)
    out = x.new_empty((channel.size, len(shard), len(factors.weight)), dtype=factors.dtype)
    whole = x.new_empty((channel.size, *shard.shape) if keep else 0)
    chunks = channel.fitting(len(shard), channel.size * shard[0].nbytes)

    def move() -> None:
        for chunk in chunks:
            staged = _gather_kernel(shard[chunk], *factors[:4], out[:, chunk], channel.symmetric.workspace)
            if keep:
                whole[:, chunk] = staged

    channel.call(f"all_gather_matmul of {describe(x)} on dimension {dim}", move)
    return from_rows(out.flatten(0, 1), x, dim, rows), from_rows(whole.flatten(0, 1), x, dim, rows) if keep else whole


@taking_factors
def gathered_product_like(
    x: Tensor, factors: Factors, rows: int | None, name: str, dim: int, keep: bool, *_: object
) -> tuple[Tensor, Tensor]:
    whole = gathered_like(x, rows, name, dim)
    return product_like(whole, *factors), whole if keep else x.new_empty(0)


@taking_factors
def _kept(x: Tensor, factors: Factors, _: object, name: str, dim: int, keep: bool, *rest: Any) -> Any:
    return (x, factors.weight, factors.bias, name, dim, *rest) if rest and factors.scales is None and not keep else None


def _backward(needed: Sequence[bool], grads: Sequence[Tensor], x: Tensor, weight: Tensor, *rest: Any) -> list[Any]:
    """A matmul and a reduce-scatter. The rows are gathered again for the weight."""
    (bias, name, dim, order, cuts), grad = rest, grads[0]
    found: list[Any] = [None, None, bias_gradient(grad, bias) if needed[2] else None]
    if needed[0]:
        whole = resized_rows(grad, CHANNELS[name].size * x.shape[dim], dim)
        factors = (transposed([weight], 1, x.dtype), None, cuts, None, None)
        found[0] = backward_pass("matmul_reduce_scatter")(whole, *factors, order, name, dim)
    if needed[1]:
        gathered = all_gather(x, grad.shape[dim], name, dim)
        found[1] = weight_gradient(flat_rows(grad), flat_rows(gathered), None, weight.dtype)
    return found


# all_gather, then linear or scaled_linear. The second result is the gathered x if `keep`, and otherwise empty. The
# gradient of x needs the last two: the order of its reduce-scatter, and the borders of its chains.
all_gather_matmul = define(
    f"all_gather_matmul(Tensor x, {FACTORS}, SymInt? rows, str group, int dim, bool keep, str? order=None, "
    "int[]? cuts=None) -> (Tensor, Tensor)",
    cpu=_all_gather_matmul,
    fake=gathered_product_like,
    backward=Rule(lambda _, *given: _kept(*given), _backward),
    collective=True,
)
