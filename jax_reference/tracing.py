"""Lets a public function run under `jit`, `vmap`, `scan`, `shard_map` and `grad`, with the bits of its eager call."""

import copy
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.sharding import PartitionSpec

from samesum.core.arrays import as_numpy
from samesum.core.errors import InputError
from samesum.core.numerics.arithmetics import DOT_DTYPES
from samesum.core.numerics.versions import chosen_version
from samesum.jax_reference import ieee
from samesum.jax_reference.staging import Program, is_compiling, is_staging

Function = TypeVar("Function", bound=Callable[..., Any])
# Given the result's gradient and all of a call's arguments by name, it gives gradients by name.
Backward = Callable[..., Mapping[str, Any]]


def is_traced(*arrays: Any) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(arrays)) or is_compiling()


def varying_axes(x: Any) -> frozenset[Any]:
    """Those of the enclosing `shard_map` along which `x` may differ."""
    return jax.typeof(x).manual_axis_type.varying


def alike(arrays: Sequence[Array]) -> list[Array]:
    """Whole on each device, and all varying over the same mesh axes, as the gradients will be."""
    axes, alike = frozenset().union(*map(varying_axes, arrays)), []
    for x in arrays:
        sharding = jax.typeof(x).sharding
        whole = jax.sharding.reshard(x, sharding.update(spec=PartitionSpec())) if any(sharding.spec) else x
        alike.append(lax.pcast(whole, tuple(axes - varying_axes(x)), to="varying"))
    return alike


def _from_torch(x: Any) -> Any:
    return as_numpy(x) if hasattr(x, "detach") else x


@dataclass(frozen=True)
class _Call:
    """A call but for the values of its operands. `key` stands for `options`, which may hold lists."""

    function: Callable[..., Any]
    backward: Backward | None
    structure: Any  # of the operands by name. One may be a mapping of arrays
    shapes: tuple[ShapeDtypeStruct, ...]
    key: tuple[Hashable, ...]
    options: dict[str, Any] = field(compare=False)

    def arguments(self, arrays: Sequence[Array]) -> dict[str, Any]:
        return self.options | jax.tree.unflatten(self.structure, arrays)


@functools.lru_cache(maxsize=256)
def _differentiable(call: _Call) -> Callable[..., Any]:
    name, count = call.function.__name__, len(call.shapes)
    forward = Program(name, lambda *arrays: call.function(**call.arguments(arrays)), call.shapes)

    def gradients(*arrays: Array) -> tuple[Array | None, ...]:
        assert call.backward
        found = call.backward(jax.tree.unflatten(forward.structure, arrays[count:]), **call.arguments(arrays[:count]))
        own = call.structure.flatten_up_to({name: found.get(name) for name in call.structure.node_data()[1]})
        assert [x is not None for x in own] == [jnp.issubdtype(x.dtype, jnp.floating) for x in call.shapes]
        return tuple(own)

    backward = functools.cache(lambda: Program(name, gradients, [*call.shapes, *forward.jaxpr.out_avals]))

    def pull_back(arrays: Sequence[Array], grad: Any) -> tuple[Array | None, ...]:
        if call.backward is None:
            raise NotImplementedError(f"samesum's {name} has no backward pass in FP8; use jax.lax.stop_gradient")
        return backward()(*arrays, *jax.tree.leaves(grad))

    def apply(*arrays: Array) -> Any:
        return forward(*arrays)

    differentiable = jax.custom_vjp(apply)
    differentiable.defvjp(lambda *arrays: (apply(*arrays), arrays), pull_back)
    return differentiable


def _key(option: Any) -> Hashable:
    if isinstance(option, np.ndarray):
        return option.dtype, option.shape, option.tobytes()
    return option if is_dataclass(option) and isinstance(option, Hashable) else repr(option)


def _staged(function: Callable[..., Any], backward: Backward | None, given: inspect.BoundArguments) -> Any:
    operands: dict[str, Any] = {}
    options: dict[str, Any] = {}
    for name, value in given.arguments.items():
        is_array = "Array" in str(annotation := given.signature.parameters[name].annotation)
        if annotation in (Array, Array | None, Mapping[str, Array]) and value is not None:  # our own callers' arrays
            operands[name] = jax.tree.map(jnp.asarray, value)
        elif any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(value)):
            if not is_array:
                raise InputError(f"{name} is traced; give a Python value, or name it in static_argnames")
            operands[name] = jnp.asarray(value)
        elif is_array and isinstance(value, Array | np.ndarray | np.generic) and value.dtype.name in DOT_DTYPES:
            operands[name] = jnp.asarray(value)
        elif isinstance(value, Array | np.ndarray):
            options[name] = np.array(value)  # a copy: the backward pass is traced later, and kept
        else:
            options[name] = copy.deepcopy(value) if isinstance(value, list) else value
    if "bits_version" in options:  # the program is kept, and the environment may change
        options["bits_version"] = chosen_version(options["bits_version"])
    arrays, structure = jax.tree.flatten(operands)
    shapes = tuple(ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)
    call = _Call(function, backward, structure, shapes, tuple(map(_key, options.values())), options)
    return _differentiable(call)(*alike(arrays))


def traceable(backward: Backward | None) -> Callable[[Function], Function]:
    """For a function that moves its arrays with `arrays.xp`, and computes in 64-bit mode."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if is_staging():
                return function(*args, **kwargs)
            args, kwargs = tuple(map(_from_torch, args)), {name: _from_torch(x) for name, x in kwargs.items()}
            if not is_traced(args, kwargs):
                with ieee.float64_on_cpu():
                    return function(*args, **kwargs)
            (given := signature.bind(*args, **kwargs)).apply_defaults()
            return _staged(function, backward, given)

        return cast(Function, wrapped)

    return decorate
