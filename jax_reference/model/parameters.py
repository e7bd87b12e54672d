"""A module's parameters, which know their names in transformers, and modules as the operands of a program."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from samesum.core.model.checkpoint import Checkpoint
from samesum.core.numerics.fp8 import E4M3
from samesum.jax_reference.arrays import on_cpu
from samesum.jax_reference.ieee import raw_bits

Carry = TypeVar("Carry")
Module = TypeVar("Module", bound=nnx.Module)


def parameter(checkpoint: Checkpoint, name: str, dtype: str, times: float = 1.0) -> nnx.Param:
    """It holds `times` the checkpoint's tensor."""
    values = on_cpu(checkpoint.read(name, dtype, times=times), (dtype, E4M3))
    return nnx.Param(values, tensor=name, times=times, held_in=dtype)


def parameters(module: nnx.Module) -> dict[str, nnx.Param]:
    """By name, in the order of the module's state."""
    return {x.tensor: x for _, x in nnx.iter_graph(module) if isinstance(x, nnx.Param)}


def weights_of(module: nnx.Module) -> dict[str, Array]:
    return {name: x.get_value() for name, x in parameters(module).items()}


@dataclass(frozen=True)
class Skeleton:
    """A module without its weights. Equal ones share a program."""

    graph: Any
    structure: Any
    names: tuple[str, ...]

    @classmethod
    def of(cls, module: nnx.Module) -> "Skeleton":
        graph, state = nnx.split(module)
        return cls(graph, jax.tree.structure(state), tuple(x.tensor for _, x in nnx.to_flat_state(state)))

    def filled(self, weights: Mapping[str, Any]) -> Any:
        return nnx.merge(self.graph, jax.tree.unflatten(self.structure, [weights[name] for name in self.names]))


def with_weights_on_cpu(module: Module) -> Module:
    """Return a module for an eager call, whose weights are whole on the CPU. The user's may lie on a mesh or a GPU."""
    weights = weights_of(module)
    moved = {name: on_cpu(weight, [weight.dtype.name]) for name, weight in weights.items()}
    if all(moved[name] is weight for name, weight in weights.items()):
        return module
    return Skeleton.of(module).filled(moved)


def scan_modules(
    step: Callable[[Carry, Any, Any], tuple[Carry, Any]],
    start: Carry,
    modules: Iterable[nnx.Module],
    inputs: Any = None,
    *,
    reverse: bool = False,
) -> tuple[Carry, Any]:
    """`lax.scan` of `step(carry, module, input)`, so that XLA compiles one module. Each has the names of the first."""
    first, *_ = modules = list(modules)
    skeleton, likes = Skeleton.of(first), weights_of(first)
    same = zip(*(weights_of(module).values() for module in modules), strict=True)
    stacked = {name: jnp.stack(list(map(raw_bits, each))) for name, each in zip(likes, same, strict=True)}

    def body(carry: Carry, own: tuple[dict[str, Array], Any]) -> tuple[Carry, Any]:
        weights = {name: lax.bitcast_convert_type(bits, likes[name].dtype) for name, bits in own[0].items()}
        return step(carry, skeleton.filled(weights), own[1])

    return lax.scan(body, start, (stacked, inputs), reverse=reverse)


def unstacked(found: Mapping[str, Array], modules: Iterable[nnx.Module]) -> dict[str, Array]:
    """What the steps of `scan_modules` gave by parameter, under each module's own names."""
    names = [list(parameters(module)) for module in modules]
    return {
        name: found[first][index] for index, own in enumerate(names) for first, name in zip(names[0], own, strict=True)
    }
