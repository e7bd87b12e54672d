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
    """Join weights [N D] into [8 rows D], where each leaf holds its rows of each weight in turn."""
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
    """Apply a Llama layer to x + residual, both [T, D], and return the MLP's result and the new residual.

    The two results are left for the next norm to add.

    `weights` are the layer's nine tensors, whole, under transformers' names such as `self_attn.q_proj.weight`. They are
    split over the axis `axis_name` of `mesh`, which has 1, 2, 4 or 8 devices. With `sequence_parallel`, the tokens are
    split too outside attention and the MLP. `lengths` cuts the rows into sequences, and `theta` is RoPE's base.

    Raises `InputError` for missing or extra tensors, and for sizes that do not divide into the leaves or the devices.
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

    leaves = LEAVES // ranks  # on each device
    positions = np.concatenate([np.arange(length) for length in checked_lengths(lengths, len(x))])
    qkv_borders = [len(q) // LEAVES, (len(q) + len(k)) // LEAVES]  # within a leaf
    gather = pgather if sequence_parallel else pvary
    reduce = psum_scatter if sequence_parallel else psum
    normalise = partial(sharded_norm, axis_name=axis_name) if sequence_parallel else add_norm

    def column_parallel(x: Array, weight: Array) -> Array:
        """Multiply all tokens by this device's weight [leaves n D] -> [T leaves n]."""
        tokens = gather(x, axis_name, order=ORDER)
        flat = linear(tokens, weight.reshape(-1, x.shape[1]), output_leaves=leaves, arithmetic=arithmetic)
        return flat.reshape(len(flat), leaves, -1)

    def row_parallel(x: Array, weight: Array, unit: int) -> Array:
        """Multiply x [T ...] by this device's weight [D K/r], and sum over the devices."""
        partial_sum = linear(x.reshape(len(x), -1), weight, leaves=leaves, unit=unit, arithmetic=arithmetic)
        return reduce(partial_sum, axis_name, order=ORDER)

    def on_device(
        x: Array, residual: Array, norms: list[Array], qkv: Array, gate_up: Array, out: Array, down: Array
    ) -> tuple[Array, Array]:
        x, residual = normalise(x, residual, norms[0], eps=eps)
        parts = jnp.split(column_parallel(x, qkv), qkv_borders, axis=2)
        queries, keys, values = (part.reshape(len(part), -1, head_size) for part in parts)
        queries = rope(queries, positions, theta=theta)
        keys = rope(keys, positions, theta=theta)
        heads = attention(queries, keys, values, lengths=lengths, arithmetic=arithmetic, bits_version=bits_version)
        x = row_parallel(heads, out, head_size)

        x, residual = normalise(x, residual, norms[1], eps=eps)
        hidden = swiglu(column_parallel(x, gate_up))
        return row_parallel(hidden, down, MLP_UNIT), residual

    by_token = P(axis_name) if sequence_parallel else P()
    by_leaf = P(axis_name)
    by_column = P(None, axis_name)
    specs = (by_token, by_token, P(), by_leaf, by_leaf, by_column, by_column)
    is_explicit = mesh.axis_types[mesh.axis_names.index(axis_name)] == AxisType.Explicit

    def placed(spec: P, array: Any) -> Any:
        """Reshard an array if the mesh axis is explicit. On any other axis, JAX moves the arrays itself."""
        return jax.sharding.reshard(array, NamedSharding(mesh, spec)) if is_explicit else array

    q, k, v, gate, up = (placed(P(), weight) for weight in (q, k, v, gate, up))
    arrays = (x, residual, norms, _by_leaf(q, k, v), _by_leaf(gate, up), out, down)
    on_mesh = jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=(by_token, by_token))
    return on_mesh(*map(placed, specs, arrays))
