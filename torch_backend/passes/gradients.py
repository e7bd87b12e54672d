"""A rewritten graph has only a forward pass. Its gradients are those of the graph as written, which runs again."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from samesum.torch_backend import ops
from samesum.torch_backend.ops.gradients import tied
from samesum.torch_backend.ops.matmuls.projection import FORMS
from samesum.torch_backend.passes.graphs import arguments, calls, example, replace


def _in_dtype(graph: fx.Graph, parts: list[fx.Node], dtype: torch.dtype) -> fx.Node:
    is_ready = len(parts) == 1 and example(parts[0]).dtype == dtype
    return parts[0] if is_ready else graph.call_function(ops.joined, (parts, dtype))


def _forward_only(graph: fx.Graph) -> None:
    """What serves only the backward pass would hide the passes' patterns."""
    for mark in calls(graph, tied, ops.vary):
        replace(mark, arguments(mark)["x"])
    for node in calls(graph, ops.projection):
        given, dtype = arguments(node), example(arguments(node)["x"]).dtype
        with graph.inserting_before(node):
            bias = given["bias"] and _in_dtype(graph, [given["bias"]], dtype)
            weight, (op, count) = _in_dtype(graph, given["weights"], dtype), FORMS[given["form"]]
            replace(node, graph.call_function(op, (given["x"], weight, bias, given["borders"])[:count]))


def _versions(inputs: tuple[Any, ...]) -> list[int]:
    return [x._version for x in inputs if isinstance(x, Tensor) and not x.is_inference()]


def _random_states(inputs: tuple[Any, ...]) -> list[Tensor]:
    gpus = dict.fromkeys(x.device for x in inputs if isinstance(x, Tensor) and x.is_cuda)
    return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]


def set_gradients_aside(module: fx.GraphModule) -> Callable[[Callable[..., Any]], Callable[..., Any]] | None:
    """Strips `module` in place. What it returns gives a forward pass its gradients again. None: nothing has one."""
    results: Any = module.graph.output_node().args[0]
    tracked = [getattr(x and example(x), "requires_grad", False) for x in results]
    written = fx.GraphModule(module, copy.deepcopy(module.graph))
    _forward_only(module.graph)

    def run(forward: Callable[..., Any], *inputs: Any) -> list[Any]:
        before = _versions(inputs)

        def either(*own: Any) -> tuple[Any, ...]:
            if not torch.is_grad_enabled():
                return tuple(forward(*own))
            if _versions(inputs) != before:
                raise NotImplementedError("PassBackend has no backward pass for a graph that changes its inputs")
            drawn, again = _random_states(inputs), tuple(written(*own))
            if not all(map(torch.equal, drawn, _random_states(inputs))):  # a compiler would have drawn other numbers
                raise NotImplementedError("PassBackend has no backward pass for a graph with dropout or other noise")
            return again

        found = zip(checkpoint(either, *inputs, use_reentrant=True), tracked, strict=True)
        return [x.detach() if isinstance(x, Tensor) and not is_tracked else x for x, is_tracked in found]

    return (lambda forward: partial(run, forward)) if torch.is_grad_enabled() and any(tracked) else None
