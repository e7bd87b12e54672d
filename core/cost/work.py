"""The kernels that the fullest rank runs in a step, and the work of each."""

from typing import NamedTuple

from samesum.core.cost.curves import Work
from samesum.core.model.shards import Shard
from samesum.core.model.spec import AttentionSpec, BlockSpec, MlpSpec, ModelSpec
from samesum.core.numerics.formats import DTYPES
from samesum.core.serving.settings import Settings

MOST_LEAVES_IN_A_CHAINS_TILE = 2  # more of them take the registers that the largest tile needs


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
        hidden = shard.cuts(block.mixer.width).columns if isinstance(block.mixer, MlpSpec) else ()
        return 3 * len(hidden) + 2 * len(shard.head_cuts(block.attention).columns)

    return max((settings.shard(spec, rank) for rank in range(settings.tp)), key=columns)


def projections(block: BlockSpec, width: int, shard: Shard) -> dict[str, Projection]:
    """Without those of experts."""
    heads = shard.head_cuts(block.attention).local
    keys = len(shard.kv_heads(block.attention)) * block.attention.head_size
    shapes = {"qkv": Projection(heads[-1] + 2 * keys, width), "out": Projection(width, heads[-1], len(heads) - 1)}
    if isinstance(block.mixer, MlpSpec):
        hidden = shard.cuts(block.mixer.width).local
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
    if step.tokens == 1:
        cached = 2 * step.sequences * keys * len(shard.kv_heads(spec)) * spec.head_size
        return Kernel("decode-attention", {"bytes": cached * itemsize})
    short = max(keys - (step.context - step.tokens), 1)  # the queries up to the first that sees so many keys
    pairs = step.sequences * (step.tokens * keys - short * (short - 1) / 2)
    return Kernel("prefill-attention", {"flops": 4 * pairs * len(shard.head_cuts(spec).columns), "depth": keys})


def kernels_of(spec: ModelSpec, block: BlockSpec, settings: Settings, step: Step) -> dict[str, Kernel]:
    """The block has each once and `norm` twice. `logits` and `softmax` end the step, with a row a sequence."""
    shard, itemsize = fullest_shard(spec, block, settings), DTYPES[settings.dtype].itemsize
    shapes, column = projections(block, spec.width, shard), step.rows * itemsize
    vocabulary = len(shard.vocabulary(spec.vocabulary))
    kernels = {name: matmul(step.rows, shape, fp8=bool(spec.quantization)) for name, shape in shapes.items()}
    kernels["rope"] = Kernel("rope", {"bytes": 2 * column * shapes["qkv"].outputs})
    kernels["attention"] = _attention(block.attention, shard, step, itemsize)
    if "down" in shapes:
        kernels["swiglu"] = Kernel("swiglu", {"bytes": 3 * column * shapes["down"].inputs})
    return kernels | {
        "norm": Kernel("norm", {"bytes": 4 * column * spec.width}),
        "logits": matmul(step.sequences, Projection(vocabulary, spec.width), fp8=False),
        "softmax": Kernel("softmax", {"bytes": 8 * step.sequences * vocabulary}),
    }
