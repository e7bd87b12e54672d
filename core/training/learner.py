"""What training asks of a backend's rank."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.spec import ExpertsSpec, ModelSpec
from samesum.core.model.tensors import ROUTER, tensor_shape
from samesum.core.training.packs import Pack
from samesum.core.training.recipe import Progress, Recipe, Update

MASTERS = "masters"
STATES = (MASTERS, "first_moments", "second_moments")


class StepInputs(NamedTuple):
    """One step."""

    packs: Sequence[Pack]
    temperature: float
    recipe: Recipe
    progress: Progress  # with this step
    recompute: bool


class Outcome(NamedTuple):
    logprobs: dict[int, np.ndarray]  # by pack, of those that this rank reports
    grad_norm: float  # if it is not finite, nothing has changed


class Piece(NamedTuple):
    """A run of the elements in some rows and columns of a tensor. The next rank with these has the next run."""

    name: str
    ranges: tuple[range, ...]
    values: np.ndarray


class Learner(Protocol):
    """Holds the optimiser's `STATES` for a runner's weights, or this rank's share of them."""

    def gradients(self, inputs: StepInputs) -> tuple[dict[int, np.ndarray], int | None]:
        """-> the logprobs, and the exact sum of the gradient's fp32 squares in units of 2^-149, if they are finite"""

    def apply(self, update: Update | None) -> None:
        """Changes the states and the runner's weights, or with None only drops the gradients."""

    def load(self, state: str, source: Checkpoint, names: Collection[str] | None = None) -> None:
        """New masters also become the runner's weights."""

    def pieces(self, state: str, names: Collection[str]) -> list[Piece]:
        """Over all ranks, each element is in one."""


def norm_and_update(inputs: StepInputs, squares: int | None) -> tuple[float, Update | None]:
    """Return the gradient's norm and AdamW's numbers, from the sum of squares that `gradients` gave."""
    if squares is None:
        return math.nan, None
    grad_norm = math.sqrt(squares / 2**149)
    return grad_norm, Update.of(inputs.recipe, inputs.progress, grad_norm)


def learn(learner: Learner, inputs: StepInputs) -> Outcome:
    """Make a whole step on one rank."""
    logprobs, squares = learner.gradients(inputs)
    grad_norm, update = norm_and_update(inputs, squares)
    learner.apply(update)
    return Outcome(logprobs, grad_norm)


def assembled(pieces: Iterable[Piece], spec: ModelSpec) -> dict[str, np.ndarray]:
    """Whole tensors, from all ranks' pieces in rank order."""
    runs, whole = defaultdict(list), dict[str, np.ndarray]()
    for name, index, values in pieces:
        runs[name, index].append(values)
    for (name, index), own in runs.items():
        if name not in whole:
            whole[name] = np.empty(tensor_shape(spec, name), np.float32)
        part = whole[name][tuple(slice(side.start, side.stop) for side in index)]
        part[...] = np.concatenate(own).reshape(part.shape)
    return whole


def _block_and_rest(spec: ModelSpec, name: str) -> tuple[int, str]:
    _, _, layer, rest = name.split(".", 3)
    return int(layer), rest


def read_dtype(spec: ModelSpec, name: str, dtype: str) -> str:
    """That in which a model of `dtype` reads a tensor."""
    if f".{ROUTER}." not in name:
        return dtype
    mixer = spec.blocks[_block_and_rest(spec, name)[0]].mixer
    is_wide = isinstance(mixer, ExpertsSpec) and mixer.router.float32 and name.endswith(".weight")
    return "float32" if is_wide or name.endswith("_bias") else dtype


def saved_dtype(spec: ModelSpec, name: str, dtype: str) -> str:
    """A bias that is multiplied as it is read must not be rounded before."""
    is_scaled = name.endswith(".bias") and spec.blocks[_block_and_rest(spec, name)[0]].residual_scale != 1
    return "float32" if is_scaled else read_dtype(spec, name, dtype)


def first_values(source: Checkpoint, name: str, dtype: str, *index: slice) -> np.ndarray:
    """float32. Stored tensors keep all their bits, and dummy ones are those of a model of `dtype`."""
    is_stored = source.files or name in source.updates
    return source.read(name, "float32" if is_stored else read_dtype(source.spec, name, dtype), *index).astype("f4")
