"""The kernels that the fullest rank runs in a step, and the work of each."""

from typing import NamedTuple

from samesum.core.cost.curves import Work
from samesum.core.model.config import ModelConfig
from samesum.core.model.shards import Shard, shard_of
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


def fullest_shard(config: ModelConfig, settings: Settings) -> Shard:
    shards = (shard_of(config, settings.tp, rank, in_leaves=settings.in_leaves) for rank in range(settings.tp))
    return max(shards, key=lambda shard: 3 * shard.mlp.local[-1] + 2 * shard.attention.local[-1])


def projections(config: ModelConfig, shard: Shard) -> dict[str, Projection]:
    heads, hidden = shard.attention.local, shard.mlp.local
    return {
        "qkv": Projection(heads[-1] + 2 * len(shard.kv_heads) * config.head_size, config.width),
        "out": Projection(config.width, heads[-1], len(heads) - 1),
        "gate-up": Projection(2 * hidden[-1], config.width),
        "down": Projection(config.width, hidden[-1], len(hidden) - 1),
    }


def matmul(rows: float, shape: Projection, *, fp8: bool, weights: float = 1) -> Kernel:
    """The rows are spread over this many `weights`. In FP8 it includes quantising them.

    A tile goes through K alone, so `depth` bounds a matmul that has too few tiles to fill the GPU.
    """
    outputs, inputs, leaves = shape
    moved = weights * outputs * inputs * (1 if fp8 else 2) + 2 * rows * (inputs + outputs)
    name = "matmul" + "-fp8" * fp8 + "-tree" * (leaves > MOST_LEAVES_IN_A_CHAINS_TILE)
    return Kernel(name, {"bytes": moved, "flops": 2 * rows * outputs * inputs, "depth": inputs})


def _attention(config: ModelConfig, shard: Shard, step: Step, itemsize: int) -> Kernel:
    if step.tokens == 1:
        cached = 2 * step.sequences * step.context * len(shard.kv_heads) * config.head_size
        return Kernel("decode-attention", {"bytes": cached * itemsize})
    pairs = step.rows * (step.context - (step.tokens - 1) / 2)
    return Kernel("prefill-attention", {"flops": 4 * pairs * shard.attention.local[-1], "depth": step.context})


def kernels_of(config: ModelConfig, settings: Settings, step: Step) -> dict[str, Kernel]:
    """A dense layer has each once and `norm` twice. `logits` and `softmax` end the step, with a row a sequence."""
    shard, itemsize = fullest_shard(config, settings), DTYPES[settings.dtype].itemsize
    shapes, column = projections(config, shard), step.rows * itemsize
    return {name: matmul(step.rows, shape, fp8=bool(config.quantization)) for name, shape in shapes.items()} | {
        "rope": Kernel("rope", {"bytes": 2 * column * shapes["qkv"].outputs}),
        "attention": _attention(config, shard, step, itemsize),
        "swiglu": Kernel("swiglu", {"bytes": 3 * column * shapes["down"].inputs}),
        "norm": Kernel("norm", {"bytes": 4 * column * config.width}),
        "logits": matmul(step.sequences, Projection(len(shard.vocabulary), config.width), fp8=False),
        "softmax": Kernel("softmax", {"bytes": 8 * step.sequences * len(shard.vocabulary)}),
    }
