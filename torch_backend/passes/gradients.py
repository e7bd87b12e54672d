"""Gives a user's rewritten graph the gradients of the graph as written, which runs again in the backward pass.

The rewritten graph's own could differ: where a tensor has three users or more, a pass may regroup their sum.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from samesum.torch_backend import ops
from samesum.torch_backend.ops.gradients import without_gradient
from samesum.torch_backend.passes.graphs import arguments, calls, example, replace


def _forward_only(graph: fx.Graph) -> None:
    """Remove from the graph the copies that serve only the backward pass, as they would hide the passes' patterns."""
    for copying in calls(graph, without_gradient, ops.vary):
        replace(copying, arguments(copying)["x"])


def _versions(inputs: tuple[Any, ...]) -> list[int]:
    """Return the tensors' version counters, which any change in place raises."""
    return [x._version for x in inputs if isinstance(x, Tensor) and not x.is_inference()]


def _random_states(inputs: tuple[Any, ...]) -> list[Tensor]:
    """Return the random generators' states, on the CPU and on each GPU that holds an input."""
    gpus = dict.fromkeys(x.device for x in inputs if isinstance(x, Tensor) and x.is_cuda)
    return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]


def set_gradients_aside(module: fx.GraphModule) -> Callable[[Callable[..., Any]], Callable[..., Any]] | None:
    """Strip `module` down to its forward pass, in place.

    Returns a function that wraps the compiled forward pass so that it has gradients again, or None if no result needs
    a gradient.
    """
    results: Any = module.graph.output_node().args[0]
    requires_grad = [getattr(result and example(result), "requires_grad", False) for result in results]
    as_written = fx.GraphModule(module, copy.deepcopy(module.graph))
    _forward_only(module.graph)
    if not (torch.is_grad_enabled() and any(requires_grad)):
        return None

    def run(forward: Callable[..., Any], *inputs: Any) -> list[Any]:
        first_versions = _versions(inputs)

        def forward_or_recompute(*args: Any) -> tuple[Any, ...]:
            # `checkpoint` calls this with gradients off in the forward pass, and again with them on in the backward.
            if not torch.is_grad_enabled():
                return tuple(forward(*args))
            if _versions(inputs) != first_versions:
                raise NotImplementedError("PassBackend has no backward pass for a graph that changes its inputs")
            states = _random_states(inputs)
            recomputed = tuple(as_written(*args))
            if not all(map(torch.equal, states, _random_states(inputs))):  # a compiler would have drawn other numbers
                raise NotImplementedError("PassBackend has no backward pass for a graph with dropout or other noise")
            return recomputed

        outputs = checkpoint(forward_or_recompute, *inputs, use_reentrant=True)
        return [
            output.detach() if isinstance(output, Tensor) and not needs_grad else output
            for output, needs_grad in zip(outputs, requires_grad, strict=True)
        ]

    return lambda forward: partial(run, forward)
