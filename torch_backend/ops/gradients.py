"""How an op states its backward pass, and how a gradient is refused where there is none.

A tensor that all ranks hold has its whole gradient on each of them, because the loss counts once.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])
Gradients = dict[str, Any]  # by the name of an op's argument
Wanted = Mapping[str, Any]  # the dtype of each gradient that is needed, by the name of its argument

_LIBRARY = torch.library.Library("samesum", "FRAGMENT")


class Backward(NamedTuple):
    """An op's backward pass.

    Attributes:
        function: Returns `Gradients`. The names of its parameters say what it reads, and only that is saved:
            any of the op's arguments and results (`result`, if there is only one); `NAME_shape` or `NAME_dtype`,
            for only that of a tensor; `grad`, or with several results `grad_NAME`, which is None if nothing used that
            result; and `wanted`. A parameter NAME that is annotated with a named tuple gets the arguments
            `NAME_FIELD` as its fields, or else those with the fields' own names, if the op has all of them. A result
            whose gradient it does not read is not differentiable.
        arguments: More arguments for the op's schema, with defaults, which only the backward pass reads.
        unsaved: Gets a call's arguments by name, and names those that `function` will not need. It gets None for them.
    """

    function: Callable[..., Gradients]
    arguments: str = ""
    unsaved: Callable[[Mapping[str, Any]], Collection[str]] | None = None


def _tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    """Yield the tensors among these values, and in their lists."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list) and value and isinstance(value[0], Tensor):
            yield from value


def may_take_other_derivatives() -> bool:
    """Say whether forward mode or `torch.func` is in use."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def refuse_other_derivatives(name: str, arguments: Collection[Any]) -> None:
    """Raise for forward mode and `torch.func`. PyTorch would drop a tangent in silence."""
    if forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in _tensors_in(arguments)
    ):
        raise NotImplementedError(f"samesum's {name} has no forward-mode derivative")
    if torch._C._are_functorch_transforms_active() and wants_gradient(*arguments):
        raise NotImplementedError(f"samesum's {name} does not run under torch.func; use torch.autograd")


def wants_gradient(*arguments: Any) -> bool:
    """Say whether autograd will record a call with these arguments."""
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in _tensors_in(arguments))


def refusal(name: str) -> NotImplementedError:
    """Return the error for a gradient that reaches something without a backward pass."""
    return NotImplementedError(f"samesum's {name} has no backward pass; detach its inputs, or use torch.no_grad()")


def _raise_refusal(grad: Tensor, shape: Sequence[int], dtype: torch.dtype, name: str) -> Tensor:
    raise refusal(name)


# The refusal is an op, so that it is raised when the backward pass runs. torch.compile traces that pass even for a
# caller who only wants the forward pass.
_LIBRARY.define("missing_gradient(Tensor grad, SymInt[] shape, ScalarType dtype, str name) -> Tensor")
_LIBRARY.impl("missing_gradient", _raise_refusal, "CompositeExplicitAutograd")
torch.library.register_fake(
    "samesum::missing_gradient", lambda grad, shape, dtype, name: grad.new_empty(shape, dtype=dtype), lib=_LIBRARY
)


def _describe_sources(ctx: Any, inputs: tuple[Tensor, list[Tensor], str], output: Tensor) -> None:
    _, sources, ctx.op_name = inputs
    ctx.sources = [(source.shape, source.dtype) for source in sources]
    ctx.set_materialize_grads(False)


def _missing_gradients(ctx: Any, grad: Tensor | None) -> tuple[None, list[Tensor | None], None]:
    if grad is None:
        return None, [None] * len(ctx.sources), None
    missing_gradient = torch.ops.samesum.missing_gradient
    return None, [missing_gradient(grad, shape, dtype, ctx.op_name) for shape, dtype in ctx.sources], None


# Copies x. Autograd takes the copy to be computed from `sources` by the op `name`, which has no backward pass.
_LIBRARY.define("without_gradient(Tensor x, Tensor[] sources, str name) -> Tensor")
_LIBRARY.impl("without_gradient", lambda x, sources, name: x.clone(), "CompositeExplicitAutograd")
without_gradient = torch.ops.samesum.without_gradient.default
torch.library.register_autograd(without_gradient, _missing_gradients, setup_context=_describe_sources, lib=_LIBRARY)


def refuse_gradient(results: Any, inputs: Collection[Any], name: str) -> Any:
    """Return `results`, a tensor or a tuple, such that a gradient which reaches one raises `NotImplementedError`.

    Autograd loses track of `inputs` where they pass through integers, FP8 bytes or a cache. Their gradients would
    otherwise be partial, or zero, with no error.
    """
    if not torch.compiler.is_compiling():  # the check would leave a node in the graph, and disturb the passes
        refuse_other_derivatives(name, inputs)
    if not wants_gradient(*inputs):
        return results
    sources = [tensor for tensor in _tensors_in(inputs) if tensor.requires_grad]

    def marked(result: Tensor | None) -> Tensor | None:
        is_differentiable = result is not None and result.is_floating_point()
        return without_gradient(result, sources, name) if is_differentiable else result

    return tuple([marked(result) for result in results]) if isinstance(results, tuple) else marked(results)


def without_backward(function: Function) -> Function:
    """Apply `refuse_gradient` to the results of a public function, under that function's name."""
    name = function.__name__

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return refuse_gradient(function(*args, **kwargs), (*args, *kwargs.values()), name)

    return cast(Function, wrapped)


# For an op whose result's gradient is that of its argument x.
PASSED_ON = Backward(lambda grad: {"x": grad})
