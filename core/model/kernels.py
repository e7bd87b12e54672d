"""The terms in which a layer states its work to the cost model."""

from collections.abc import Mapping
from typing import NamedTuple

MOST_LEAVES_IN_A_CHAINS_TILE = 2  # more of them take the registers that the largest tile needs

Work = Mapping[str, float]  # amounts that can each bound the time, such as bytes and flops


class Step(NamedTuple):
    """A step of sequences that all have the same length."""

    sequences: int
    tokens: int  # the new tokens of each sequence; 1 is decode
    context: int  # the length of each sequence, with its new tokens

    @property
    def rows(self) -> int:
        """Return the number of new tokens in the step."""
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
