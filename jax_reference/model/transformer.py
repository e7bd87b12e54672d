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
from jax.sharding import Mesh

from samesum.core.arrays import named_arrays
from samesum.core.errors import InputError, require_choice, require_positive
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
from samesum.core.training.learner import MASTERS, first_values
from samesum.core.training.packs import sequences_by_pack
from samesum.jax_reference import ieee
from samesum.jax_reference.arrays import on_cpu, pad_rows
from samesum.jax_reference.model import layers
from samesum.jax_reference.model.decoder import Decoder, hidden_states, logits_of
from samesum.jax_reference.model.modules.linear import quantize_new_weights
from samesum.jax_reference.model.modules.run import Pass
from samesum.jax_reference.model.parallel.packs import Call, Lengths, transformer
from samesum.jax_reference.model.parallel.program import require_mesh, sharded_transformer, shardings
from samesum.jax_reference.model.parameters import (
    Skeleton,
    parameter,
    parameters,
    rounded_masters,
    weights_of,
    with_weights_on_cpu,
)
from samesum.jax_reference.tracing import alike, is_traced

Tokens = Sequence[int] | np.ndarray | Array


class Transformer(Decoder):
    """The reference model, as a Flax NNX module that also runs under `jit`, `vmap` and `grad`.

    `model` is a preset, a folder or a hub name, and `dtype` defaults to the checkpoint's. `layers`, `quantization`,
    `max_model_len` and `bits_version` mean what they do for `Engine`.

    With a `mesh`, the weights are sharded over its axis "tp" of 1 to 8 devices, and the replicas on its axis "dp" share
    a call's packs. Either axis may be left out. `sequence_parallel` also splits the tokens over "tp" between the
    layers' matmuls. None of that changes a bit of a result or a gradient, or the shape of a parameter.

    With `param_dtype="float32"` the parameters are the `Trainer`'s master weights. Each call rounds them to `dtype`,
    and their gradients stay in float32, as `adamw` needs them.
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
        mesh: Mesh | None = None,
        sequence_parallel: bool = False,
        param_dtype: str | None = None,
    ) -> None:
        require_mesh(mesh, sequence_parallel)
        self.mesh = mesh
        self.sequence_parallel = sequence_parallel
        if param_dtype is not None:
            require_choice("param_dtype", param_dtype, ["float32"])
        self.has_masters = param_dtype is not None
        self.bits_version = chosen_version(bits_version)
        if isinstance(model, Checkpoint):
            checkpoint = model
        else:
            checkpoint = open_checkpoint(model, layers=layers, quantization=quantization, max_model_len=max_model_len)
        dtype = dtype or checkpoint.spec.dtype
        require_choice("dtype", dtype, DTYPES)
        if self.has_masters and (scheme := checkpoint.spec.quantization):
            raise InputError(f"param_dtype is not supported in {scheme}; to train in FP8, use Trainer(backend='jax')")
        require_host_memory(model_bytes(checkpoint.spec, param_dtype or dtype, 0))
        super().__init__(checkpoint, dtype)
        if self.has_masters:
            for name, param in parameters(self).items():
                param.set_value(on_cpu(first_values(checkpoint, name, dtype)))
        self._put_on_mesh()

    def _put_on_mesh(self) -> None:
        """Give each device of any mesh its part of the weights."""
        if self.mesh is not None:
            params = parameters(self)
            for name, sharding in shardings(self, self.mesh).items():
                params[name].set_value(jax.device_put(params[name].get_value(), sharding))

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
        """Return one sequence's logits as float32 [T, V]: a NumPy array, unless the call is traced or on a mesh.

        They are the bits of an engine with this `invariance`, `tp` and `order`, on a card with this `arithmetic`.
        Tokens that do not fit the model raise `InputError`. A traced token outside the vocabulary gives NaN instead.
        A model on a mesh computes only `full` mode, and refuses another `invariance` or an `order`.
        """
        settings = _settings(self, arithmetic, tp=tp, invariance=invariance, order=as_order(order) if order else None)
        tokens = checked_tokens(self, token_ids)
        weights = checked_weights(self)
        if self.mesh is not None and not settings.in_leaves:
            raise InputError("a model on a mesh runs in full mode; to predict another mode or order, drop mesh=")
        if self.mesh is not None or is_traced(tokens, weights):
            return _run_program(self, weights, jnp.asarray(tokens), None, packs=((len(tokens),),), settings=settings)
        with ieee.float64_on_cpu():
            padded = _logits(_for_eager_call(self), tokens, settings)
            return np.asarray(padded)[: len(tokens)].astype(np.float32)

    def logprobs(
        self,
        token_ids: Iterable[Tokens] | Array,
        *,
        temperature: float = 1.0,
        arithmetic: str = "hopper",
        pack_tokens: int | None = None,
    ) -> list[Array]:
        """For each sequence, return the float32 logprob of each token after the first, with `Engine.score`'s bits.

        A weight's gradient is one chain over the tokens of a pack, in the order given, and the packs' are added from
        left to right in fp32. All sequences make one pack, unless `pack_tokens` groups them as the `Trainer` does. The
        replicas of a mesh take the packs in turn. Raises `InputError` unless `token_ids` holds sequences that fit the
        model.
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
        packs = _packs(lengths, pack_tokens)
        if not packs:
            return [jnp.zeros(0, jnp.float32) for _ in sequences]
        if self.mesh is None and not is_traced(sequences, weights):
            with ieee.float64_on_cpu():
                model = _for_eager_call(self)
                return [_logprobs(model, tokens, settings, scales) for tokens in sequences]

        packed = _run_program(
            self,
            weights,
            jnp.concatenate([tokens[:-1] for tokens in sequences]),
            jnp.concatenate([tokens[1:] for tokens in sequences]),
            packs=packs,
            settings=settings,
            temperature=temperature,
        )
        return jnp.split(packed, list(accumulate(lengths))[:-1])

    def state_dict(self, part: str = "weights") -> dict[str, Array]:
        """Return the weights, under the names that transformers saves Llama and Qwen3-MoE with.

        With `param_dtype`, `part` may also be "masters", which gives the float32 parameters themselves, as the
        `Trainer` does. Raises `InputError` if the model is quantised.
        """
        require_choice("part", part, ["weights", MASTERS] if self.has_masters else ["weights"])
        if self.spec.quantization:
            raise InputError(f"{self.name} holds its weights in {self.spec.quantization}; load it without quantization")
        if part == MASTERS:
            return with_head(weights_of(self), self.spec)
        weights = {}
        for name, param in parameters(self).items():
            values = param.get_value()
            if self.has_masters:  # a bias that is multiplied as it is read must not be rounded before that
                weights[name] = values.astype(param.held_in) if param.times == 1 else values
            else:
                weights[name] = values if param.times == 1 else values.astype(jnp.float32) / np.float32(param.times)
        return with_head(weights, self.spec)

    def load_weights(self, state_dict: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        """Replace some or all tensors, as `Engine.load_weights` does. An FP8 layer quantises its new weight."""
        params = parameters(self)
        with tempfile.TemporaryDirectory(prefix="samesum-weights-") as folder, ieee.float64_on_cpu():
            source = updated(Checkpoint(self.name, self.spec), named_arrays(state_dict), Path(folder))
            for name in source.updates:
                param = params[name]
                if self.has_masters:
                    param.set_value(on_cpu(first_values(source, name, self.dtype)))
                else:
                    param.set_value(parameter(source, name, param.held_in, param.times).get_value())
            quantize_new_weights(self, source.updates)
        self._put_on_mesh()


def _packs(lengths: Sequence[int], pack_tokens: int | None) -> tuple[Lengths, ...]:
    """Group sequences with so many rows into the `Trainer`'s packs, or without `pack_tokens` into one."""
    token_ranges = [range(rows + 1) for rows in lengths]  # only their lengths count
    room = sum(map(len, token_ranges)) if pack_tokens is None else require_positive("pack_tokens", pack_tokens)
    by_pack = sequences_by_pack(token_ranges, room)
    return tuple(tuple(lengths[index] for index in indices if lengths[index]) for indices in by_pack)


def _run_program(
    model: Transformer, weights: Mapping[str, Array], tokens: Array, targets: Array | None, **options: Any
) -> Array:
    """Run the model as one traced operation, on its mesh if it has one. `options` are the fields of a `Call`."""
    call = Call(skeleton=Skeleton.of(model), has_masters=model.has_masters, **options)
    if model.mesh is None:
        return transformer(weights, tokens, targets, call=call)
    return sharded_transformer(
        weights, tokens, targets, call=call, mesh=model.mesh, sequence_parallel=model.sequence_parallel
    )


def _for_eager_call(model: Transformer) -> Transformer:
    """Return a model whose weights are whole on the CPU, and rounded if they were masters."""
    whole = with_weights_on_cpu(model)
    return Skeleton.of(whole).filled(rounded_masters(whole)) if model.has_masters else whole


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
        expected = "float32" if model.has_masters else param.held_in
        if dtype not in (expected, E4M3):
            raise InputError(f"tensor {name} is {dtype}, and the model holds it in {expected}; cast it")
    return weights_of(model)
