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
    """A step of sequences that all have the same length."""

    sequences: int
    tokens: int  # the new tokens of each sequence; 1 is decode
    context: int  # the length of each sequence, with its new tokens

    @property
    def rows(self) -> int:
        return self.sequences * self.tokens


class Kernel(NamedTuple):
    """One launch: the name of the curve that models it, and its work."""

    curve: str
    work: Work


class Projection(NamedTuple):
    """The shape of one rank's weight matrix, and the number of leaves in its sum over the inputs."""

    outputs: int
    inputs: int
    leaves: int = 1


def fullest_shard(spec: ModelSpec, block: BlockSpec, settings: Settings) -> Shard:
    """Return the shard of the TP rank that has the most columns of this block, and so takes longest."""

    def columns(shard: Shard) -> int:
        hidden = shard.cuts(block.dense.width).columns if block.dense else ()
        return 3 * len(hidden) + 2 * len(shard.head_cuts(block.attention).columns)

    return max((settings.shard(spec, rank) for rank in range(settings.tp)), key=columns)


def projections(block: BlockSpec, width: int, shard: Shard) -> dict[str, Projection]:
    """Return the shapes of a block's projections on one rank, without those of routed experts."""
    attention = block.attention
    head_cuts = shard.head_cuts(attention).local
    query_columns = len(shard.heads(attention)) * attention.head_size
    query_rank = attention.latent and attention.latent.query_rank
    shapes = {
        "qkv": Projection((query_rank or query_columns) + shard.cached_columns(attention), width),
        "out": Projection(width, head_cuts[-1], leaves=len(head_cuts) - 1),
    }
    if query_rank:
        shapes["queries"] = Projection(query_columns, query_rank)
    if block.dense:
        hidden_cuts = shard.cuts(block.dense.width).local
        shapes["gate-up"] = Projection(2 * hidden_cuts[-1], width)
        shapes["down"] = Projection(width, hidden_cuts[-1], leaves=len(hidden_cuts) - 1)
    return shapes


def matmul(rows: float, shape: Projection, *, fp8: bool, weights: float = 1) -> Kernel:
    """Return the kernel that multiplies `rows`, spread over `weights` matrices. In FP8 it also quantises the rows.

    A tile goes through K alone, so `depth` bounds a matmul that has too few tiles to fill the GPU.
    """
    outputs, inputs, leaves = shape
    weight_bytes = weights * outputs * inputs * (1 if fp8 else 2)
    activation_bytes = 2 * rows * (inputs + outputs)
    name = "matmul-fp8" if fp8 else "matmul"
    if leaves > MOST_LEAVES_IN_A_CHAINS_TILE:
        name += "-tree"
    work = {"bytes": weight_bytes + activation_bytes, "flops": 2 * rows * outputs * inputs, "depth": inputs}
    return Kernel(name, work)


def _attention(spec: AttentionSpec, shard: Shard, step: Step, itemsize: int) -> Kernel:
    """Return the attention kernel, which is bound by the KV cache's bytes in most decode steps, and else by flops."""
    keys = min(step.context, spec.window or step.context)
    ramp = max(keys - (step.context - step.tokens), 1)  # the queries up to the first that sees so many keys
    query_key_pairs = step.sequences * (step.tokens * keys - ramp * (ramp - 1) / 2) * len(shard.heads(spec))
    columns = spec.latent.width + spec.latent.kv_rank if spec.latent else 2 * spec.head_size
    cached_bytes = step.sequences * keys * shard.cached_columns(spec) * itemsize
    if step.tokens == 1 and 2 * query_key_pairs * columns <= MOST_FLOPS_FOR_A_BYTE * cached_bytes:
        return Kernel("decode-attention", {"bytes": cached_bytes})
    return Kernel("prefill-attention", {"flops": 2 * query_key_pairs * columns, "depth": keys})


def _absorbed(spec: AttentionSpec, heads: int, rows: int) -> dict[str, Kernel]:
    """Return latent attention's two matmuls for each head: into the latent space, and back out to values."""
    if not spec.latent:
        return {}
    rank = spec.latent.kv_rank
    shapes = {"absorb": Projection(rank, spec.head_size - spec.rope_size), "values": Projection(spec.value_size, rank)}
    return {name: matmul(rows * heads, shape, fp8=False, weights=heads) for name, shape in shapes.items()}


def kernels_of(spec: ModelSpec, block: BlockSpec, settings: Settings, step: Step) -> dict[str, Kernel]:
    """Return a block's kernels by name. It runs each once and `norm` twice.

    `logits` and `softmax` run once at the end of the step, with a row for each sequence.
    """
    shard = fullest_shard(spec, block, settings)
    itemsize = DTYPES[settings.dtype].itemsize
    shapes = projections(block, spec.width, shard)
    column_bytes = step.rows * itemsize
    vocabulary = len(shard.vocabulary(spec.vocabulary))
    kernels = {name: matmul(step.rows, shape, fp8=bool(spec.quantization)) for name, shape in shapes.items()}
    kernels["rope"] = Kernel("rope", {"bytes": 2 * column_bytes * shapes["qkv"].outputs})
    kernels["attention"] = _attention(block.attention, shard, step, itemsize)
    kernels |= _absorbed(block.attention, len(shard.heads(block.attention)), step.rows)
    if "down" in shapes:
        kernels["swiglu"] = Kernel("swiglu", {"bytes": 3 * column_bytes * shapes["down"].inputs})
    return kernels | {
        "norm": Kernel("norm", {"bytes": 4 * column_bytes * spec.width}),
        "logits": matmul(step.sequences, Projection(vocabulary, spec.width), fp8=False),
        "softmax": Kernel("softmax", {"bytes": 8 * step.sequences * vocabulary}),
    }
