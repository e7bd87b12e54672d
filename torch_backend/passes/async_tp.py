"""Async TP: a matmul and the reduce-scatter after it, or the all-gather before it, become one op that overlaps them."""

from typing import Any

from torch import fx

from samesum.core.settings.pass_ranges import ASYNC_TP
from samesum.torch_backend import ops
from samesum.torch_backend.passes.graphs import (
    DISTURBED,
    PassReport,
    arguments,
    calls,
    example,
    item,
    our_op,
    replace,
    undisturbed,
)

MATMULS = (ops.linear, ops.library_linear, ops.scaled_linear, ops.library_scaled_linear)


def _factors(graph: fx.Graph, matmul: fx.Node) -> tuple[Any, ...]:
    """As `scaled_linear` takes them. The library's matmul may take any, so it gets one chain."""
    given = arguments(matmul)
    borders = given.get("borders") or [0, graph.call_method("size", (given["weight"], 1))]
    return given["weight"], given["bias"], borders, given.get("scales"), given.get("dtype")


def _splits_tokens(collective: fx.Node) -> bool:
    return example(collective) is None or example(collective).dim() > 1


def _fuse_scatter(graph: fx.Graph, scatter: fx.Node, op: Any) -> str:
    """Returns why it cannot, or ""."""
    given = arguments(scatter)
    if our_op(matmul := given["x"]) not in MATMULS or not _splits_tokens(scatter):
        return "no samesum matmul of tokens comes before it"
    sizes = [user for user in matmul.users if user.target == "size" and user.args[1:] == (-2,)]
    if len(matmul.users) > 1 + len(sizes):
        return "the partial has another user"
    if not undisturbed(matmul, scatter):
        return DISTURBED
    x = arguments(matmul)["x"]
    for size in sizes:
        size.replace_input_with(matmul, x)
    with graph.inserting_before(scatter):
        fused = graph.call_function(op, (x, *_factors(graph, matmul), given["order"], given["group"], given["dim"]))
    replace(scatter, fused)
    graph.erase_node(matmul)
    return ""


def _fuse_gather(graph: fx.Graph, gather: fx.Node, op: Any) -> str:
    """Its other users get the gathered rows from the fused op."""
    given, matmul = arguments(gather), min(gather.users, default=gather)
    if our_op(matmul) not in MATMULS or matmul.args[0] is not gather or gather in matmul.args[1:]:
        return "its first user is no samesum matmul"
    if not _splits_tokens(gather):
        return "it has no dimension of tokens"
    if not undisturbed(gather, matmul):
        return DISTURBED
    keep = len(gather.users) > 1
    with graph.inserting_before(matmul):
        gathering = (given["rows"], given["group"], given["dim"], keep)
        fused = graph.call_function(op, (given["x"], *_factors(graph, matmul), *gathering))
        product, whole = item(graph, fused, 0), item(graph, fused, 1)
    replace(matmul, product)
    replace(gather, whole)
    return ""


def async_tp(graph: fx.Graph, provider: str) -> PassReport:
    report, theirs = PassReport(ASYNC_TP), provider == "pytorch"
    for collective, fuse, op in (
        (ops.reduce_scatter, _fuse_scatter, ops.pytorch_matmul_reduce_scatter if theirs else ops.matmul_reduce_scatter),
        (ops.all_gather, _fuse_gather, ops.pytorch_all_gather_matmul if theirs else ops.all_gather_matmul),
    ):
        for node in calls(graph, collective):
            if reason := fuse(graph, node, op):
                report.leave(node, reason)
            else:
                report.sites += 1
    return report
