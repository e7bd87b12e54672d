"""The reference model as users call it."""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from samesum.core.arrays import named_arrays
from samesum.core.errors import InputError, require_choice
from samesum.core.model import tensors
from samesum.core.model.checkpoint import Checkpoint, open_checkpoint
from samesum.core.model.spec import ModelSpec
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
from samesum.jax_reference.model import layers, scaled
from samesum.jax_reference.model.decoder import Decoder, hidden_states, logits_of
from samesum.jax_reference.model.modules.linear import Linear
from samesum.jax_reference.model.modules.run import Pass
from samesum.jax_reference.model.parameters import Skeleton, parameter, parameters, weights_of, with_weights_on_cpu
from samesum.jax_reference.model.traced import transformer
from samesum.jax_reference.tracing import alike, is_traced

Tokens = Sequence[int] | np.ndarray | Array


class Transformer(Decoder):
    """The reference model. `model` is a preset, a folder or a hub name, and `dtype` defaults to the checkpoint's."""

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
        checkpoint = (
            model
            if isinstance(model, Checkpoint)
            else open_checkpoint(model, layers=layers, quantization=quantization, max_model_len=max_model_len)
        )
        require_choice("dtype", dtype := dtype or checkpoint.spec.dtype, DTYPES)
        require_host_memory(model_bytes(checkpoint.spec, dtype, 0))
        super().__init__(checkpoint, dtype)

    @property
    def config(self) -> ModelSpec:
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
        """One sequence's logits, float32 [T, V]: a NumPy array, unless the call is traced."""
        settings = _settings(self, arithmetic, tp=tp, invariance=invariance, order=as_order(order) if order else None)
        tokens, weights = checked_tokens(self, token_ids), checked_weights(self)
        if is_traced(tokens, weights):
            options: dict[str, Any] = {"skeleton": Skeleton.of(self), "lengths": (len(tokens),), "settings": settings}
            return transformer(weights, jnp.asarray(tokens), None, **options)
        with ieee.float64_on_cpu():
            return np.asarray(_logits(with_weights_on_cpu(self), tokens, settings))[: len(tokens)].astype(np.float32)

    def logprobs(
        self, token_ids: Iterable[Tokens] | Array, *, temperature: float = 1.0, arithmetic: str = "hopper"
    ) -> list[Array]:
        """For each sequence, float32: the logprob of each token after the first. They are `Engine.score`'s.

        A weight's gradient is one chain over all of their tokens, in the order given.
        """
        if isinstance(token_ids, str) or not isinstance(token_ids, Iterable):
            raise InputError(f"token_ids is a {type(token_ids).__name__}; give a list of sequences of tokens")
        settings, scales, weights = _settings(self, arithmetic), logit_scales(temperature), checked_weights(self)
        token_ids = alike([token_ids])[0] if isinstance(token_ids, Array) else token_ids
        sequences = [checked_tokens(self, given, f"token_ids[{index}]") for index, given in enumerate(token_ids)]
        if not any(lengths := tuple(len(tokens) - 1 for tokens in sequences)):
            return [jnp.zeros(0, jnp.float32) for _ in sequences]
        if not is_traced(sequences, weights):
            with ieee.float64_on_cpu():
                model = with_weights_on_cpu(self)
                return [_logprobs(model, tokens, settings, scales) for tokens in sequences]
        inputs, targets = (jnp.concatenate([x[part] for x in sequences]) for part in (slice(-1), slice(1, None)))
        options: dict[str, Any] = {"skeleton": Skeleton.of(self), "settings": settings, "temperature": temperature}
        found = transformer(weights, inputs, targets, lengths=tuple(filter(None, lengths)), **options)
        return jnp.split(found, list(accumulate(lengths))[:-1])

    def state_dict(self) -> dict[str, Array]:
        """The weights, under the names that transformers saves Llama and Qwen3-MoE with."""
        if self.spec.quantization:
            raise InputError(f"{self.name} holds its weights in {self.spec.quantization}; load it without quantization")
        found = {
            name: x.get_value() if x.times == 1 else x.get_value().astype(jnp.float32) / np.float32(x.times)
            for name, x in parameters(self).items()
        }
        return found | {tensors.HEAD: self.head.get_value()}

    def load_weights(self, state_dict: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        """Replaces some or all tensors, as `Engine.load_weights` does."""
        own = parameters(self)
        with tempfile.TemporaryDirectory(prefix="samesum-weights-") as folder, ieee.float64_on_cpu():
            given = updated(Checkpoint(self.name, self.spec), named_arrays(state_dict), Path(folder))
            for name in given.updates:
                own[name].set_value(parameter(given, name, own[name].held_in, own[name].times).get_value())
            for _, layer in nnx.iter_modules(self):
                if isinstance(layer, Linear) and layer.scales is not None and layer.weight.tensor in given.updates:
                    values, scales = scaled.quantize_weight(layer.weight.get_value(), layer.scheme)
                    layer.weight.set_value(values)
                    layer.scales.set_value(scales)


def _settings(model: Transformer, arithmetic: str, **options: Any) -> Settings:
    require_choice("arithmetic", arithmetic, ARITHMETICS)
    (settings := Settings(predicted=arithmetic, bits_version=model.bits_version, **options)).check_model(model.spec)
    return settings


def _logits(model: Transformer, tokens: Any, settings: Settings) -> Array:
    """With padded rows."""
    hidden = hidden_states(model, Pass([Chunk(0, tuple(tokens), (), ())], settings))
    return logits_of(model, pad_rows(hidden), settings.arithmetic)


def _logprobs(model: Transformer, tokens: Any, settings: Settings, scales: tuple[float, float]) -> Array:
    if len(tokens) == 1:
        return on_cpu(np.zeros(0, np.float32))
    targets = pad_rows(tokens[1:].astype(np.int64))
    _, logprobs = layers.logprobs(_logits(model, tokens[:-1], settings), targets, scales)
    return on_cpu(np.asarray(logprobs)[: len(tokens) - 1])


def checked_tokens(model: Transformer, token_ids: Tokens, where: str = "token_ids") -> Any:
    """int32 [T]"""
    if getattr(token_ids, "ndim", 1) > 1:
        raise InputError(f"{where} has shape {list(np.shape(token_ids))}; give one sequence, or use vmap")
    if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(token_ids)):
        given = list(token_ids.encode()) if isinstance(token_ids, str) else token_ids
        return np.array(require_fit(where, as_tokens(where, given), model.spec), np.int32)
    if (tokens := jnp.asarray(token_ids)).ndim != 1 or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise InputError(f"{where} must be a list of whole numbers")
    require_fit(where, [0] * len(tokens), model.spec)
    return jnp.where(tokens == tokens.astype(jnp.int32).astype(tokens.dtype), tokens.astype(jnp.int32), -1)


def checked_weights(model: Transformer) -> dict[str, Array]:
    """An optimiser may have left them in another dtype, which would silently change the roundings."""
    for name, x in parameters(model).items():
        if (dtype := x.get_value().dtype.name) not in (x.held_in, E4M3):
            raise InputError(f"tensor {name} is {dtype}, and the model holds it in {x.held_in}; cast it")
    return weights_of(model)
