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
    return torch.cuda.Stream(device, priority=-1)


class Pending(NamedTuple):
    result: Any
    done: Any
    inputs: tuple[Any, ...]  # or the compute stream could reuse their memory while the collective reads it


def start(op: Callable[..., Any], x: Tensor, *rest: Any) -> Pending:
    if not x.is_cuda:
        return Pending(op(x, *rest), None, ())
    stream = _communication_stream(x.device)
    # This wait also covers the readers of earlier results, whose memory the op may get.
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        return Pending(op(x, *rest), stream.record_event(), (x, *rest))


def finish(pending: Pending) -> Any:
    if pending.done is not None:
        torch.cuda.current_stream().wait_event(pending.done)
    return pending.result


def _copy(graph: fx.Graph, into: fx.Graph, copies: dict[fx.Node, Any]) -> Iterator[None]:
    """Pauses after it has started each collective."""
    for node in graph.nodes:
        if node.op == "output":
            copies[node] = fx.map_arg(node.args[0], copies.__getitem__)
        elif our_op(node) in COLLECTIVES:
            pending = into.call_function(start, (our_op(node), *fx.map_arg(node.args, copies.__getitem__)))
            yield
            copies[node] = into.call_function(finish, (pending,))
        elif node.op != "placeholder":
            copies[node] = into.node_copy(node, copies.__getitem__)


def overlap(graph: fx.Graph) -> tuple[fx.Graph, int]:
    """(*inputs, caches) -> x becomes (*first, *second, caches) -> (x, x). Also counts a half's collectives."""
    both, (*inputs, caches) = fx.Graph(), graph.find_nodes(op="placeholder")
    halves = [{node: both.placeholder(f"{half}_{node.name}") for node in inputs} for half in ("first", "second")]
    shared = both.placeholder("caches")
    halves = [copies | {caches: shared} for copies in halves]
    collectives = len(list(zip_longest(*(_copy(graph, both, copies) for copies in halves))))
    both.output(tuple(copies[graph.output_node()] for copies in halves))
    return both, collectives
