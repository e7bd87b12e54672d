"""Registers an op's backward pass with PyTorch, or a refusal if it has none.

A tensor that all ranks hold has its whole gradient on each of them, because the loss counts once.
"""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])
Gradients = dict[str, Any]  # by the name of an op's argument
Wanted = Mapping[str, Any]  # the dtype of each gradient that is needed, by the name of its argument


class Backward(NamedTuple):
    """An op's backward pass.

    Attributes:
        function: Returns `Gradients`. The names of its parameters say what it reads, and only that is saved:
            any of the op's arguments and results (`result`, if there is only one); `NAME_shape` or `NAME_dtype`,
            for only that of a tensor; `grad`, or with several results `grad_NAME`, which is None if nothing used that
            result; and `wanted`. A parameter NAME that is annotated with a named tuple gets the arguments
            `NAME_FIELD` as its fields, if the op has those. A result whose gradient it does not read is not
            differentiable.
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


def _refuse_other_derivatives(name: str, arguments: Collection[Any]) -> None:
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


class _AutogradLibrary(torch.library.Library):
    """Puts the refusal of other derivatives in front of each autograd kernel that is registered with it."""

    def impl(self, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
        def kernel(keyset: Any, *arguments: Any) -> Any:
            _refuse_other_derivatives(op_name, arguments)
            return fn(keyset, *arguments)

        super().impl(op_name, kernel, dispatch_key, **options)


_LIBRARY = torch.library.Library("samesum", "FRAGMENT")
_AUTOGRAD_LIBRARY = _AutogradLibrary("samesum", "FRAGMENT")


def _gradient_dtype(argument: Any) -> Any:
    """Return the dtype of a tensor's gradient, or a list for a list. A parameter may ask for a wider one."""
    if isinstance(argument, list):
        return [_gradient_dtype(tensor) for tensor in argument]
    return (argument.is_leaf and argument.grad_dtype) or argument.dtype


def _record_types(parameters: Mapping[str, inspect.Parameter], argument_names: Collection[str]) -> dict[str, Any]:
    """Return the named tuple of each parameter of a backward function whose fields are among an op's arguments."""
    return {
        name: parameter.annotation
        for name, parameter in parameters.items()
        if any(f"{name}_{field}" in argument_names for field in getattr(parameter.annotation, "_fields", ()))
    }


def register_backward(op: Any, backward: Backward) -> None:
    """Register `backward` with `torch.library.register_autograd`, which knows arguments only by their positions."""
    schema = op._schema
    argument_names = [argument.name for argument in schema.arguments]
    tensor_names = [argument.name for argument in schema.arguments if "Tensor" in str(argument.type)]
    result_names = [result.name or "result" for result in schema.returns]
    grad_names = ["grad"] if len(result_names) == 1 else [f"grad_{name}" for name in result_names]

    parameters = inspect.signature(backward.function).parameters
    records = _record_types(parameters, argument_names)
    field_names = [f"{name}_{field}" for name, record in records.items() for field in record._fields]
    read_names = [name for name in (*argument_names, *result_names) if name in parameters or name in field_names]
    dtype_names = [name for name in tensor_names if f"{name}_dtype" in parameters]
    shape_names = [name for name in tensor_names if f"{name}_shape" in parameters]
    constant_results = [name for name, grad in zip(result_names, grad_names, strict=True) if grad not in parameters]

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        values = dict(zip(argument_names, inputs, strict=True))
        values.update(zip(result_names, output if len(result_names) > 1 else [output], strict=True))
        ctx.wanted = {name: _gradient_dtype(values[name]) for name in tensor_names if _requires_grad(values[name])}
        ctx.lengths = {name: len(values[name]) for name in tensor_names if isinstance(values[name], list)}
        ctx.values = {f"{name}_shape": values[name].shape for name in shape_names}
        ctx.values |= {f"{name}_dtype": values[name].dtype for name in dtype_names}
        if backward.unsaved:
            values.update(dict.fromkeys(backward.unsaved(values)))

        # Tensors must go through `save_for_backward`, so that checkpointing and the check of versions see them.
        ctx.tensor_names = []
        tensors: list[Tensor] = []
        for name in read_names:
            value = values[name]
            if isinstance(value, Tensor) or name in ctx.lengths:
                ctx.tensor_names.append(name)
                tensors += value if name in ctx.lengths else [value]
            else:
                ctx.values[name] = value
        ctx.save_for_backward(*tensors)
        ctx.mark_non_differentiable(*[values[name] for name in constant_results])
        ctx.set_materialize_grads(False)

    def run_backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        gradients = {name: [None] * length for name, length in ctx.lengths.items()}
        if any(grad is not None for grad in grads):
            values = dict(zip(grad_names, grads, strict=True), wanted=ctx.wanted, **ctx.values)
            tensors = iter(ctx.saved_tensors)
            for name in ctx.tensor_names:
                values[name] = (
                    [next(tensors) for _ in range(ctx.lengths[name])] if name in ctx.lengths else next(tensors)
                )
            for name, record in records.items():
                values[name] = record._make(values[f"{name}_{field}"] for field in record._fields)
            computed = backward.function(**{name: value for name, value in values.items() if name in parameters})
            gradients.update({name: computed[name] for name in ctx.wanted})
        # The dispatcher has dropped the last arguments if they were at their defaults.
        return tuple(gradients.get(name) for name in argument_names[: len(ctx.needs_input_grad)])

    torch.library.register_autograd(op, run_backward, setup_context=setup_context, lib=_AUTOGRAD_LIBRARY)


def _requires_grad(argument: Tensor | list[Tensor] | None) -> bool:
    if isinstance(argument, list):
        return any(tensor.requires_grad for tensor in argument)
    return argument is not None and argument.requires_grad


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
        _refuse_other_derivatives(name, inputs)
    if not wants_gradient(*inputs):
        return results
    sources = [tensor for tensor in _tensors_in(inputs) if tensor.requires_grad]

    def marked(result: Tensor | None) -> Tensor | None:
        is_differentiable = result is not None and result.is_floating_point()
        return without_gradient(result, sources, name) if is_differentiable else result

    return tuple([marked(result) for result in results]) if isinstance(results, tuple) else marked(results)


def register_refusal(op: Any) -> None:
    """Let an op that has no backward pass take tensors that require a gradient, and refuse one that reaches it."""
    name = op._schema.name.removeprefix("samesum::")

    def kernel(*arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            results = op(*arguments)
        return refuse_gradient(results, arguments, name)

    _LIBRARY.impl(name, kernel, "Autograd")


def without_backward(function: Function) -> Function:
    """Apply `refuse_gradient` to the results of a public function, under that function's name."""
    name = function.__name__

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return refuse_gradient(function(*args, **kwargs), (*args, *kwargs.values()), name)

    return cast(Function, wrapped)


# For an op whose result's gradient is that of its argument x.
PASSED_ON = Backward(lambda grad: {"x": grad})
