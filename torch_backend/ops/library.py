"""Defines the `samesum` ops. `torch.library.Library` costs less per call than `custom_op`, and loads no Dynamo."""

from importlib import import_module
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._library.effects import EffectType

from samesum.torch_backend.ops.gradients import Backward
from samesum.torch_backend.ops.registration import Form, register_backward, register_refusal

COLLECTIVES: set[Any] = set()
FORWARD_ARGUMENT_COUNTS: dict[Any, int] = {}  # by op. Its later arguments are for the backward pass alone.
_LIBRARY = torch.library.Library("samesum", "DEF")
_AUTOGRAD_LIBRARIES: list[torch.library.Library] = []  # a registration ends when its library is collected

# Inside an op, autocast would change the dtypes of its torch calls. And if its result were tracked as a view of one of
# its temporaries, autograd would forbid changing that result in place.
_OFF_INSIDE_AN_OP = (
    DispatchKeySet(DispatchKey.AutocastCPU)
    | DispatchKeySet(DispatchKey.AutocastCUDA)
    | DispatchKeySet(DispatchKey.AutogradFunctionality)
    | DispatchKeySet(DispatchKey.ADInplaceOrView)
)


def triton_form(module: str, name: str) -> Form:
    """Return the launcher `name` from a module of `kernels`. Triton is loaded only when it is first called."""
    launcher: Form | None = None

    def launch(*args: Any, **options: Any) -> Any:
        nonlocal launcher
        if launcher is None:
            launcher = getattr(import_module(f"samesum.torch_backend.kernels.{module}"), name)
        first_tensor = args[0][0] if isinstance(args[0], list) else args[0]
        if first_tensor.get_device() == torch._C._cuda_getDevice():
            return launcher(*args, **options)
        with torch.cuda.device(first_tensor.device):  # Triton launches on the current device
            return launcher(*args, **options)

    return launch


def _as_kernel(form: Form, argument_count: int) -> Form:
    """Wrap a form for the dispatcher. It gets only the first `argument_count` arguments: those of the forward pass."""

    def kernel(*args: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(_OFF_INSIDE_AN_OP):
            return form(*args[:argument_count])

    return kernel


def define(
    schema: str,
    *,
    cpu: Form,
    cuda: Form | None = None,
    fake: Form,
    backward: Backward | None = None,
    collective: bool = False,
) -> Any:
    """Define an op, and return it.

    The forms get the schema's arguments by position, without the last ones if those are at their defaults.

    Args:
        schema: The op's name, arguments and results, in PyTorch's notation.
        cpu: Computes the op on a CPU.
        cuda: Computes it on a GPU. It defaults to `cpu`.
        fake: Returns empty results of the right shapes, for tracing.
        backward: The op's backward pass. Without one, a gradient that reaches the op raises `NotImplementedError`.
        collective: Whether the op communicates. It then keeps its place in a graph, even if its result is unused.
    """
    argument_count = len(torch._C.parse_schema(schema).arguments)
    if backward and backward.arguments:
        schema = schema.replace(") ->", f", {backward.arguments}) ->")
    name = _LIBRARY.define(schema)
    op = getattr(torch.ops.samesum, name).default
    FORWARD_ARGUMENT_COUNTS[op] = argument_count
    forms = {
        DispatchKey.CPU: _as_kernel(cpu, argument_count),
        DispatchKey.CUDA: _as_kernel(cuda or cpu, argument_count),
    }
    for device, form in forms.items():
        _LIBRARY.impl(name, form, device.name)
    torch.library.register_fake(op, lambda *args: fake(*args[:argument_count]), lib=_LIBRARY)
    _AUTOGRAD_LIBRARIES.append(register_backward(op, forms, backward) if backward else register_refusal(op, forms))
    if collective:
        _LIBRARY._register_effectful_op(f"samesum::{name}", EffectType.ORDERED)
        torch.fx.node.has_side_effect(op)
        COLLECTIVES.add(op)
    return op
