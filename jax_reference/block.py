"""A tensor-parallel transformer block, written with `shard_map`.

Its results and gradients have the same bits on 1, 2, 4 and 8 devices, with sequence parallelism or without. On any
mesh, a device holds whole leaves: 8 of them lie one after the other in each weight.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from samesum.core.errors import InputError
from samesum.core.model.attention_arguments import checked_lengths
from samesum.core.numerics.constants import LEAVES, MLP_UNIT
from samesum.jax_reference.functional import add_norm, linear, swiglu
from samesum.jax_reference.mesh import pgather, psum, psum_scatter, pvary, sharded_norm
from samesum.jax_reference.sequences import attention, rope

ORDER = "pairwise-narrow"


def _by_leaf(*weights: Array) -> Array:
    """[N D] each -> [8 rows D], where a leaf has its part of each weight in turn"""
    return jnp.concatenate([rearrange(weight, "(leaf n) d -> leaf n d", leaf=LEAVES) for weight in weights], axis=1)


def tensor_parallel_block(
    x: Array,
    residual: Array,
    weights: Mapping[str, Any],
    *,
    mesh: Mesh,
    head_size: int,
    axis_name: str = "tp",
    sequence_parallel: bool = False,
    lengths: tuple[int, ...] | None = None,
    theta: float = 10000.0,
    eps: float = 1e-5,
    arithmetic: str = "hopper",
    bits_version: int | None = None,
) -> tuple[Array, Array]:
    """[T D] twice -> the MLP's result and the residual, which the next norm adds.

    `weights` are a Llama layer's, whole, by transformers' names such as `self_attn.q_proj.weight`. `lengths` cuts the
    rows into sequences.
    """
    try:
        q, k, v, out = (weights[f"self_attn.{name}_proj.weight"] for name in "qkvo")
        gate, up, down = (weights[f"mlp.{name}_proj.weight"] for name in ("gate", "up", "down"))
        norms = [weights[f"{name}_layernorm.weight"] for name in ("input", "post_attention")]
    except KeyError as error:
        raise InputError(f"tensor {error.args[0]} is missing") from None
    if len(weights) > 9:
        raise InputError(
            "the weights hold more than a Llama layer's 9 tensors; this block has no biases or other norms"
        )
    if (ranks := mesh.shape.get(axis_name)) not in (1, 2, 4, LEAVES):
        raise InputError(f"the mesh is {dict(mesh.shape)}; give {axis_name!r} 1, 2, 4 or {LEAVES} devices")
    if len(q) % (LEAVES * head_size) or len(k) % (LEAVES * head_size) or len(gate) % (LEAVES * MLP_UNIT):
        raise InputError(
            f"this block needs multiples of {LEAVES} heads and KV heads, and of {LEAVES * MLP_UNIT} MLP columns"
        )
    if x.shape != (len(x), q.shape[1]) or residual.shape != x.shape:
        raise InputError(f"x is {list(x.shape)} and the residual {list(residual.shape)}; give [T, {q.shape[1]}] twice")
    if sequence_parallel and len(x) % ranks:
        raise InputError(f"{len(x)} tokens do not divide by {ranks} devices; pad them with one more sequence")
    leaves, positions = LEAVES // ranks, np.concatenate([np.arange(n) for n in checked_lengths(lengths, len(x))])

    def column_parallel(x: Array, weight: Array) -> Array:
        """-> [T leaves n]"""
        whole = (pgather if sequence_parallel else pvary)(x, axis_name, order=ORDER)
        flat = linear(whole, weight.reshape(-1, x.shape[1]), output_leaves=leaves, arithmetic=arithmetic)
        return flat.reshape(len(flat), leaves, -1)

    def row_parallel(x: Array, weight: Array, unit: int) -> Array:
        partial_sum = linear(x.reshape(len(x), -1), weight, leaves=leaves, unit=unit, arithmetic=arithmetic)
        return (psum_scatter if sequence_parallel else psum)(partial_sum, axis_name, order=ORDER)

    def on_device(x: Array, residual: Array, norms: list[Array], *own: Array) -> tuple[Array, Array]:
        normalise = partial(sharded_norm, axis_name=axis_name) if sequence_parallel else add_norm
        (qkv, gate_up, out, down), (x, residual) = own, normalise(x, residual, norms[0], eps=eps)
        parts = jnp.split(column_parallel(x, qkv), [len(q) // LEAVES, (len(q) + len(k)) // LEAVES], axis=2)
        queries, keys, values = (part.reshape(len(part), -1, head_size) for part in parts)
        queries, keys = (rope(part, positions, theta=theta) for part in (queries, keys))
        heads = attention(queries, keys, values, lengths=lengths, arithmetic=arithmetic, bits_version=bits_version)
        x, residual = normalise(row_parallel(heads, out, head_size), residual, norms[1], eps=eps)
        return row_parallel(swiglu(column_parallel(x, gate_up)), down, MLP_UNIT), residual

    tokens, by_leaf, by_column = P(axis_name) if sequence_parallel else P(), P(axis_name), P(None, axis_name)
    specs = (tokens, tokens, P(), by_leaf, by_leaf, by_column, by_column)
    explicit = mesh.axis_types[mesh.axis_names.index(axis_name)] == AxisType.Explicit

    def placed(spec: P, array: Any) -> Any:
        """On any other axis, JAX moves the arrays itself."""
        return jax.sharding.reshard(array, NamedSharding(mesh, spec)) if explicit else array

    q, k, v, gate, up = (placed(P(), weight) for weight in (q, k, v, gate, up))
    arrays = (x, residual, norms, _by_leaf(q, k, v), _by_leaf(gate, up), out, down)
    return jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=(tokens, tokens))(*map(placed, specs, arrays))
