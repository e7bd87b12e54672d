"""The whole model as one operation on a mesh: a `shard_map` for each direction."""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from samesum.core.errors import InputError
from samesum.core.numerics.constants import LEAVES
from samesum.jax_reference.model.parallel import packs
from samesum.jax_reference.model.parallel.mesh_group import DP, TP, MeshGroup
from samesum.jax_reference.model.parallel.shards import Shards
from samesum.jax_reference.staging import Program

WHOLE = PartitionSpec()


def require_mesh(mesh: Any, sequence_parallel: Any) -> None:
    """Raise `InputError` unless the model can be sharded over `mesh`, which may be None."""
    if not isinstance(sequence_parallel, bool):
        raise InputError(f"sequence_parallel is {sequence_parallel!r:.80}; use True or False")
    if mesh is None:
        if sequence_parallel:
            raise InputError("sequence_parallel splits the tokens over a mesh; give mesh=")
        return
    example = f"jax.make_mesh((2, 4), ({DP!r}, {TP!r}))"
    if not isinstance(mesh, Mesh):
        raise InputError(f"mesh is a {type(mesh).__name__}; give a jax.sharding.Mesh, such as {example}")
    if not mesh.axis_names or set(mesh.axis_names) - {TP, DP}:
        raise InputError(f"the mesh has the axes {mesh.axis_names}; name them {TP!r} or {DP!r}, as in {example}")
    if mesh.shape.get(TP, 1) > LEAVES:
        raise InputError(f"{mesh.shape[TP]} devices on {TP!r} are more than the {LEAVES} leaves; use {DP!r} for more")
    if sequence_parallel and TP not in mesh.axis_names:
        raise InputError(f"sequence_parallel splits the tokens over the axis {TP!r}; give the mesh one")


def shardings(model: Any, mesh: Mesh) -> dict[str, NamedSharding]:
    """Return how each of a model's parameters is stored on the mesh, by name."""
    specs = Shards(model, mesh.shape.get(TP, 1)).specs
    return {name: NamedSharding(mesh, spec if TP in mesh.axis_names else WHOLE) for name, spec in specs.items()}


@lru_cache(maxsize=64)
def _differentiable(
    call: packs.Call, mesh: Mesh, sequence_parallel: bool, shapes: tuple[tuple[str, jax.ShapeDtypeStruct], ...]
) -> Callable[..., Array]:
    """Return the model as a function of its weights, tokens and targets. `shapes` are the whole weights'."""
    model = call.skeleton.filled(dict(shapes))
    shards = Shards(model, mesh.shape[TP]) if TP in mesh.axis_names else None
    specs = {name: sharding.spec for name, sharding in shardings(model, mesh).items()}

    def on_device(function: Callable[..., Any], *arguments: Any) -> Any:
        """Run a function of `packs` on this device's blocks, as one primitive."""
        places = {axis: lax.axis_index(axis) for axis in mesh.axis_names}
        arrays, structure = jax.tree.flatten((places, arguments))

        def staged(*arrays: Array) -> Any:
            places, arguments = jax.tree.unflatten(structure, arrays)
            group = MeshGroup(mesh.shape[TP], places[TP], sequence_parallel) if shards else None
            device = packs.Device(group, shards, replicas=mesh.shape.get(DP, 1), replica=places.get(DP, 0))
            return function(*arguments, call=call, device=device)

        return Program("transformer", staged, arrays)(*arrays)

    def on_mesh(function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        return jax.shard_map(
            partial(on_device, function), mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )

    forward = jax.jit(on_mesh(packs.outputs, (specs, WHOLE, WHOLE), WHOLE))
    backward = jax.jit(on_mesh(packs.summed_gradients, (WHOLE, specs, WHOLE, WHOLE), specs))

    def pull_back(inputs: tuple[Any, ...], grad: Array) -> tuple[Any, None, None]:
        return backward(grad, *inputs), None, None

    differentiable = jax.custom_vjp(lambda *inputs: forward(*inputs))
    differentiable.defvjp(lambda *inputs: (forward(*inputs), inputs), pull_back)
    return differentiable


def sharded_transformer(
    weights: Mapping[str, Array],
    tokens: Array,
    targets: Array | None,
    *,
    call: packs.Call,
    mesh: Mesh,
    sequence_parallel: bool,
) -> Array:
    """Return what `packs.transformer` does, computed on the mesh and whole on each of its devices."""
    shapes = {name: jax.ShapeDtypeStruct(weight.shape, weight.dtype) for name, weight in weights.items()}
    whole = NamedSharding(mesh, WHOLE)
    placed = jax.device_put(
        (dict(weights), tokens, targets), (shardings(call.skeleton.filled(shapes), mesh), whole, whole)
    )
    return _differentiable(call, mesh, sequence_parallel, tuple(shapes.items()))(*placed)
