"""The ops have no backward pass. They take tensors that require grad, and a gradient that reaches one is refused."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only

Function = TypeVar("Function", bound=Callable[..., Any])

_LIBRARY = torch.library.Library("samesum", "FRAGMENT")


def _refusal(name: str) -> NotImplementedError:
    return NotImplementedError(f"samesum's {name} has no backward pass; detach its inputs, or use torch.no_grad()")


def _refuse(_: Tensor, shape: Sequence[int], dtype: torch.dtype, name: str) -> Tensor:
    raise _refusal(name)


# An op, so that it fails when the backward pass runs, and not when torch.compile traces it for a forward pass.
_LIBRARY.define("missing_gradient(Tensor grad, SymInt[] shape, ScalarType dtype, str name) -> Tensor")
_LIBRARY.impl("missing_gradient", _refuse, "CompositeExplicitAutograd")
torch.library.register_fake(
    "samesum::missing_gradient", lambda grad, shape, dtype, _: grad.new_empty(shape, dtype=dtype), lib=_LIBRARY
)


class _WithoutBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, compute: Callable[[], Any], *inputs: Tensor) -> Any:
        ctx.op, ctx.inputs = name, [(x.shape, x.dtype) for x in inputs]
        return tree_map_only(Tensor, Tensor.detach, compute())  # autograd forbids changing a view in place

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        arrived = torch.stack([grad.float().sum() for grad in grads if grad is not None and grad.is_floating_point()])
        return None, None, *(torch.ops.samesum.missing_gradient(arrived, *like, ctx.op) for like in ctx.inputs)


def _differentiated(name: str, arguments: Iterable[Any]) -> list[Tensor]:
    """Those of the arguments whose gradient may be asked for."""
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise NotImplementedError(f"samesum's {name} has no forward-mode derivative")
    return [x for x in tensors if x.requires_grad] if torch.is_grad_enabled() else []


def _below_autograd(op: Any, arguments: Sequence[Any]) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op(*arguments)


def _call(op: Any, arguments: Sequence[Any], name: str, sources: Iterable[Any]) -> Any:
    if not (inputs := _differentiated(name, sources)):
        return _below_autograd(op, arguments)
    if torch._C._are_functorch_transforms_active():
        raise _refusal(name)
    return _WithoutBackward.apply(name, functools.partial(_below_autograd, op, arguments), *inputs)


def autograd_form(op: Any, name: str) -> Callable[..., Any]:
    """An op's kernel for the Autograd key."""
    return lambda *arguments: _call(op, arguments, name, arguments)


# A copy of x, which autograd takes to be computed from `sources` by the op `name`.
_LIBRARY.define("tied(Tensor x, Tensor[] sources, str name) -> Tensor")
tied = torch.ops.samesum.tied.default
_LIBRARY.impl("tied", lambda x, *_: x.clone(), "CompositeExplicitAutograd")
_LIBRARY.impl("tied", lambda x, sources, name: _call(tied, (x, sources, name), name, sources), "Autograd")


def tie(result: Tensor, inputs: Iterable[Any], name: str) -> Tensor:
    """For a result that autograd cannot trace back to all of `inputs`."""
    return tied(result, sources, name) if (sources := _differentiated(name, inputs)) else result


def without_backward(function: Function) -> Function:
    """For a function that autograd cannot follow, as FP8 values pass through it as bytes, or that joins several ops."""
    name = function.__name__

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        sources = _differentiated(name, (*args, *kwargs.values()))
        results = function(*args, **kwargs)
        if not sources:
            return results
        if isinstance(results, Tensor):
            return tied(results, sources, name)
        return tuple([tied(x, sources, name) for x in results])

    return cast(Function, wrapped)
