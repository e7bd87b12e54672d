"""Registers an op's `Backward` with PyTorch, or a refusal if it has none.

This is also the one place that takes a shortcut past the dispatcher. A training step has no CUDA graph, so on a slow
host the GPU waits for Python, and PyTorch's generated autograd function doubled the time that a layer spends outside
its kernels' launchers. So a call on plain tensors, which nothing traces or watches, goes straight to the op's form.
"""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

from samesum.torch_backend.ops.gradients import (
    Backward,
    Gradients,
    may_take_other_derivatives,
    refuse_gradient,
    refuse_other_derivatives,
)

Form = Callable[..., Any]
Forms = Mapping[DispatchKey, Form]  # an op's kernels for the CPU and for CUDA


def _gradient_dtype(tensor: Any) -> torch.dtype:
    """Return the dtype of a tensor's gradient. A parameter may ask for a wider one."""
    return (tensor.is_leaf and tensor.grad_dtype) or tensor.dtype


class _Record(NamedTuple):
    """A parameter of a backward function that gets several of the op's arguments as one named tuple."""

    type: Any
    argument_names: list[str]  # in the order of its fields


def _records(parameters: Mapping[str, inspect.Parameter], argument_names: Collection[str]) -> dict[str, _Record]:
    """Return those parameters of a backward function that are named tuples of an op's arguments, by name."""
    records = {}
    for name, parameter in parameters.items():
        fields = getattr(parameter.annotation, "_fields", ())
        for names in ([f"{name}_{field}" for field in fields], list(fields)):
            if names and all(argument in argument_names for argument in names):
                records[name] = _Record(parameter.annotation, names)
                break
    return records


class _BoundBackward:
    """Connects a `Backward`, which names what it reads, to autograd, which knows only positions."""

    def __init__(self, op: Any, backward: Backward) -> None:
        arguments = op._schema.arguments
        self._backward = backward
        self._defaults = {argument.name: argument.default_value for argument in arguments}
        self._tensor_names = [argument.name for argument in arguments if "Tensor" in str(argument.type)]
        self._list_names = [argument.name for argument in arguments if "List[Tensor]" in str(argument.type)]
        self._result_names = [result.name or "result" for result in op._schema.returns]
        has_one_result = len(self._result_names) == 1
        self._grad_names = ["grad"] if has_one_result else [f"grad_{name}" for name in self._result_names]

        parameters = inspect.signature(backward.function).parameters
        self._records = _records(parameters, self._defaults)
        field_names = [name for record in self._records.values() for name in record.argument_names]
        read_names = [name for name in (*self._defaults, *self._result_names) if name in {*parameters, *field_names}]
        self._saved_names = [name for name in read_names if name in (*self._tensor_names, *self._result_names)]
        self._plain_names = [name for name in read_names if name not in self._saved_names]
        self._attributes = [
            (f"{name}_{attribute}", name, attribute)
            for name in self._tensor_names
            for attribute in ("shape", "dtype")
            if f"{name}_{attribute}" in parameters
        ]
        grads = zip(self._result_names, self._grad_names, strict=True)
        self._constant_results = [name for name, grad_name in grads if grad_name not in parameters]
        self._parameter_names = list(parameters)

    def by_name(self, arguments: Sequence[Any]) -> dict[str, Any]:
        """Name a call's arguments. The dispatcher drops the last ones if they are at their defaults."""
        values = self._defaults.copy()
        values.update(zip(self._defaults, arguments, strict=False))
        return values

    def wanted(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the dtype of each gradient that a call with these arguments will need."""
        dtypes: dict[str, Any] = {}
        for name in self._tensor_names:
            argument = values[name]
            if argument is None:
                continue
            if name not in self._list_names:
                if argument.requires_grad:
                    dtypes[name] = _gradient_dtype(argument)
            elif any(tensor.requires_grad for tensor in argument):
                dtypes[name] = [_gradient_dtype(tensor) for tensor in argument]
        return dtypes

    def save(self, ctx: Any, values: dict[str, Any], wanted: Mapping[str, Any], output: Any) -> None:
        """Keep in `ctx` what the backward function reads of a call's arguments and results."""
        values.update(zip(self._result_names, output if len(self._result_names) > 1 else [output], strict=True))
        ctx.values = {name: values[name] for name in self._plain_names}
        ctx.values["wanted"] = wanted
        for parameter_name, name, attribute in self._attributes:
            ctx.values[parameter_name] = getattr(values[name], attribute)
        ctx.lengths = {name: len(values[name]) for name in self._list_names}
        if self._backward.unsaved:
            values.update(dict.fromkeys(self._backward.unsaved(values)))

        # Tensors must go through `save_for_backward`, so that checkpointing and the check of versions see them.
        tensors: list[Tensor | None] = []
        for name in self._saved_names:
            if name in ctx.lengths:
                tensors += values[name] or [None] * ctx.lengths[name]
            else:
                tensors.append(values[name])
        ctx.save_for_backward(*tensors)
        if self._constant_results:
            ctx.mark_non_differentiable(*[values[name] for name in self._constant_results])
        ctx.set_materialize_grads(False)

    def gradients(self, ctx: Any, grads: Sequence[Tensor | None]) -> Gradients:
        """Run the backward function, and return the wanted gradients. They are None if none has arrived."""
        gradients: Gradients = {name: [None] * length for name, length in ctx.lengths.items()}
        if all(grad is None for grad in grads):
            return gradients
        values = ctx.values.copy()
        values.update(zip(self._grad_names, grads, strict=True))
        tensors = iter(ctx.saved_tensors)
        for name in self._saved_names:
            values[name] = [next(tensors) for _ in range(ctx.lengths[name])] if name in ctx.lengths else next(tensors)
        for name, record in self._records.items():
            values[name] = record.type._make([values[argument] for argument in record.argument_names])
        computed = self._backward.function(**{name: values[name] for name in self._parameter_names if name in values})
        return gradients | {name: computed[name] for name in values["wanted"]}

    def setup_context(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        """Serve as `register_autograd`'s function of this name."""
        values = self.by_name(inputs)
        self.save(ctx, values, self.wanted(values), output)

    def backward(self, ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        """Serve as `register_autograd`'s function of this name, which returns a gradient for each given argument."""
        gradients = self.gradients(ctx, grads)
        return tuple(gradients.get(name) for name in list(self._defaults)[: len(ctx.needs_input_grad)])


def _flattened(values: Mapping[str, Any], names: Collection[str]) -> list[Any]:
    """List the values of these names, with the items of a list in its place."""
    flat: list[Any] = []
    for name in names:
        value = values.get(name)
        flat += value if isinstance(value, list) else [value]
    return flat


class _Shortcut(torch.autograd.Function):
    """Runs an op's form under autograd. Its inputs are those of the op's arguments that want a gradient."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *inputs: Tensor) -> Any:
        ctx.bound, form, arguments, values, wanted = call
        output = form(*arguments)
        ctx.bound.save(ctx, values, wanted, output)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        return None, *_flattened(ctx.bound.gradients(ctx, grads), ctx.values["wanted"])


# `Function.apply` only adds support for `torch.func` and `setup_context` to this, and the shortcut has neither.
_apply_shortcut = super(torch.autograd.Function, _Shortcut).apply


def _shortcut_finder(forms: Forms) -> Callable[[int], Form | None]:
    """Return a function from a call's dispatch keys, as an integer, to the form that it can go straight to, or None."""

    @cache
    def plain_form(raw_keys: int) -> Form | None:
        keys = DispatchKeySet.from_raw_repr(raw_keys) & torch._C._after_autograd_keyset
        next_key = keys.remove(DispatchKey.ADInplaceOrView).remove(DispatchKey.BackendSelect).highestPriorityTypeId()
        return forms.get(next_key)  # It is the device's key if nothing is in between.

    return plain_form


class _AutogradLibrary(torch.library.Library):
    """Takes the kernel that `register_autograd` generates for an op, and puts the shortcut in front of it."""

    def __init__(self, bound: _BoundBackward, forms: Forms) -> None:
        super().__init__("samesum", "FRAGMENT")
        self._bound = bound
        self._plain_form = _shortcut_finder(forms)

    def impl(self, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
        bound = self._bound

        def kernel(keys: DispatchKeySet, *arguments: Any) -> Any:
            refuse_other_derivatives(op_name, arguments)
            form = self._plain_form(keys.raw_repr())
            if form is None:
                return fn(keys, *arguments)
            if not (torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)):
                return form(*arguments)
            values = bound.by_name(arguments)
            wanted = bound.wanted(values)
            return _apply_shortcut((bound, form, arguments, values, wanted), *_flattened(values, wanted))

        super().impl(op_name, kernel, dispatch_key, **options)


def register_backward(op: Any, forms: Forms, backward: Backward) -> torch.library.Library:
    """Register an op's backward pass, which lasts as long as the library that is returned."""
    bound = _BoundBackward(op, backward)
    library = _AutogradLibrary(bound, forms)
    torch.library.register_autograd(op, bound.backward, setup_context=bound.setup_context, lib=library)
    return library


def register_refusal(op: Any, forms: Forms) -> torch.library.Library:
    """Let an op with no backward pass take tensors that require a gradient, and refuse a gradient that reaches it."""
    name = op._schema.name.removeprefix("samesum::")
    plain_form = _shortcut_finder(forms)

    def kernel(keys: DispatchKeySet, *arguments: Any) -> Any:
        if form := plain_form(keys.raw_repr()):
            results = form(*arguments)
            if not (torch.is_grad_enabled() or may_take_other_derivatives()):  # as in a backward pass
                return results
        else:
            with torch._C._AutoDispatchBelowAutograd():
                results = op(*arguments)
        return refuse_gradient(results, arguments, name)

    library = torch.library.Library("samesum", "FRAGMENT")
    library.impl(name, kernel, "Autograd", with_keyset=True)
    return library
