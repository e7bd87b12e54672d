"""An all-gather that overlaps the matmul after it."""

from torch import Tensor

from samesum.torch_backend.arrays import describe
from samesum.torch_backend.comm.channel import CHANNELS
from samesum.torch_backend.ops.collectives.all_gather import all_gather
from samesum.torch_backend.ops.collectives.shapes import gathered_like
from samesum.torch_backend.ops.fused.operands import Factors, as_rows, from_rows, fuses, local_matmul, taking_factors
from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.matmuls.linear import product_like
from samesum.torch_backend.ops.matmuls.scaled_linear import FACTORS

_gather_kernel = triton_form("collectives.all_gather_matmul", "all_gather_matmul")


@taking_factors
def _all_gather_matmul(
    x: Tensor, factors: Factors, rows: int | None, name: str, dim: int, keep: bool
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
    x: Tensor, factors: Factors, rows: int | None, name: str, dim: int, keep: bool
) -> tuple[Tensor, Tensor]:
    whole = gathered_like(x, rows, name, dim)
    return product_like(whole, *factors), whole if keep else x.new_empty(0)


# all_gather, then linear or scaled_linear. The second result is the gathered x if `keep`, and otherwise empty.
all_gather_matmul = define(
    f"all_gather_matmul(Tensor x, {FACTORS}, SymInt? rows, str group, int dim, bool keep) -> (Tensor, Tensor)",
    cpu=_all_gather_matmul,
    fake=gathered_product_like,
    collective=True,
)
