"""A training step on the reference: the packs' gradients added from left to right, their exact norm, and AdamW."""

import math
from collections.abc import Collection, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from samesum.core.adapters.adapter import LEARNED_SLOT, LowRank
from samesum.core.adapters.names import LORA_A, LORA_B
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.shapes import Shape
from samesum.core.numerics.tensor_digests import digest_of_tensors
from samesum.core.progress import note
from samesum.core.scheduling.sampling import scoring_draw
from samesum.core.settings.settings import Settings
from samesum.core.training.learner import (
    MASTERS,
    STATES,
    Distribution,
    OutputsByPack,
    PackOutputs,
    PassInputs,
    Piece,
    first_values,
)
from samesum.core.training.packs import Pack
from samesum.core.training.prefix_tree import PrefixTree
from samesum.core.training.recipe import Update
from samesum.core.training.trainable import WHOLE_MODEL, Trainable
from samesum.jax_reference.arrays import on_cpu
from samesum.jax_reference.ieee import add, float64_on_cpu, mul, narrow, widen
from samesum.jax_reference.model import scores
from samesum.jax_reference.model.adamw_steps import advance, mantissas_by_exponent, stepped
from samesum.jax_reference.model.modules.linear import quantize_new_weights
from samesum.jax_reference.model.parameters import Skeleton, parameters, weights_of
from samesum.jax_reference.model.runner import ReferenceRunner
from samesum.jax_reference.model.traced import by_target, gradients
from samesum.jax_reference.staging import Program

CHUNK = 1 << 18  # elementwise steps take this many elements at a time, so that each is compiled once


@lru_cache(maxsize=8)
def _pack_program(
    skeleton: Skeleton,
    input_types: tuple[ShapeDtypeStruct, ...],
    structure: Any,
    trained: tuple[tuple[str, Shape], ...],
    tree: PrefixTree,
    settings: Settings,
    distribution: Distribution,
    with_gradients: bool,
) -> Program:
    """Return a program from a pack's arrays and the weights to its outputs, its experts' loads and flat gradients.

    The weights are the leaves of a pytree of this `structure`: the model's by name, and the adapter's terms. The
    gradients are those of the `trained` tensors, or None without gradients. The compiler drops all work for others.
    An empty `grad_entropies` stands for None.
    """
    temperature = distribution.temperature
    filters = distribution.filters
    draw = scoring_draw(temperature, filters)

    def run(
        tokens: Array, targets: Array, grad: Array, grad_entropies: Array, fork_rows: Array, *weights: Array
    ) -> tuple[list[Array], list[Array], Array | None]:
        by_name, adapter = jax.tree.unflatten(structure, weights)
        forks = fork_rows if fork_rows.size else None
        grads, logits, expert_loads = gradients(
            grad,
            by_name,
            tokens,
            targets,
            skeleton=skeleton,
            tree=tree,
            fork_rows=forks,
            settings=settings,
            temperature=temperature,
            filters=filters,
            grad_entropies=grad_entropies if grad_entropies.size else None,
            adapter=adapter,
        )
        unpadded = [grads[name][tuple(map(slice, shape))] for name, shape in trained]  # an adapter's rank is padded
        flat = narrow(jnp.concatenate([tensor.ravel() for tensor in unpadded]), "float32")
        seen = by_target(scores.seen_tokens(tokens, tree, logits.shape[1]), forks) if filters.penalises else None
        outputs = [scores.logprobs(logits, targets, seen, draw)]
        if distribution.entropy:
            outputs.append(scores.entropies(logits, np.array([draw], np.float64)))
        return outputs, expert_loads, flat if with_gradients else None

    return Program("a pack's gradients", run, input_types)


@jax.jit
def _plus(x: Array, y: Array) -> tuple[Array]:
    return (narrow(add(widen(x), widen(y)), "float32"),)


@jax.jit
def _times(x: Array, y: Array) -> tuple[Array]:
    return (narrow(mul(widen(x), widen(y)), "float32"),)


@jax.jit
def _adamw(update: Update, *arrays: Array) -> tuple[Array, ...]:
    """Apply AdamW as `Update` states it, and return the new master weights and the two moments."""
    grad, decays, master, m, v = map(widen, arrays)
    m, v, step = advance(update, grad, m, v)
    master = stepped(master, decays, step)
    return tuple(narrow(state, "float32") for state in (master, m, v))


def _in_chunks(step: Any, *arrays: np.ndarray) -> list[np.ndarray]:
    """Apply an elementwise `step` to flat arrays, a padded chunk at a time, and return each of its results whole."""
    size = len(arrays[0])
    results = []
    for first in range(0, size, CHUNK):
        chunks = [array[first : first + CHUNK] for array in arrays]
        results.append(step(*(np.pad(chunk, (0, CHUNK - len(chunk))) for chunk in chunks)))
    return [np.concatenate(parts)[:size] for parts in zip(*results, strict=True)]


class ReferenceLearner:
    """The reference's `Learner`. Each state is one flat float32 array of the trained tensors, sorted by name."""

    def __init__(self, runner: ReferenceRunner, settings: Settings, trainable: Trainable = WHOLE_MODEL) -> None:
        self._runner = runner
        self._model = runner.model
        self._adapted = trainable.adapted
        self._shapes = dict(sorted(trainable.shapes(self._model.spec).items()))
        self._parameters = {name: param for name, param in parameters(self._model).items() if name in self._shapes}
        self._settings = Settings(predicted=settings.arithmetic, bits_version=settings.bits_version)
        self._sizes = [math.prod(shape) for shape in self._shapes.values()]
        self._states = {state: np.zeros(sum(self._sizes), np.float32) for state in STATES}
        self._grad = np.zeros(0, np.float32)
        self._sum: np.ndarray | None = None  # of the packs' gradients, if there are any
        self._pack_count = 0
        self._kept_round: PassInputs | None = None
        self.mark()

    def _tensors(self, state: str) -> dict[str, np.ndarray]:
        """Return a view of each tensor in a state, by name."""
        parts = np.split(self._states[state], np.cumsum(self._sizes)[:-1])
        return {name: part.reshape(shape) for (name, shape), part in zip(self._shapes.items(), parts, strict=True)}

    def _by_element(self, by_tensor: list[float]) -> np.ndarray:
        """Repeat a number for each tensor over that tensor's elements."""
        return np.repeat(np.array(by_tensor, np.float32), self._sizes)

    def _run(self, pack: Pack, inputs: PassInputs, *, with_gradients: bool) -> PackOutputs:
        """Return a pack's outputs. With gradients, also add those to the sum."""
        grad_entropies = np.zeros(0, np.float32) if pack.grad_entropies is None else pack.grad_entropies
        fork_rows = pack.sharing.fork_rows if pack.sharing else np.zeros(0, np.int64)
        arrays = [pack.tokens, pack.targets, pack.grad, grad_entropies, fork_rows]
        adapter = self._runner.adapters[LEARNED_SLOT] if self._adapted else {}
        weights, structure = jax.tree.flatten((weights_of(self._model), adapter))
        arrays += weights
        program = _pack_program(
            skeleton=Skeleton.of(self._model),
            input_types=tuple(ShapeDtypeStruct(array.shape, array.dtype) for array in arrays),
            structure=structure,
            trained=tuple(self._shapes.items()),
            tree=pack.tree,
            settings=self._settings,
            distribution=inputs.distribution,
            with_gradients=with_gradients,
        )
        outputs, expert_loads, pack_grad = program(*arrays)
        if with_gradients:
            total = np.full(sum(self._sizes), -0.0, np.float32) if self._sum is None else self._sum
            [self._sum] = _in_chunks(_plus, total, np.asarray(pack_grad))
            self._pack_count += 1
        expert_load = np.concatenate(expert_loads) if expert_loads else None
        return PackOutputs(*map(np.asarray, outputs))._replace(expert_load=expert_load)

    @float64_on_cpu()
    def accumulate(self, inputs: PassInputs) -> OutputsByPack:
        """Run the packs forward and backward, and add their gradients to the sum."""
        outputs = {}
        for index, pack in enumerate(inputs.packs):
            note(f"pack {index + 1} of {len(inputs.packs)}")
            outputs[index] = self._run(pack, inputs, with_gradients=True)
        return outputs

    @float64_on_cpu()
    def forward(self, inputs: PassInputs) -> OutputsByPack:
        """Return the packs' outputs. The reference keeps no activations, so `backward` computes them again."""
        self._kept_round = inputs
        return {index: self._run(pack, inputs, with_gradients=False) for index, pack in enumerate(inputs.packs)}

    def backward(self, packs: Sequence[Pack]) -> None:
        """Add the gradients of the kept round's packs to the sum."""
        assert self._kept_round is not None
        self.accumulate(self._kept_round._replace(packs=packs))
        self._kept_round = None

    def mark(self) -> None:
        """Remember the sum as it is now. No add writes to it."""
        self._marked_sum = self._sum
        self._marked_pack_count = self._pack_count

    def roll_back(self, pack_count: int) -> bool:
        """Go back to the marked sum of `pack_count` packs, unless the call failed before it could mark that."""
        self._kept_round = None
        if self._marked_pack_count == pack_count:
            self._sum = self._marked_sum
            self._pack_count = pack_count
        return self._pack_count == pack_count

    @float64_on_cpu()
    def finish_sum(self) -> int | None:
        """Turn the sum into the master weights' gradient, and return the exact sum of its squares."""
        assert self._sum is not None
        # A parameter holds `times` its master weight, so the master's gradient has that factor too.
        times = {name: param.times for name, param in self._parameters.items()}
        factors = self._by_element([times.get(name, 1.0) for name in self._shapes])
        [self._grad] = _in_chunks(_times, self._sum, factors)

        [squares] = _in_chunks(_times, self._grad, self._grad)
        mantissas = mantissas_by_exponent(squares).tolist()
        if mantissas[-1]:  # the exponent of infinity and NaN
            return None
        return sum(mantissa << max(field - 1, 0) for field, mantissa in enumerate(mantissas))

    @float64_on_cpu()
    def apply(self, update: Update | None) -> None:
        """Update the states and the model's weights with the kept gradient. With None, only drop it."""
        self._sum = None
        self._pack_count = 0
        self.mark()
        if not update:
            return
        decays = [update.for_tensor(len(shape)).decay for shape in self._shapes.values()]
        states = _in_chunks(partial(_adamw, update), self._grad, self._by_element(decays), *self._states.values())
        self._states = dict(zip(STATES, states, strict=True))
        self._publish()

    def _publish(self) -> None:
        """Round the master weights into the model's parameters, quantised in FP8, or into a learned adapter's slot."""
        masters = self._tensors(MASTERS)
        for name, param in self._parameters.items():
            values = (masters[name] * np.float32(param.times)).astype(param.held_in)
            param.set_value(on_cpu(values, (param.held_in,)))
        quantize_new_weights(self._model, self._parameters)
        if self._adapted:
            adapter = {
                name: LowRank(masters[name + LORA_A], masters[name + LORA_B], scale)
                for name, (_, scale) in self._adapted.items()
            }
            self._runner.set_adapter(LEARNED_SLOT, adapter)

    @float64_on_cpu()
    def load(self, state: str, source: Checkpoint, names: Collection[str] | None = None) -> None:
        """Read a state, or only the tensors `names` of it. New master weights also become the model's."""
        for name, values in self._tensors(state).items():
            if names is None or name in names:
                values[...] = first_values(source, name, self._model.dtype)
        if state == MASTERS:
            self._publish()

    def pieces(self, state: str, names: Collection[str]) -> list[Piece]:
        """Return the tensors `names` of a state, each whole as one piece."""
        tensors = self._tensors(state)
        return [Piece(name, tuple(map(range, tensors[name].shape)), tensors[name].ravel()) for name in names]

    def masters_digest(self) -> int:
        """Return the digest of the whole master weights."""
        return digest_of_tensors(self._tensors(MASTERS))

    def shared_digest(self, step: int) -> None:
        """Return None, as the reference has no other replica."""
