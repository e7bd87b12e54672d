"""Sequence parallelism: all-reduce and norm become reduce-scatter, a norm of this rank's tokens, and all-gather.

Each site is rewritten alone, slicing the residual and gathering it again, so the graph is right however few sites
match. Then each slice of a gather is cancelled, which keeps the residual split from one site to the next.
"""

import operator
from typing import Any

from torch import fx

from samesum.core.numerics.orders import as_order
from samesum.core.settings.pass_ranges import SP
from samesum.torch_backend import ops
from samesum.torch_backend.ops import all_gather, own_rows, reduce_scatter
from samesum.torch_backend.passes.graphs import (
    ALL_REDUCES,
    Norm,
    PassReport,
    all_reduces_before_norms,
    arguments,
    calls,
    our_op,
    replace,
    sole_quantize,
    undisturbed,
)

TOKENS = -2  # of [T D], and of [batch T D]


class _Site:
    """The rows and the group of an all-reduce, and the gathers that were added for it."""

    def __init__(self, all_reduce: fx.Node) -> None:
        given, self._graph = arguments(all_reduce), all_reduce.graph
        with self._graph.inserting_before(all_reduce):
            self._rows = self._graph.call_method("size", (given["x"], TOKENS))
        self.group = given["group"]
        self.gathers: list[fx.Node] = []

    def _gather(self, op: Any, *inputs: Any) -> fx.Node:
        shard = self._graph.call_function(op, inputs)
        self.gathers.append(self._graph.call_function(all_gather, (shard, self._rows, self.group, TOKENS)))
        return self.gathers[-1]

    def _own(self, whole: Any) -> fx.Node:
        return self._graph.call_function(own_rows, (whole, self.group, TOKENS))

    def split(self, node: fx.Node) -> fx.Node:
        """An all-reduce, or a `plus`."""
        given = arguments(node)
        with self._graph.inserting_before(node):
            if our_op(node) is ops.plus:
                total = self._gather(ops.plus, *map(self._own, node.args))
            else:
                total = self._gather(reduce_scatter, given["x"], given["order"], self.group, TOKENS)
        replace(node, total)
        return total

    def split_norm(self, norm: Norm, total: fx.Node) -> None:
        with self._graph.inserting_before(norm.node):
            if norm.residual is None:
                norm.replace_results(self._gather(ops.norm, self._own(total), norm.weight, norm.eps), None)
                return
            inputs = (self._own(total), self._own(norm.residual), norm.weight, norm.eps)
            pair = self._graph.call_function(ops.add_norm, inputs)
            norm.replace_results(*(self._gather(operator.getitem, pair, index) for index in range(2)))


def _split_shared_expert(plus: fx.Node, norm: Norm) -> list[fx.Node]:
    """Its sum is scattered as the routed experts' is, or under expert parallelism, was before their gather."""
    sums = sorted(x for x in plus.all_input_nodes if our_op(x) in ALL_REDUCES)
    given = [arguments(x) for x in sums]
    if len({x["group"] for x in given}) != 1 or not all(as_order(x["order"]).is_uniform for x in given):
        return []
    site, routed = _Site(sums[0]), [x for x in plus.all_input_nodes if our_op(x) is all_gather]
    for all_reduce in sums:
        site.split(all_reduce)
    site.split_norm(norm, site.split(plus))
    return site.gathers + routed


def _quantize_first(graph: fx.Graph, gather: fx.Node, quantize: fx.Node) -> None:
    """A row's scales depend on that row alone, so 8 bits can cross the wire."""
    with graph.inserting_before(quantize):
        shard = graph.call_function(ops.quantize, (gather.args[0], *quantize.args[1:]))
        replace(quantize, graph.call_function(all_gather, (shard, *gather.args[1:])))
    graph.erase_node(gather)


def sequence_parallel(graph: fx.Graph) -> PassReport:
    report, gathers = PassReport(SP), set()
    for plus in calls(graph, ops.plus):
        if (norm := Norm.reading(plus)) and (added := _split_shared_expert(plus, norm)):
            gathers.update(added)
            report.sites += 1
    for all_reduce, norm in all_reduces_before_norms(graph, report):
        (site := _Site(all_reduce)).split_norm(norm, site.split(all_reduce))
        gathers.update(site.gathers)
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
