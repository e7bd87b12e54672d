"""The interface through which training drives a backend's rank, and what all backends do alike around it."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.spec import BlockSpec, ExpertsSpec, ModelSpec
from samesum.core.model.spec.token_mixers.gated_delta import DECAY_RATES
from samesum.core.model.tensors import ROUTER
from samesum.core.settings.filters import NO_FILTERS, Filters
from samesum.core.training.packs import Pack
from samesum.core.training.recipe import Progress, Recipe, Update
from samesum.core.training.trainable import WHOLE_MODEL, Trainable

MASTERS = "masters"
STATES = (MASTERS, "first_moments", "second_moments")


class Distribution(NamedTuple):
    """The sampler's settings under which one call turns logits into logprobs, and whether it wants the entropies."""

    temperature: float = 1.0
    filters: Filters = NO_FILTERS
    entropy: bool = False


class PassInputs(NamedTuple):
    """All that a rank needs to run some packs."""

    packs: Sequence[Pack]
    distribution: Distribution = Distribution()
    recompute: bool = False  # run each layer again in the backward pass, in place of keeping its activations


class PackOutputs(NamedTuple):
    """What a pack's forward pass gives for each of its targets, whose gradients the `Pack` has, and for each expert."""

    logprobs: np.ndarray  # float32 [T + F]
    entropies: np.ndarray | None = None  # float32 [T + F], if the `Distribution` wants them
    expert_load: np.ndarray | None = None  # the rows that went to each expert, layer after layer, if there are experts


OutputsByPack = dict[int, PackOutputs]  # by the index in `PassInputs.packs`, for the packs that a rank reports


class Piece(NamedTuple):
    """A rank's part of one block of a tensor.

    `ranges` gives the block's rows and columns, and `values` is a run of its flattened elements. The next rank with a
    piece of the same block has the next run.
    """

    name: str
    ranges: tuple[range, ...]
    values: np.ndarray


class Learner(Protocol):
    """Holds the optimiser's `STATES` for a runner's weights, or this rank's share of them, and a sum of gradients.

    Each pack's gradient is added to that sum from the right, whichever call brings the pack, until `apply`.
    """

    def accumulate(self, inputs: PassInputs) -> OutputsByPack:
        """Run the packs forward and backward, and add their gradients to the sum."""

    def forward(self, inputs: PassInputs) -> OutputsByPack:
        """Run a round forward, which is at most one pack for each replica, and keep it in place of any earlier one."""

    def backward(self, packs: Sequence[Pack]) -> None:
        """Run the kept round backward, and add its gradients to the sum. `packs` are its packs, with their `grad`."""

    def mark(self) -> None:
        """Remember the sum as it is now, for `roll_back`."""

    def roll_back(self, pack_count: int) -> bool:
        """Drop a kept round, and go back to the marked sum of `pack_count` packs. Return False if that sum is gone."""

    def finish_sum(self) -> int | None:
        """Turn the sum into the master weights' gradient. Only `apply` may follow.

        Returns the exact sum of the gradient's fp32 squares in units of 2^-149, or None if a square is not finite.
        """

    def apply(self, update: Update | None) -> None:
        """Update the states and the runner's weights, and empty the sum. With None, only empty it."""

    def load(self, state: str, source: Checkpoint, names: Collection[str] | None = None) -> None:
        """Load a state for the named tensors, or for all. New master weights also become the runner's weights."""

    def pieces(self, state: str, names: Collection[str]) -> list[Piece]:
        """Return this rank's pieces of a state for the named tensors. Each element is in exactly one rank's."""

    def masters_digest(self) -> int:
        """Return the digest of this rank's pieces of the master weights. The ranks' digests add up to the whole one."""

    def shared_digest(self, step: int) -> int | None:
        """Return a digest of the weights that the other replicas hold too, for this step. With no others, None."""


def experts_by_layer(spec: ModelSpec) -> dict[int, int]:
    """Return the number of routed experts in each layer that has some."""
    return {layer: block.mixer.count for layer, block in enumerate(spec.blocks) if isinstance(block.mixer, ExpertsSpec)}


def norm_and_update(squares: int | None, recipe: Recipe, progress: Progress) -> tuple[float, Update | None]:
    """Return the gradient's norm and AdamW's numbers, from what `finish_sum` gave. `progress` counts this step."""
    if squares is None:
        return math.nan, None
    grad_norm = math.sqrt(squares / 2**149)
    return grad_norm, Update.of(recipe, progress, grad_norm)


def learn(learner: Learner, inputs: PassInputs, recipe: Recipe, progress: Progress) -> float:
    """Make a whole step on one rank, and return the gradient's norm. If that is not finite, nothing has changed."""
    learner.accumulate(inputs)
    grad_norm, update = norm_and_update(learner.finish_sum(), recipe, progress)
    learner.apply(update)
    return grad_norm


def assembled(pieces: Iterable[Piece], spec: ModelSpec, trainable: Trainable = WHOLE_MODEL) -> dict[str, np.ndarray]:
    """Join all ranks' pieces, which must come in rank order, into whole float32 tensors by name."""
    runs_by_block = defaultdict(list)
    for name, ranges, values in pieces:
        runs_by_block[name, ranges].append(values)
    tensors: dict[str, np.ndarray] = {}
    for (name, ranges), runs in runs_by_block.items():
        if name not in tensors:
            tensors[name] = np.empty(trainable.shape(spec, name), np.float32)
        block = tensors[name][tuple(slice(side.start, side.stop) for side in ranges)]
        block[...] = np.concatenate(runs).reshape(block.shape)
    return tensors


def _block_of(spec: ModelSpec, name: str) -> BlockSpec:
    """Return the block that a tensor such as `model.layers.3.mlp.gate.weight` belongs to."""
    _, _, layer, _ = name.split(".", 3)
    return spec.blocks[int(layer)]


def read_dtype(spec: ModelSpec, name: str, dtype: str) -> str:
    """Return the dtype in which a model of `dtype` reads a tensor. A_log and some of a router's stay in float32."""
    if name.endswith(DECAY_RATES):
        return "float32"
    if f".{ROUTER}." not in name:
        return dtype
    mixer = _block_of(spec, name).mixer
    is_float32_weight = isinstance(mixer, ExpertsSpec) and mixer.router.float32 and name.endswith(".weight")
    return "float32" if is_float32_weight or name.endswith("_bias") else dtype


def saved_dtype(spec: ModelSpec, name: str, dtype: str) -> str:
    """Return the dtype in which a model of `dtype` saves a tensor."""
    # A bias that is multiplied as it is read must not be rounded before that.
    is_scaled_bias = name.endswith(".bias") and _block_of(spec, name).residual_scale != 1
    return "float32" if is_scaled_bias else read_dtype(spec, name, dtype)


def first_values(source: Checkpoint, name: str, dtype: str, *index: slice) -> np.ndarray:
    """Read the float32 values that an optimiser's state starts from, for the `index` of a tensor.

    A stored tensor keeps all its bits. A dummy one has the values that a model of `dtype` would get.
    """
    is_stored = source.files or name in source.updates
    source_dtype = "float32" if is_stored else read_dtype(source.spec, name, dtype)
    return source.read(name, source_dtype, *index[:2]).astype(np.float32)  # no rank cuts a later dimension
