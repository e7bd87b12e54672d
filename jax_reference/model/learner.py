"""A training step on the reference: the packs from left to right, the exact norm, and AdamW."""

from collections.abc import Collection
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from samesum.core.model.checkpoint import Checkpoint
from samesum.core.progress import note
from samesum.core.scheduling.sampling import logit_scales
from samesum.core.settings.settings import Settings
from samesum.core.training.learner import MASTERS, STATES, Piece, StepInputs, first_values
from samesum.core.training.recipe import Update
from samesum.jax_reference.arrays import on_cpu
from samesum.jax_reference.ieee import add, div, float64_on_cpu, mul, narrow, raw_bits, sqrt, sub, widen
from samesum.jax_reference.model import layers
from samesum.jax_reference.model.decoder import Decoder
from samesum.jax_reference.model.parameters import Skeleton, parameters
from samesum.jax_reference.model.traced import gradients
from samesum.jax_reference.staging import Program

CHUNK = 1 << 18  # elementwise steps take so many at a time, and so are compiled once


@lru_cache(maxsize=8)
def _of_pack(skeleton: Skeleton, likes: tuple[ShapeDtypeStruct, ...], names: tuple[str, ...], **how: Any) -> Program:
    """From a pack's arrays and the weights, to all their gradients in one flat array, and the logprobs."""

    def run(tokens: Array, targets: Array, grad: Array, *weights: Array) -> tuple[Array, Array]:
        found, logits = gradients(
            grad, dict(zip(names, weights, strict=True)), tokens, targets, skeleton=skeleton, **how
        )
        flat = jnp.concatenate([found[name].ravel() for name in names])
        return narrow(flat, "float32"), layers.logprobs(logits, targets, logit_scales(how["temperature"]))[1]

    return Program("a pack's gradients", run, likes)


@jax.jit
def _plus(x: Array, y: Array) -> tuple[Array]:
    return (narrow(add(widen(x), widen(y)), "float32"),)


@jax.jit
def _times(x: Array, y: Array) -> tuple[Array]:
    return (narrow(mul(widen(x), widen(y)), "float32"),)


@jax.jit
def _mantissas_by_exponent(squares: Array) -> Array:
    bits = raw_bits(squares).astype(jnp.int64)
    field = bits >> 23 & 0xFF
    return jnp.zeros(256, jnp.int64).at[field].add(bits & 0x7FFFFF | jnp.where(field > 0, 1 << 23, 0))


@jax.jit
def _adamw(update: Update, *given: Array) -> tuple[Array, ...]:
    grad, decays, master, m, v = map(widen, given)
    grad = mul(grad, update.clip)
    m = add(mul(m, update.beta1), mul(grad, update.share1))
    v = add(mul(v, update.beta2), mul(mul(grad, grad), update.share2))
    master = sub(mul(master, decays), mul(update.rate, div(m, add(mul(sqrt(v), update.correction), update.eps))))
    return tuple(narrow(x, "float32") for x in (master, m, v))


def _in_chunks(step: Any, *arrays: np.ndarray) -> list[np.ndarray]:
    size, results = len(arrays[0]), []
    for first in range(0, size, CHUNK):
        own = [x[first : first + CHUNK] for x in arrays]
        results.append(step(*(np.pad(x, (0, CHUNK - len(x))) for x in own)))
    return [np.concatenate(parts)[:size] for parts in zip(*results, strict=True)]


class ReferenceLearner:
    """Each state is one flat float32 array, with the tensors in the order of their names."""

    def __init__(self, model: Decoder, settings: Settings) -> None:
        self._model, self._parameters = model, dict(sorted(parameters(model).items()))
        self._settings = Settings(predicted=settings.arithmetic, bits_version=settings.bits_version)
        self._sizes = [x.get_value().size for x in self._parameters.values()]
        self._states = {state: np.zeros(sum(self._sizes), np.float32) for state in STATES}
        self._sum = np.zeros(0, np.float32)

    def _tensors(self, state: str) -> dict[str, np.ndarray]:
        parts = zip(self._parameters.items(), np.split(self._states[state], np.cumsum(self._sizes)[:-1]), strict=True)
        return {name: part.reshape(x.get_value().shape) for (name, x), part in parts}

    def _by_element(self, by_tensor: list[float]) -> np.ndarray:
        return np.repeat(np.array(by_tensor, np.float32), self._sizes)

    @float64_on_cpu()
    def gradients(self, inputs: StepInputs) -> tuple[dict[int, np.ndarray], int | None]:
        how = {"names": tuple(self._parameters), "settings": self._settings, "temperature": inputs.temperature}
        logprobs, total = {}, np.full(sum(self._sizes), -0.0, np.float32)
        for index, (lengths, *arrays) in enumerate(inputs.packs):
            note(f"pack {index + 1} of {len(inputs.packs)}")
            arrays += [x.get_value() for x in self._parameters.values()]
            likes = tuple(ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)
            program = _of_pack(Skeleton.of(self._model), likes, lengths=lengths, **how)
            own, logprobs[index] = map(np.asarray, program(*arrays))
            [total] = _in_chunks(_plus, total, own)
        [self._sum] = _in_chunks(_times, total, self._by_element([x.times for x in self._parameters.values()]))
        sums = _mantissas_by_exponent(*_in_chunks(_times, self._sum, self._sum)).tolist()
        return logprobs, None if sums[-1] else sum(own << max(field - 1, 0) for field, own in enumerate(sums))

    @float64_on_cpu()
    def apply(self, update: Update | None) -> None:
        if update:
            decays = self._by_element([update.for_tensor(x.get_value().ndim).decay for x in self._parameters.values()])
            new = _in_chunks(partial(_adamw, update), self._sum, decays, *self._states.values())
            self._states = dict(zip(STATES, new, strict=True))
            self._publish()

    def _publish(self) -> None:
        for own, master in zip(self._parameters.values(), self._tensors(MASTERS).values(), strict=True):
            own.set_value(on_cpu((master * np.float32(own.times)).astype(own.held_in), (own.held_in,)))

    def load(self, state: str, source: Checkpoint, names: Collection[str] | None = None) -> None:
        for name, values in self._tensors(state).items():
            if names is None or name in names:
                values[...] = first_values(source, name, self._model.dtype)
        if state == MASTERS:
            self._publish()

    def pieces(self, state: str, names: Collection[str]) -> list[Piece]:
        tensors = self._tensors(state)
        return [Piece(name, tuple(map(range, tensors[name].shape)), tensors[name].ravel()) for name in names]
