"""The reference has no backward pass. It rounds by working on bits, which JAX would take for a gradient of zero."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

Function = TypeVar("Function", bound=Callable[..., Any])


def without_backward(function: Function) -> Function:
    """The forward call works under `jax.grad`, and a gradient that reaches it is refused."""
    name = function.__qualname__.removesuffix(".__call__")

    def backward(*_: object) -> Any:
        raise NotImplementedError(f"samesum's {name} has no backward pass; use jax.lax.stop_gradient on its result")

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        if not (traced := {place: x for place, x in enumerate(leaves) if isinstance(x, jax.core.Tracer)}):
            return function(*args, **kwargs)

        def forward(values: dict[int, Any]) -> Any:
            args, kwargs = jax.tree.unflatten(structure, [values.get(place, x) for place, x in enumerate(leaves)])
            return function(*args, **kwargs)

        guarded = jax.custom_vjp(forward)
        guarded.defvjp(lambda values: (forward(values), None), backward)
        return guarded(traced)

    return cast(Function, wrapped)
