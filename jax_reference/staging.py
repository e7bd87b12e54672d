"""A function of the reference as one opaque operation of a user's program.

The reference computes in float64, which a program without 64-bit mode cannot hold. Its transforms, which run after our
call has returned, would also rewrite our steps. So they see a single primitive. Its own program is traced, batched and
lowered only here, in 64-bit mode and away from the user's mesh.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, cached_property
from typing import Any

import jax
from jax import Array, ShapeDtypeStruct, lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, PartitionSpec

_STAGING = ContextVar("staging", default=False)


def is_staging() -> bool:
    """Return whether the arrays at hand belong to a `Program` that is being traced."""
    return _STAGING.get()


@contextmanager
def _staging_context() -> Iterator[None]:
    """Enter 64-bit mode with no mesh, in which a `Program` is traced and lowered."""
    token = _STAGING.set(True)
    try:
        with (
            jax.enable_x64(),
            jax.sharding.use_abstract_mesh(AbstractMesh((), ())),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
        ):
            yield
    finally:
        _STAGING.reset(token)


def _pinned(x: Array) -> Array:
    """Pass x's bits through a barrier, or XLA could drop the 16-bit rounding of the user's last step, or of ours."""
    bits = lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")
    return lax.bitcast_convert_type(lax.optimization_barrier(bits), x.dtype)


class Program:
    """Holds `function` traced for the shapes and dtypes of `inputs`. The function may return any pytree of arrays.

    The results are whole on each device. If `sharded_like` is given, it has for each result the index of an input whose
    sharding it takes, or None.
    """

    def __init__(
        self, name: str, function: Callable[..., Any], inputs: Sequence[Any], *, sharded_like: Sequence[int | None] = ()
    ) -> None:
        def pinned(*arrays: Array) -> Any:
            return jax.tree.map(_pinned, function(*map(_pinned, arrays)))

        self.name = name
        self.batched = cache(self._batched)
        with _staging_context():
            shapes = (ShapeDtypeStruct(x.shape, x.dtype) for x in inputs)
            self.jaxpr, results = jax.make_jaxpr(pinned, return_shape=True)(*shapes)
        self.structure = jax.tree.structure(results)
        self.sharded_like = sharded_like or [None] * len(self.jaxpr.out_avals)

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def compiled(self) -> Callable[..., list[Array]]:
        return jax.jit(jaxpr_as_fun(self.jaxpr))

    def _batched(self, inputs: tuple[ShapeDtypeStruct, ...], axes: tuple[int | None, ...]) -> "Program":
        """Return this program mapped over `axes` of the inputs, as `vmap` needs it."""
        return Program(self.name, jax.vmap(jaxpr_as_fun(self.jaxpr), axes), inputs)

    def __call__(self, *arrays: Any) -> Any:
        return jax.tree.unflatten(self.structure, _CALL.bind(*arrays, program=self))


def _run(*arrays: Any, program: Program) -> list[Array]:
    """Run a program at once, as under a transform that compiles nothing, such as a bare `vmap`."""
    with jax.enable_x64():
        return program.compiled(*arrays)


def _result_types(*inputs: Any, program: Program) -> list[Any]:
    """Return the results' types, which vary over the mesh axes that the inputs vary over."""
    like = max(inputs, key=lambda x: len(x.manual_axis_type.varying))
    whole = like.sharding.update(spec=PartitionSpec())
    shardings = [whole if index is None else inputs[index].sharding for index in program.sharded_like]
    return [
        like.update(shape=x.shape, dtype=x.dtype, weak_type=False, sharding=sharding)
        for x, sharding in zip(program.jaxpr.out_avals, shardings, strict=True)
    ]


def _lower(context: Any, *operands: Any, program: Program) -> Any:
    """Lower the program's own steps into the user's program, in 64-bit mode."""
    inner_context = context.replace(avals_in=program.jaxpr.in_avals, avals_out=program.jaxpr.out_avals)
    with _staging_context():
        return mlir.lower_fun(jaxpr_as_fun(program.jaxpr), multiple_results=True)(inner_context, *operands)


def _batch(arrays: Sequence[Any], axes: Sequence[int | None], *, program: Program) -> tuple[Any, list[int]]:
    """Apply `vmap`'s rule for the primitive. Every result has its batch axis first."""
    input_types = tuple(ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)
    results = program.batched(input_types, tuple(axes))(*arrays)
    return results, [0] * len(results)


def _refuse_derivative(*_: object, program: Program) -> Any:
    raise NotImplementedError(f"samesum's {program.name} has first derivatives only, in reverse mode")


_CALL = Primitive("samesum")
_CALL.multiple_results = True
_CALL.def_impl(_run)
_CALL.def_abstract_eval(_result_types)
mlir.register_lowering(_CALL, _lower)
batching.primitive_batchers[_CALL] = _batch
ad.primitive_jvps[_CALL] = _refuse_derivative

# This primitive gives None when it runs, and a tracer when it is recorded.
_PROBE = Primitive("samesum_probe")
_PROBE.def_impl(lambda: None)
_PROBE.def_abstract_eval(lambda: jax.core.ShapedArray((), bool))
mlir.register_lowering(_PROBE, mlir.lower_fun(lambda: False, multiple_results=False))


def is_compiling() -> bool:
    """Return whether a user's `jit` or `scan` is being traced, which only records a step even on known arrays."""
    return _PROBE.bind() is not None
