"""A module's parameters, which know their names in transformers, and modules as the operands of a program."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from samesum.core.model.checkpoint import Checkpoint
from samesum.core.numerics.fp8 import E4M3
from samesum.jax_reference.arrays import on_cpu
from samesum.jax_reference.ieee import mul, narrow, raw_bits, rounded, widen
from samesum.jax_reference.staging import is_staging

Carry = TypeVar("Carry")
Module = TypeVar("Module", bound=nnx.Module)


def parameter(checkpoint: Checkpoint, name: str, dtype: str, times: float = 1.0) -> nnx.Param:
    """Read a tensor as a parameter that holds `times` its values. It remembers its name, that factor and its dtype."""
    values = on_cpu(checkpoint.read(name, dtype, times=times), (dtype, E4M3))
    return nnx.Param(values, tensor=name, times=times, held_in=dtype)


def parameters(module: nnx.Module) -> dict[str, nnx.Param]:
    """Return a module's parameters by their tensors' names, in the order of the module's state."""
    return {node.tensor: node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.Param)}


def weights_of(module: nnx.Module) -> dict[str, Array]:
    """Return the arrays of a module's parameters, by name."""
    return {name: param.get_value() for name, param in parameters(module).items()}


def rounded_masters(module: nnx.Module) -> dict[str, Array]:
    """Return the weights of a module whose parameters are fp32 masters: what loading those as a checkpoint gives."""

    def weight(param: nnx.Param) -> Array:
        if is_staging():
            return narrow(rounded(mul(widen(param.get_value()), param.times), param.held_in), param.held_in)
        return on_cpu((np.asarray(param.get_value()) * np.float32(param.times)).astype(param.held_in))

    return {name: weight(param) for name, param in parameters(module).items()}


@dataclass(frozen=True)
class Skeleton:
    """A module without its weights. Equal ones share a program."""

    graph: Any
    structure: Any
    names: tuple[str, ...]

    @classmethod
    def of(cls, module: nnx.Module) -> "Skeleton":
        graph, state = nnx.split(module)
        names = tuple(param.tensor for _, param in nnx.to_flat_state(state))
        return cls(graph, jax.tree.structure(state), names)

    def filled(self, weights: Mapping[str, Any]) -> Any:
        """Return a module of this form that holds `weights`."""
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
    """Run `lax.scan` of `step(carry, module, input)` over modules of one form, so that XLA compiles only one.

    Inside `step`, every module's parameters have the names of the first module's.
    """
    modules = list(modules)
    skeleton = Skeleton.of(modules[0])
    first_weights = weights_of(modules[0])
    counterparts = zip(*(weights_of(module).values() for module in modules), strict=True)
    stacked_bits = {
        name: jnp.stack([raw_bits(weight) for weight in weights])
        for name, weights in zip(first_weights, counterparts, strict=True)
    }

    def body(carry: Carry, scanned: tuple[dict[str, Array], Any]) -> tuple[Carry, Any]:
        bits, step_input = scanned
        weights = {name: lax.bitcast_convert_type(bits[name], first_weights[name].dtype) for name in bits}
        return step(carry, skeleton.filled(weights), step_input)

    return lax.scan(body, start, (stacked_bits, inputs), reverse=reverse)


def unstacked(stacked: Mapping[str, Array], modules: Iterable[nnx.Module]) -> dict[str, Array]:
    """Split what `scan_modules` stacked under the first module's names, and give each part its own module's name."""
    names = [list(parameters(module)) for module in modules]
    by_name = {}
    for index, module_names in enumerate(names):
        for first_name, name in zip(names[0], module_names, strict=True):
            if first_name in stacked:  # an FP8 weight's scales have no gradient
                by_name[name] = stacked[first_name][index]
    return by_name
