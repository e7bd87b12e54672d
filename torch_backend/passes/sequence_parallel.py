"""Sequence parallelism: all-reduce and norm become reduce-scatter, a norm of this rank's tokens, and all-gather.

Each site is rewritten alone, slicing the residual and gathering it again, so the graph is right however few sites
match. Then each slice of a gather is cancelled, which keeps the residual split from one site to the next.
"""

from torch import fx

from samesum.core.serving.ranges import SP
from samesum.torch_backend import ops
from samesum.torch_backend.ops import all_gather, own_rows, reduce_scatter
from samesum.torch_backend.passes.graphs import (
    Norm,
    PassReport,
    all_reduces_before_norms,
    arguments,
    calls,
    item,
    replace,
    sole_quantize,
    undisturbed,
)

TOKENS = -2  # of [T D], and of [batch T D]


def _split_site(graph: fx.Graph, all_reduce: fx.Node, norm: Norm) -> list[fx.Node]:
    """Returns the gathers that it adds."""
    given = arguments(all_reduce)
    gathers: list[fx.Node] = []

    def gather(shard: fx.Node) -> fx.Node:
        gathers.append(graph.call_function(all_gather, (shard, rows, given["group"], TOKENS)))
        return gathers[-1]

    def own(whole: fx.Node) -> fx.Node:
        return graph.call_function(own_rows, (whole, given["group"], TOKENS))

    with graph.inserting_before(all_reduce):
        rows = graph.call_method("size", (given["x"], TOKENS))
        total = gather(graph.call_function(reduce_scatter, (given["x"], given["order"], given["group"], TOKENS)))
    replace(all_reduce, total)
    with graph.inserting_before(norm.node):
        if norm.residual is None:
            norm.replace_results(gather(graph.call_function(ops.norm, (own(total), norm.weight, norm.eps))), None)
        else:
            pair = graph.call_function(ops.add_norm, (own(total), own(norm.residual), norm.weight, norm.eps))
            normed, sums = item(graph, pair, 0), item(graph, pair, 1)
            norm.replace_results(gather(normed), gather(sums))
    return gathers


def _quantize_first(graph: fx.Graph, gather: fx.Node, quantize: fx.Node) -> None:
    """A row's scales depend on that row alone, so 8 bits can cross the wire."""
    with graph.inserting_before(quantize):
        shard = graph.call_function(ops.quantize, (gather.args[0], *quantize.args[1:]))
        replace(quantize, graph.call_function(all_gather, (shard, *gather.args[1:])))
    graph.erase_node(gather)


def sequence_parallel(graph: fx.Graph) -> PassReport:
    report, gathers = PassReport(SP), set()
    for all_reduce, norm in all_reduces_before_norms(graph, report):
        gathers.update(_split_site(graph, all_reduce, norm))
        report.sites += 1
    for node in calls(graph, own_rows):
        whole = arguments(node)["x"]
        if whole in gathers and whole.args[2:] == node.args[1:] and undisturbed(whole, node):
            replace(node, whole.args[0])
    for gather in calls(graph, all_gather):
        if gather in gathers and not gather.users:
            graph.erase_node(gather)
        elif gather in gathers and (quantize := sole_quantize(gather)):
            _quantize_first(graph, gather, quantize)
    return report
