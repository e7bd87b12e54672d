"""How autograd sees an op. One with no `Rule` takes tensors that require grad, and refuses a gradient that reaches it.

A tensor that all ranks hold has its whole gradient on each of them: the loss counts once.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])

_LIBRARY = torch.library.Library("samesum", "FRAGMENT")


class Rule(NamedTuple):
    """`keep(results, *arguments)` gives what `backward(needed, grads, *kept)` takes, or None to refuse this call.

    `needed` has a flag for each argument, and `backward` gives the first arguments' gradients. `grads` has the shape of
    the results, with None for one that nothing used.
    """

    keep: Callable[..., tuple[Any, ...] | None]
    backward: Callable[..., Sequence[Any]]


_REFUSING = Rule(lambda *_: None, lambda *_: ())
_RULES: dict[Any, Rule] = {}  # by op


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


def _flat(values: Iterable[Any]) -> list[Any]:
    return [x for value in values for x in (value if isinstance(value, list) else [value])]


def _is_tracked(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad


def wants_gradient(*inputs: Any) -> bool:
    return torch.is_grad_enabled() and any(map(_is_tracked, _flat(inputs)))


def _below_autograd(op: Any, arguments: Sequence[Any]) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op(*arguments)


def _changed(values: Iterable[Any], change: Callable[[Any], Any]) -> list[Any]:
    return [list(map(change, value)) if isinstance(value, list) else change(value) for value in values]


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Any, name: str, rule: Rule, arguments: Sequence[Any], *inputs: Tensor) -> Any:
        found = _below_autograd(op, arguments)
        # Autograd forbids changing a view in place.
        results = found.detach() if isinstance(found, Tensor) else tuple(x.detach() for x in found)
        ctx.set_materialize_grads(False)
        ctx.op, ctx.rule, ctx.inputs, ctx.kept = name, rule, [(x.shape, x.dtype) for x in inputs], None
        if (kept := rule.keep(results, *arguments)) is not None:
            ctx.save_for_backward(*(x for x in _flat(kept) if isinstance(x, Tensor)))
            ctx.kept = _changed(kept, lambda x: Tensor if isinstance(x, Tensor) else x)
            ctx.tracked = _changed(arguments, _is_tracked)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        found: list[Any] = [None] * len(ctx.inputs)
        if (arrived := [grad for grad in grads if grad is not None]) and ctx.kept is None:
            total = torch.stack([grad.float().sum() for grad in arrived])
            found = [torch.ops.samesum.missing_gradient(total, *like, ctx.op) for like in ctx.inputs]
        elif arrived:
            saved, needed = iter(ctx.saved_tensors), [any(_flat([flags])) for flags in ctx.tracked]
            kept = _changed(ctx.kept, lambda x: next(saved) if x is Tensor else x)
            given = ctx.rule.backward(needed, grads if len(grads) > 1 else grads[0], *kept)
            pairs = [pair for pair, is_needed in zip(zip(given, ctx.tracked), needed) if is_needed]  # noqa: B905
            found = [x for own, flags in pairs for x, flag in zip(_flat([own]), _flat([flags]), strict=True) if flag]
        return None, None, None, None, *found


def _differentiated(name: str, arguments: Iterable[Any]) -> list[Tensor]:
    """Those of the arguments whose gradient may be asked for."""
    if forward_ad._current_level >= 0:
        tensors = [x for x in _flat(arguments) if isinstance(x, Tensor)]
        if any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
            raise NotImplementedError(f"samesum's {name} has no forward-mode derivative")
    return [x for x in _flat(arguments) if _is_tracked(x)] if torch.is_grad_enabled() else []


def _call(op: Any, name: str, rule: Rule, arguments: Sequence[Any], sources: Iterable[Any]) -> Any:
    if not (inputs := _differentiated(name, sources)):
        return _below_autograd(op, arguments)
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError(f"samesum's {name} does not run under torch.func; use torch.autograd")
    return _Call.apply(op, name, rule, arguments, *inputs)


def with_backward(op: Any, *arguments: Any) -> tuple[Any, Callable[..., Sequence[Any]]]:
    """Without autograd: the results, and a function from their gradients to those of the tensors in `arguments`."""
    rule, results = _RULES[op], op(*arguments)
    needed, kept = [isinstance(x, Tensor) for x in arguments], rule.keep(results, *arguments)
    assert kept is not None
    return results, lambda grads, **options: rule.backward(needed, grads, *kept, **options)


def autograd_form(op: Any, name: str, rule: Rule | None) -> Callable[..., Any]:
    """An op's kernel for the Autograd key."""
    _RULES[op] = rule or _REFUSING
    return lambda *arguments: _call(op, name, _RULES[op], arguments, arguments)


# A copy of x, which autograd takes to be computed from `sources` by the op `name`.
_LIBRARY.define("tied(Tensor x, Tensor[] sources, str name) -> Tensor")
tied = torch.ops.samesum.tied.default
_LIBRARY.impl("tied", lambda x, *_: x.clone(), "CompositeExplicitAutograd")
_LIBRARY.impl("tied", lambda x, sources, name: _call(tied, name, _REFUSING, (x, sources, name), sources), "Autograd")


def tie(result: Tensor, inputs: Iterable[Any], name: str) -> Tensor:
    """For a result that autograd cannot trace back to all of `inputs`."""
    return tied(result, sources, name) if (sources := _differentiated(name, inputs)) else result


def without_backward(function: Function) -> Function:
    """For a function that autograd cannot follow, as FP8 values pass through it as bytes."""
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


def backward_pass(op: str) -> Any:
    """An op that another's rule calls, where their files cannot import each other."""
    return getattr(torch.ops.samesum, op).default


PASSED_ON = Rule(lambda *_: (), lambda _, grad: (grad,))  # the first argument's gradient is the result's
