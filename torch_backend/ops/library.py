"""Defines the `samesum` ops. `torch.library.Library` costs less per call than `custom_op`, and loads no Dynamo."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch._library.effects import EffectType

from samesum.torch_backend.ops.gradients import Rule, autograd_form

_LIBRARY = torch.library.Library("samesum", "DEF")
COLLECTIVES: set[Any] = set()


def triton_form(module: str, name: str) -> Callable[..., Any]:
    """A launcher from `kernels`, which loads Triton when it is first called."""
    launchers: list[Callable[..., Any]] = []

    def launch(*args: Any, **options: Any) -> Any:
        if not launchers:
            launchers.append(getattr(import_module(f"samesum.torch_backend.kernels.{module}"), name))
        first = args[0][0] if isinstance(args[0], list) else args[0]
        if first.get_device() == torch.cuda.current_device():
            return launchers[0](*args, **options)
        with torch.cuda.device(first.device):  # Triton launches on the current one
            return launchers[0](*args, **options)

    return launch


def _without_autocast(op: Any, *arguments: Any) -> Any:
    """It would change the dtypes of the torch calls inside."""
    with torch._C._DisableAutocast():
        return op(*arguments)


def define(
    schema: str,
    *,
    cpu: Callable[..., Any],
    cuda: Callable[..., Any] | None = None,
    fake: Callable[..., Any],
    backward: Rule | None = None,
    collective: bool = False,
) -> Any:
    """`cuda` defaults to the `cpu` form. A collective keeps its place in a graph, even if its result is unused."""
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, cpu, "CPU")
    _LIBRARY.impl(name, cuda or cpu, "CUDA")
    torch.library.register_fake(f"samesum::{name}", fake, lib=_LIBRARY)
    op = getattr(torch.ops.samesum, name).default
    _LIBRARY.impl(name, autograd_form(op, name, backward), "Autograd")
    for key in ("AutocastCPU", "AutocastCUDA"):
        _LIBRARY.impl(name, partial(_without_autocast, op), key)
    if collective:
        _LIBRARY._register_effectful_op(f"samesum::{name}", EffectType.ORDERED)
        torch.fx.node.has_side_effect(op)
        COLLECTIVES.add(op)
    return op
