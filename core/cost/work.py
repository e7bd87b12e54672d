"""The kernels that the fullest rank runs in a step, and the work of each."""

from typing import NamedTuple

from samesum.core.cost.curves import Work
from samesum.core.model.shards import Shard
from samesum.core.model.spec import AttentionSpec, BlockSpec, ModelSpec
from samesum.core.numerics.formats import DTYPES
from samesum.core.settings.settings import Settings

MOST_LEAVES_IN_A_CHAINS_TILE = 2  # more of them take the registers that the largest tile needs
MOST_FLOPS_FOR_A_BYTE = 200  # beyond this the tensor cores bound decode attention, as with a latent for 128 heads


class Step(NamedTuple):
    """Sequences that are alike."""

    sequences: int
    tokens: int  # new ones in each; 1 is decode
    context: int  # the length of each, with them

    @property
    def rows(self) -> int:
        return self.sequences * self.tokens


class Kernel(NamedTuple):
    curve: str
    work: Work


class Projection(NamedTuple):
    outputs: int
    inputs: int
    leaves: int = 1


def fullest_shard(spec: ModelSpec, block: BlockSpec, settings: Settings) -> Shard:
    def columns(shard: Shard) -> int:
        hidden = shard.cuts(block.dense.width).columns if block.dense else ()
        return 3 * len(hidden) + 2 * len(shard.head_cuts(block.attention).columns)

    return max((settings.shard(spec, rank) for rank in range(settings.tp)), key=columns)


def projections(block: BlockSpec, width: int, shard: Shard) -> dict[str, Projection]:
    """Without those of experts."""
    spec, heads = block.attention, shard.head_cuts(block.attention).local
    queries, rank = len(shard.heads(spec)) * spec.head_size, spec.latent and spec.latent.query_rank
    shapes = {"qkv": Projection((rank or queries) + shard.cached_columns(spec), width)}
    shapes["out"] = Projection(width, heads[-1], len(heads) - 1)
    if rank:
        shapes["queries"] = Projection(queries, rank)
    if block.dense:
        hidden = shard.cuts(block.dense.width).local
        shapes |= {"gate-up": Projection(2 * hidden[-1], width), "down": Projection(width, hidden[-1], len(hidden) - 1)}
    return shapes


def matmul(rows: float, shape: Projection, *, fp8: bool, weights: float = 1) -> Kernel:
    """The rows are spread over this many `weights`. In FP8 it includes quantising them.

    A tile goes through K alone, so `depth` bounds a matmul that has too few tiles to fill the GPU.
    """
    outputs, inputs, leaves = shape
    moved = weights * outputs * inputs * (1 if fp8 else 2) + 2 * rows * (inputs + outputs)
    name = "matmul" + "-fp8" * fp8 + "-tree" * (leaves > MOST_LEAVES_IN_A_CHAINS_TILE)
    return Kernel(name, {"bytes": moved, "flops": 2 * rows * outputs * inputs, "depth": inputs})


def _attention(spec: AttentionSpec, shard: Shard, step: Step, itemsize: int) -> Kernel:
    keys = min(step.context, spec.window or step.context)
    short = max(keys - (step.context - step.tokens), 1)  # the queries up to the first that sees so many keys
    pairs = step.sequences * (step.tokens * keys - short * (short - 1) / 2) * len(shard.heads(spec))
    columns = spec.latent.width + spec.latent.kv_rank if spec.latent else 2 * spec.head_size
    cached = step.sequences * keys * shard.cached_columns(spec) * itemsize
    if step.tokens == 1 and 2 * pairs * columns <= MOST_FLOPS_FOR_A_BYTE * cached:
        return Kernel("decode-attention", {"bytes": cached})
    return Kernel("prefill-attention", {"flops": 2 * pairs * columns, "depth": keys})


def _absorbed(spec: AttentionSpec, heads: int, rows: int) -> dict[str, Kernel]:
    if not spec.latent:
        return {}
    rank = spec.latent.kv_rank
    shapes = {"absorb": Projection(rank, spec.head_size - spec.rope_size), "values": Projection(spec.value_size, rank)}
    return {name: matmul(rows * heads, shape, fp8=False, weights=heads) for name, shape in shapes.items()}


def kernels_of(spec: ModelSpec, block: BlockSpec, settings: Settings, step: Step) -> dict[str, Kernel]:
    """The block has each once and `norm` twice. `logits` and `softmax` end the step, with a row a sequence."""
    shard, itemsize = fullest_shard(spec, block, settings), DTYPES[settings.dtype].itemsize
    shapes, column = projections(block, spec.width, shard), step.rows * itemsize
    vocabulary = len(shard.vocabulary(spec.vocabulary))
    kernels = {name: matmul(step.rows, shape, fp8=bool(spec.quantization)) for name, shape in shapes.items()}
    kernels["rope"] = Kernel("rope", {"bytes": 2 * column * shapes["qkv"].outputs})
    kernels["attention"] = _attention(block.attention, shard, step, itemsize)
    kernels |= _absorbed(block.attention, len(shard.heads(block.attention)), step.rows)
    if "down" in shapes:
        kernels["swiglu"] = Kernel("swiglu", {"bytes": 3 * column * shapes["down"].inputs})
    return kernels | {
        "norm": Kernel("norm", {"bytes": 4 * column * spec.width}),
        "logits": matmul(step.sequences, Projection(vocabulary, spec.width), fp8=False),
        "softmax": Kernel("softmax", {"bytes": 8 * step.sequences * vocabulary}),
    }
