"""Dual-batch overlap: two micro-batches take turns, and each computes while the other's collective runs.

The graph is cut at its collectives, and two copies are interleaved. The first half always leads, so a request that is
cut in two finds its earlier keys in the cache. All collectives share one stream, so every rank runs them in one
sequence. On a CPU the same schedule runs with no streams.
"""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from samesum.torch_backend.ops.library import COLLECTIVES
from samesum.torch_backend.passes.graphs import our_op


@cache
def _communication_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the device's stream for collectives, which has a high priority."""
    return torch.cuda.Stream(device, priority=-1)


class Pending(NamedTuple):
    """A collective that has been started."""

    result: Any
    done: Any  # the CUDA event that follows it, or None on a CPU
    inputs: tuple[Any, ...]  # kept alive, or the compute stream could reuse their memory while the collective reads it


def start(op: Callable[..., Any], x: Tensor, *others: Any, **options: Any) -> Pending:
    """Launch a collective on the communication stream, after the work so far on the current one."""
    if not x.is_cuda:
        return Pending(op(x, *others, **options), None, ())
    stream = _communication_stream(x.device)
    # This wait also covers the readers of earlier results, whose memory the op may get.
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        return Pending(op(x, *others, **options), stream.record_event(), (x, others, options))


def finish(pending: Pending) -> Any:
    """Make the current stream wait for a collective, and return its result."""
    if pending.done is not None:
        torch.cuda.current_stream().wait_event(pending.done)
    return pending.result


def _copy(graph: fx.Graph, into: fx.Graph, copies: dict[fx.Node, Any]) -> Iterator[None]:
    """Copy the nodes of `graph` into another graph, and yield after the start of each collective.

    `copies` maps each node to its copy, and must already have the placeholders.
    """
    for node in graph.nodes:
        if node.op == "output":
            copies[node] = fx.map_arg(node.args[0], copies.__getitem__)
        elif our_op(node) in COLLECTIVES:
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            pending = into.call_function(start, (our_op(node), *args), kwargs)
            yield
            copies[node] = into.call_function(finish, (pending,))
        elif node.op != "placeholder":
            copies[node] = into.node_copy(node, copies.__getitem__)


def overlap(graph: fx.Graph) -> tuple[fx.Graph, int]:
    """Return a graph that interleaves two copies of `graph`, and the number of collectives in each copy.

    A graph (*inputs, caches) -> x becomes (*first_inputs, *second_inputs, caches) -> (first_x, second_x).
    """
    *inputs, caches = graph.find_nodes(op="placeholder")
    interleaved = fx.Graph()
    first = {node: interleaved.placeholder(f"first_{node.name}") for node in inputs}
    second = {node: interleaved.placeholder(f"second_{node.name}") for node in inputs}
    first[caches] = second[caches] = interleaved.placeholder("caches")
    collectives = 0
    for _ in zip_longest(_copy(graph, interleaved, first), _copy(graph, interleaved, second)):  # they take turns
        collectives += 1
    output = graph.output_node()
    interleaved.output((first[output], second[output]))
    return interleaved, collectives
