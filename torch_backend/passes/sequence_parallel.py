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

TOKENS = -2  # the dimension of the tokens, in [T D] and in [batch T D]


class _Site:
    """Rewrites the nodes around one all-reduce. `gathers` has the all-gathers that it has added."""

    def __init__(self, all_reduce: fx.Node) -> None:
        args = arguments(all_reduce)
        self._graph = all_reduce.graph
        with self._graph.inserting_before(all_reduce):
            self._rows = self._graph.call_method("size", (args["x"], TOKENS))
        self.group = args["group"]
        self.gathers: list[fx.Node] = []

    def _call_and_gather(self, op: Any, *inputs: Any) -> fx.Node:
        """Add a call of `op`, which gives this rank's tokens, and an all-gather of its result."""
        shard = self._graph.call_function(op, inputs)
        self.gathers.append(self._graph.call_function(all_gather, (shard, self._rows, self.group, TOKENS)))
        return self.gathers[-1]

    def _local_rows(self, whole: Any) -> fx.Node:
        """Add a node that takes this rank's tokens from all of them."""
        return self._graph.call_function(own_rows, (whole, self.group, TOKENS))

    def split(self, node: fx.Node) -> fx.Node:
        """Replace an all-reduce or a `plus` with a sum of this rank's tokens and a gather. Return the gather."""
        args = arguments(node)
        with self._graph.inserting_before(node):
            if our_op(node) is ops.plus:
                total = self._call_and_gather(ops.plus, *map(self._local_rows, node.args))
            else:
                total = self._call_and_gather(reduce_scatter, args["x"], args["order"], self.group, TOKENS)
        replace(node, total)
        return total

    def split_norm(self, norm: Norm, total: fx.Node) -> None:
        """Replace the norm of `total` with a norm of this rank's tokens, and a gather of each result."""
        with self._graph.inserting_before(norm.node):
            if norm.residual is None:
                norm.replace_results(
                    self._call_and_gather(ops.norm, self._local_rows(total), norm.weight, norm.eps), None
                )
                return
            inputs = (self._local_rows(total), self._local_rows(norm.residual), norm.weight, norm.eps)
            pair = self._graph.call_function(ops.add_norm, inputs)
            norm.replace_results(*(self._call_and_gather(operator.getitem, pair, index) for index in range(2)))


def _split_shared_expert(plus: fx.Node, norm: Norm) -> list[fx.Node]:
    """Split the addition of a shared expert's sum to the routed experts', and the norm after it.

    The shared expert's sum is scattered as the routed experts' is. Under expert parallelism, theirs was already
    scattered before its gather. Returns the gathers that may be cancelled, which are none if nothing was split.
    """
    sums = sorted(term for term in plus.all_input_nodes if our_op(term) in ALL_REDUCES)
    sum_args = [arguments(all_reduce) for all_reduce in sums]
    groups = {args["group"] for args in sum_args}
    if len(groups) != 1 or not all(as_order(args["order"]).is_uniform for args in sum_args):
        return []
    site = _Site(sums[0])
    routed = [term for term in plus.all_input_nodes if our_op(term) is all_gather]
    for all_reduce in sums:
        site.split(all_reduce)
    site.split_norm(norm, site.split(plus))
    return site.gathers + routed


def _quantize_first(graph: fx.Graph, gather: fx.Node, quantize: fx.Node) -> None:
    """Move a `quantize` before its gather, so that 8 bits cross the wire.

    That changes no bit, because a row's scales depend on that row alone.
    """
    with graph.inserting_before(quantize):
        shard = graph.call_function(ops.quantize, (gather.args[0], *quantize.args[1:]))
        replace(quantize, graph.call_function(all_gather, (shard, *gather.args[1:])))
    graph.erase_node(gather)


def sequence_parallel(graph: fx.Graph) -> PassReport:
    """Apply the pass to `graph` in place."""
    report = PassReport(SP)
    gathers: set[fx.Node] = set()
    for plus in calls(graph, ops.plus):
        if (norm := Norm.reading(plus)) and (added := _split_shared_expert(plus, norm)):
            gathers.update(added)
            report.sites += 1
    for all_reduce, norm in all_reduces_before_norms(graph, report):
        site = _Site(all_reduce)
        site.split_norm(norm, site.split(all_reduce))
        gathers.update(site.gathers)
        report.sites += 1

    # Taking this rank's tokens from a gather gives back what went into it.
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
