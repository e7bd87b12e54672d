"""What a training run changes: all of a model's tensors, those that are not frozen, or only an adapter."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property, partial
from pathlib import Path

from samesum.core.adapters.adapter import Adapter, LowRank
from samesum.core.adapters.initial import initial_matrix
from samesum.core.adapters.lora import LoRA, RankAndScale
from samesum.core.adapters.names import LORA_A, LORA_B, projection_of
from samesum.core.errors import InputError
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.shapes import Shape
from samesum.core.model.spec import ModelSpec
from samesum.core.model.storage import Stored
from samesum.core.model.tensors import EMBEDDING, HEAD, SELECTION_BIAS, parameter_count, tensor_shape, tensor_shapes
from samesum.core.model.tied_head import stored_name


@dataclass(frozen=True)
class Trainable:
    """Says which tensors a learner trains. `Trainable()` is the whole model.

    A tensor that is not trained has no gradient, master or moment, and no part in the gradient's norm.

    With an adapter, the whole base model is frozen. Each adapted projection then has two trained tensors of its own:
    `PROJECTION.lora_A.weight` of [rank K] and `PROJECTION.lora_B.weight` of [N rank]. No two projections share an A,
    not even an expert's gate and up. PEFT's stacked experts do share one, but PEFT joins separate pairs into that form
    as it loads them, and a shared A that we load becomes a copy for each projection.

    A learner has no first values to draw. The `Checkpoint` that `Learner.load` gets holds the adapter's matrices under
    those names, so `first_values` reads them like any tensor. Masters that it loads or updates go, rounded to the
    dtype, into the runner's `LEARNED_SLOT`.

    Attributes:
        frozen: The names of the base model's tensors that stay as they are, if there is no adapter. A tied head is
            named as the embedding. They may be only some of the tensors that run as one matmul, such as `k_proj`.
        adapted: The rank and scale of each projection that has an adapter, in the order of the model's tensors.
    """

    frozen: frozenset[str] = frozenset()
    adapted: Mapping[str, RankAndScale] = field(default_factory=dict)

    @classmethod
    def of(cls, spec: ModelSpec, *, lora: LoRA | None = None, frozen: Collection[str] = ()) -> "Trainable":
        """Return what a run of this model trains, given its `lora` or the shell patterns of its `frozen` tensors."""
        if isinstance(frozen, str):
            frozen = [frozen]
        if not (isinstance(frozen, Collection) and all(isinstance(pattern, str) for pattern in frozen)):
            raise InputError(f'frozen is {frozen!r:.80}; use patterns for the names of tensors, as in ["*embed*"]')
        if lora is None:
            return cls(frozen=_frozen_names(spec, frozen))
        if not isinstance(lora, LoRA):
            raise InputError(f"lora is a {type(lora).__name__}; use samesum.LoRA(r=..., alpha=...)")
        if frozen:
            raise InputError("lora already freezes the whole model; drop frozen, and choose with target_modules")
        return cls(adapted=lora.resolve(spec))

    @cached_property
    def max_rank(self) -> int:
        """Return the adapter's largest rank, or 0 if there is no adapter."""
        return max((rank for rank, _ in self.adapted.values()), default=0)

    def trains(self, name: str) -> bool:
        """Say whether the optimiser holds the tensor of this name, which may be the base model's or the adapter's."""
        if self.adapted:
            return projection_of(name) in self.adapted
        return name not in self.frozen

    def shape(self, spec: ModelSpec, name: str) -> Shape:
        """Return the whole shape of a tensor of the base model or of the adapter."""
        projection = projection_of(name)
        if projection is None:
            return tensor_shape(spec, name)
        outputs, inputs = tensor_shape(spec, f"{projection}.weight")
        rank = self.adapted[projection].rank
        return (rank, inputs) if name.endswith(LORA_A) else (outputs, rank)

    def shapes(self, spec: ModelSpec) -> dict[str, Shape]:
        """Return the whole shape of each tensor that the optimiser holds, by name."""
        if not self.adapted:
            return {name: shape for name, shape in tensor_shapes(spec) if name not in self.frozen}
        names = (projection + matrix for projection in self.adapted for matrix in (LORA_A, LORA_B))
        return {name: self.shape(spec, name) for name in names}

    def parameter_count(self, spec: ModelSpec) -> int:
        """Count the values that the optimiser holds."""
        if self == WHOLE_MODEL:  # it is counted by the kind of block, which is faster
            return parameter_count(spec)
        return sum(map(math.prod, self.shapes(spec).values()))

    def with_new_adapter(self, checkpoint: Checkpoint, seed: int) -> Checkpoint:
        """Return the masters that a new run starts from: the checkpoint, with the adapter's first values in `updates`.

        A matrix is drawn only when it is read, so the result is cheap to send to a rank.
        """
        if not self.adapted:
            return checkpoint
        matrices = {
            name: Stored(Path(), 0, "F32", shape, expanded=partial(initial_matrix, seed, name, shape))
            for name, shape in self.shapes(checkpoint.spec).items()
        }
        return replace(checkpoint, updates=checkpoint.updates | matrices)

    def read_adapter(self, masters: Checkpoint) -> Adapter:
        """Return the adapter whose matrices `masters` holds, in float32, as `Runner.set_adapter` takes it."""
        return {
            name: LowRank(masters.read(name + LORA_A, "float32"), masters.read(name + LORA_B, "float32"), scale)
            for name, (_, scale) in self.adapted.items()
        }


WHOLE_MODEL = Trainable()


def _frozen_names(spec: ModelSpec, patterns: Collection[str]) -> frozenset[str]:
    """Return the names of the tensors that match a shell pattern. Refuse one that matches none, or nothing left."""
    if not patterns:
        return frozenset()
    names = [name for name, _ in tensor_shapes(spec)]
    frozen: set[str] = set()
    for pattern in patterns:
        matches = {stored_name(spec, name) for name in (*names, HEAD) if fnmatchcase(name, pattern)}
        if not matches:
            raise InputError(
                f"frozen: {pattern!r} matches no tensor; use * for any text in a whole name, such as {EMBEDDING}"
            )
        frozen |= matches
    if all(name in frozen or name.endswith(SELECTION_BIAS) for name in names):
        raise InputError("frozen matches every tensor, so nothing is left to train; for an adapter, give lora")
    return frozenset(frozen)
