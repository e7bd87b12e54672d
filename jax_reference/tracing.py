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
    """Return whether a call on these pytrees would be traced, and not run at once."""
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(arrays)) or is_compiling()


def varying_axes(x: Any) -> frozenset[Any]:
    """Return the axes of the enclosing `shard_map` along which `x` may differ."""
    return jax.typeof(x).manual_axis_type.varying


def alike(arrays: Sequence[Array]) -> list[Array]:
    """Make the arrays whole on each device, and all varying over the same mesh axes, as their gradients will be."""
    axes = frozenset().union(*map(varying_axes, arrays))
    results = []
    for x in arrays:
        sharding = jax.typeof(x).sharding
        whole = jax.sharding.reshard(x, sharding.update(spec=PartitionSpec())) if any(sharding.spec) else x
        results.append(lax.pcast(whole, tuple(axes - varying_axes(x)), to="varying"))
    return results


def _from_torch(x: Any) -> Any:
    """Convert a torch tensor to NumPy, and return anything else as it is."""
    return as_numpy(x) if hasattr(x, "detach") else x


@dataclass(frozen=True)
class _Call:
    """Everything about a call but the values of its operands. Equal calls share their programs."""

    function: Callable[..., Any]
    backward: Backward | None
    structure: Any  # the pytree of the operands by name, of which one may be a mapping of arrays
    shapes: tuple[ShapeDtypeStruct, ...]
    key: tuple[Hashable, ...]  # is compared in place of `options`, which may hold lists
    options: dict[str, Any] = field(compare=False)

    def arguments(self, arrays: Sequence[Array]) -> dict[str, Any]:
        """Return all of the call's arguments by name, with `arrays` as its flattened operands."""
        return self.options | jax.tree.unflatten(self.structure, arrays)


@functools.lru_cache(maxsize=256)
def _differentiable(call: _Call) -> Callable[..., Any]:
    """Return the call as a function of its flattened operands, with a program for each direction."""
    name = call.function.__name__
    operand_count = len(call.shapes)
    forward = Program(name, lambda *arrays: call.function(**call.arguments(arrays)), call.shapes)

    def gradients(*arrays: Array) -> tuple[Array | None, ...]:
        """From the operands and then the results' gradients, return each operand's gradient, or None for integers."""
        assert call.backward
        grad = jax.tree.unflatten(forward.structure, arrays[operand_count:])
        by_name = call.backward(grad, **call.arguments(arrays[:operand_count]))
        _, operand_names = call.structure.node_data()
        grads = call.structure.flatten_up_to({operand: by_name.get(operand) for operand in operand_names})
        assert [x is not None for x in grads] == [jnp.issubdtype(x.dtype, jnp.floating) for x in call.shapes]
        return tuple(grads)

    @functools.cache
    def backward_program() -> Program:
        return Program(name, gradients, [*call.shapes, *forward.jaxpr.out_avals])

    def pull_back(arrays: Sequence[Array], grad: Any) -> tuple[Array | None, ...]:
        if call.backward is None:
            raise NotImplementedError(f"samesum's {name} has no backward pass in FP8; use jax.lax.stop_gradient")
        return backward_program()(*arrays, *jax.tree.leaves(grad))

    def apply(*arrays: Array) -> Any:
        return forward(*arrays)

    differentiable = jax.custom_vjp(apply)
    differentiable.defvjp(lambda *arrays: (apply(*arrays), arrays), pull_back)
    return differentiable


def _key(option: Any) -> Hashable:
    """Return a hashable value that stands for an option."""
    if isinstance(option, np.ndarray):
        return option.dtype, option.shape, option.tobytes()
    return option if is_dataclass(option) and isinstance(option, Hashable) else repr(option)


def _staged(function: Callable[..., Any], backward: Backward | None, bound: inspect.BoundArguments) -> Any:
    """Apply `function` as one primitive. Its arguments become operands, or options that are fixed in the program."""
    operands: dict[str, Any] = {}
    options: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        annotation = bound.signature.parameters[name].annotation
        is_array = "Array" in str(annotation)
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
    """Return a decorator that lets a function run eagerly in 64-bit mode, or as one primitive of a traced program.

    The function must move its arrays with `arrays.xp`. `backward` gives its gradients, and is None for the FP8 ops.
    """

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if is_staging():
                return function(*args, **kwargs)
            args = tuple(map(_from_torch, args))
            kwargs = {name: _from_torch(x) for name, x in kwargs.items()}
            if not is_traced(args, kwargs):
                with ieee.float64_on_cpu():
                    return function(*args, **kwargs)
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            return _staged(function, backward, bound)

        return cast(Function, wrapped)

    return decorate
