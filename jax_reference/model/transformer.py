"""The reference model as users call it."""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from samesum.core.arrays import named_arrays
from samesum.core.errors import InputError, require_choice
from samesum.core.model.checkpoint import Checkpoint, open_checkpoint
from samesum.core.model.spec import ModelSpec
from samesum.core.model.tied_head import with_head
from samesum.core.model.updates import updated
from samesum.core.numerics.arithmetics import ARITHMETICS
from samesum.core.numerics.formats import DTYPES
from samesum.core.numerics.fp8 import E4M3
from samesum.core.numerics.orders import Order, as_order
from samesum.core.numerics.versions import chosen_version
from samesum.core.scheduling.memory import model_bytes, require_host_memory
from samesum.core.scheduling.sampling import logit_scales
from samesum.core.scheduling.steps import Chunk
from samesum.core.settings.settings import Settings
from samesum.core.text.prompts import as_tokens, require_fit
from samesum.jax_reference import ieee
from samesum.jax_reference.arrays import on_cpu, pad_rows
from samesum.jax_reference.model import layers
from samesum.jax_reference.model.decoder import Decoder, hidden_states, logits_of
from samesum.jax_reference.model.modules.linear import quantize_new_weights
from samesum.jax_reference.model.modules.run import Pass
from samesum.jax_reference.model.parameters import Skeleton, parameter, parameters, weights_of, with_weights_on_cpu
from samesum.jax_reference.model.traced import transformer
from samesum.jax_reference.tracing import alike, is_traced

Tokens = Sequence[int] | np.ndarray | Array


class Transformer(Decoder):
    """The reference model, as a Flax NNX module that also runs under `jit`, `vmap` and `grad`.

    `model` is a preset, a folder or a hub name, and `dtype` defaults to the checkpoint's. `layers`, `quantization`,
    `max_model_len` and `bits_version` mean what they do for `Engine`.
    """

    def __init__(
        self,
        model: str | Path | Checkpoint,
        *,
        dtype: str | None = None,
        layers: int | None = None,
        quantization: str | None = None,
        max_model_len: int | None = None,
        bits_version: int | None = None,
    ) -> None:
        self.bits_version = chosen_version(bits_version)
        if isinstance(model, Checkpoint):
            checkpoint = model
        else:
            checkpoint = open_checkpoint(model, layers=layers, quantization=quantization, max_model_len=max_model_len)
        dtype = dtype or checkpoint.spec.dtype
        require_choice("dtype", dtype, DTYPES)
        require_host_memory(model_bytes(checkpoint.spec, dtype, 0))
        super().__init__(checkpoint, dtype)

    @property
    def config(self) -> ModelSpec:
        """The model's spec."""
        return self.spec

    def __call__(
        self,
        token_ids: Tokens,
        *,
        arithmetic: str = "hopper",
        invariance: str = "full",
        tp: int = 1,
        order: str | Order | None = None,
    ) -> Any:
        """Return one sequence's logits as float32 [T, V]: a NumPy array, unless the call is traced.

        They are the bits of an engine with this `invariance`, `tp` and `order`, on a card with this `arithmetic`.
        Tokens that do not fit the model raise `InputError`. A traced token outside the vocabulary gives NaN instead.
        """
        settings = _settings(self, arithmetic, tp=tp, invariance=invariance, order=as_order(order) if order else None)
        tokens = checked_tokens(self, token_ids)
        weights = checked_weights(self)
        if is_traced(tokens, weights):
            options: dict[str, Any] = {"skeleton": Skeleton.of(self), "lengths": (len(tokens),), "settings": settings}
            return transformer(weights, jnp.asarray(tokens), None, **options)
        with ieee.float64_on_cpu():
            padded = _logits(with_weights_on_cpu(self), tokens, settings)
            return np.asarray(padded)[: len(tokens)].astype(np.float32)

    def logprobs(
        self, token_ids: Iterable[Tokens] | Array, *, temperature: float = 1.0, arithmetic: str = "hopper"
    ) -> list[Array]:
        """For each sequence, return the float32 logprob of each token after the first, with `Engine.score`'s bits.

        A weight's gradient is one chain over all of the sequences' tokens, in the order given. Raises `InputError`
        unless `token_ids` holds sequences that fit the model.
        """
        if isinstance(token_ids, str) or not isinstance(token_ids, Iterable):
            raise InputError(f"token_ids is a {type(token_ids).__name__}; give a list of sequences of tokens")
        settings = _settings(self, arithmetic)
        scales = logit_scales(temperature)
        weights = checked_weights(self)
        if isinstance(token_ids, Array):
            [token_ids] = alike([token_ids])
        sequences = [checked_tokens(self, tokens, f"token_ids[{index}]") for index, tokens in enumerate(token_ids)]
        lengths = tuple(len(tokens) - 1 for tokens in sequences)
        if not any(lengths):
            return [jnp.zeros(0, jnp.float32) for _ in sequences]
        if not is_traced(sequences, weights):
            with ieee.float64_on_cpu():
                model = with_weights_on_cpu(self)
                return [_logprobs(model, tokens, settings, scales) for tokens in sequences]

        packed = transformer(
            weights,
            jnp.concatenate([tokens[:-1] for tokens in sequences]),
            jnp.concatenate([tokens[1:] for tokens in sequences]),
            skeleton=Skeleton.of(self),
            lengths=tuple(length for length in lengths if length),
            settings=settings,
            temperature=temperature,
        )
        return jnp.split(packed, list(accumulate(lengths))[:-1])

    def state_dict(self) -> dict[str, Array]:
        """Return the weights, under the names that transformers saves Llama and Qwen3-MoE with.

        Raises `InputError` if the model is quantised.
        """
        if self.spec.quantization:
            raise InputError(f"{self.name} holds its weights in {self.spec.quantization}; load it without quantization")
        weights = {}
        for name, param in parameters(self).items():
            values = param.get_value()
            weights[name] = values if param.times == 1 else values.astype(jnp.float32) / np.float32(param.times)
        return with_head(weights, self.spec)

    def load_weights(self, state_dict: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        """Replace some or all tensors, as `Engine.load_weights` does. An FP8 layer quantises its new weight."""
        params = parameters(self)
        with tempfile.TemporaryDirectory(prefix="samesum-weights-") as folder, ieee.float64_on_cpu():
            source = updated(Checkpoint(self.name, self.spec), named_arrays(state_dict), Path(folder))
            for name in source.updates:
                param = params[name]
                param.set_value(parameter(source, name, param.held_in, param.times).get_value())
            quantize_new_weights(self, source.updates)


def _settings(model: Transformer, arithmetic: str, **options: Any) -> Settings:
    """Return the settings of a call, checked against the model."""
    require_choice("arithmetic", arithmetic, ARITHMETICS)
    settings = Settings(predicted=arithmetic, bits_version=model.bits_version, **options)
    settings.check_model(model.spec)
    return settings


def _logits(model: Transformer, tokens: Any, settings: Settings) -> Array:
    """Compute one sequence's logits eagerly, with padded rows."""
    hidden = hidden_states(model, Pass([Chunk(0, tuple(tokens), (), ())], settings))
    return logits_of(model, pad_rows(hidden), settings.arithmetic)


def _logprobs(model: Transformer, tokens: Any, settings: Settings, scales: tuple[float, float]) -> Array:
    """Compute eagerly the logprob of each of a sequence's tokens after the first."""
    if len(tokens) == 1:
        return on_cpu(np.zeros(0, np.float32))
    targets = pad_rows(tokens[1:].astype(np.int64))
    _, logprobs = layers.logprobs(_logits(model, tokens[:-1], settings), targets, scales)
    return on_cpu(np.asarray(logprobs)[: len(tokens) - 1])


def checked_tokens(model: Transformer, token_ids: Tokens, where: str = "token_ids") -> Any:
    """Return one sequence as int32 [T], or raise `InputError`. `where` names the argument in the message."""
    if getattr(token_ids, "ndim", 1) > 1:
        raise InputError(f"{where} has shape {list(np.shape(token_ids))}; give one sequence, or use vmap")
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(token_ids)):
        known = list(token_ids.encode()) if isinstance(token_ids, str) else token_ids
        return np.array(require_fit(where, as_tokens(where, known), model.spec), np.int32)

    tokens = jnp.asarray(token_ids)
    if tokens.ndim != 1 or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise InputError(f"{where} must be a list of whole numbers")
    require_fit(where, [0] * len(tokens), model.spec)  # only the length is known
    # A token that int32 cannot hold becomes -1, so that it cannot wrap round into the vocabulary.
    fits_int32 = tokens == tokens.astype(jnp.int32).astype(tokens.dtype)
    return jnp.where(fits_int32, tokens.astype(jnp.int32), -1)


def checked_weights(model: Transformer) -> dict[str, Array]:
    """Return the model's weights, or raise `InputError` if one has changed its dtype.

    An optimiser may have left them in another dtype, which would silently change the roundings.
    """
    for name, param in parameters(model).items():
        dtype = param.get_value().dtype.name
        if dtype not in (param.held_in, E4M3):
            raise InputError(f"tensor {name} is {dtype}, and the model holds it in {param.held_in}; cast it")
    return weights_of(model)
