"""Sequence parallelism: all-reduce and norm become reduce-scatter, a norm of this rank's tokens, and all-gather.

Each site is rewritten alone, slicing the residual and gathering it again, so the graph is right however few sites
match. Then each slice of a gather is cancelled, which keeps the residual split from one site to the next.
"""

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
    add_call,
    all_reduces_before_norms,
    arguments,
    calls,
    item,
    our_op,
    replace,
    sole_quantize,
    split_of,
    undisturbed,
)

TOKENS = -2  # the dimension of the tokens, in [T D] and in [batch T D]
_ADDITIONS = (ops.plus, ops.gated_plus)  # of a shared expert. All their arguments have a row for each token.


class _Site:
    """Rewrites the nodes around one sum over the ranks. `gathers` has the all-gathers that it has added."""

    def __init__(self, graph: fx.Graph, group: str, rows: Any) -> None:
        self._graph = graph
        self._split = {"group": group, "dim": TOKENS}
        self._rows = rows
        self.gathers: list[fx.Node] = []

    @classmethod
    def at(cls, all_reduce: fx.Node) -> "_Site":
        """Start a site at an all-reduce, which gives it its group and its count of tokens."""
        args = arguments(all_reduce)
        with all_reduce.graph.inserting_before(all_reduce):
            rows = all_reduce.graph.call_method("size", (args["x"], TOKENS))
        return cls(all_reduce.graph, args["group"], rows)

    def _gathered(self, shard: fx.Node) -> fx.Node:
        """Add an all-gather of this rank's tokens."""
        self.gathers.append(add_call(self._graph, all_gather, self._split, x=shard, rows=self._rows))
        return self.gathers[-1]

    def _shard(self, whole: Any) -> fx.Node:
        """Add a node that takes this rank's tokens from all of them."""
        return add_call(self._graph, own_rows, self._split, x=whole)

    def split(self, node: fx.Node) -> fx.Node:
        """Replace an all-reduce or an addition with a sum of this rank's tokens and a gather. Return the gather."""
        args = arguments(node)
        with self._graph.inserting_before(node):
            if our_op(node) in _ADDITIONS:
                shard = add_call(self._graph, our_op(node), {name: self._shard(rows) for name, rows in args.items()})
            else:
                shard = add_call(self._graph, reduce_scatter, self._split, args)
            total = self._gathered(shard)
        replace(node, total)
        return total

    def split_norm(self, norm: Norm, total: fx.Node) -> None:
        """Replace the norm of `total` with a norm of this rank's tokens, and a gather of each result."""
        graph = self._graph
        with graph.inserting_before(norm.node):
            args = {"x": self._shard(total), "weight": norm.weight, "eps": norm.eps, "row_group": self._split["group"]}
            if norm.residual is None:
                norm.replace_results(self._gathered(add_call(graph, ops.norm, args)), None)
                return
            pair = add_call(graph, ops.add_norm, args, residual=self._shard(norm.residual))
            norm.replace_results(self._gathered(item(graph, pair, 0)), self._gathered(item(graph, pair, 1)))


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
    site = _Site.at(sums[0])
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
        shard = add_call(graph, ops.quantize, arguments(quantize), x=arguments(gather)["x"])
        replace(quantize, add_call(graph, all_gather, arguments(gather), x=shard))
    graph.erase_node(gather)


def users_but_adapters(gather: fx.Node) -> list[fx.Node]:
    """Return a gather's users in their order, without those that compute an adapter's h from its rows."""
    return sorted(user for user in gather.users if our_op(user) is not ops.lora_shrink or user.args[0] is not gather)


def shrink_first(graph: fx.Graph, gather: fx.Node) -> None:
    """Compute the h of a gather's rows before it, on this rank's rows, and gather h too.

    That changes no bit, because a row's h depends on that row alone. Then no adapter needs the gathered rows.
    """
    for shrink in sorted(set(gather.users) - set(users_but_adapters(gather))):
        slots = arguments(shrink)["slots"]
        with graph.inserting_before(shrink):
            if slots is not None:
                slots = add_call(graph, own_rows, x=slots, group=arguments(gather)["group"], dim=0)
            shard = add_call(graph, ops.lora_shrink, arguments(shrink), x=arguments(gather)["x"], slots=slots)
            replace(shrink, add_call(graph, all_gather, arguments(gather), x=shard))


def sequence_parallel(graph: fx.Graph) -> PassReport:
    """Apply the pass to `graph` in place."""
    report = PassReport(SP)
    gathers: set[fx.Node] = set()
    for plus in calls(graph, *_ADDITIONS):
        if (norm := Norm.reading(plus)) and (added := _split_shared_expert(plus, norm)):
            gathers.update(added)
            report.sites += 1
    for all_reduce, norm in all_reduces_before_norms(graph, report):
        site = _Site.at(all_reduce)
        site.split_norm(norm, site.split(all_reduce))
        gathers.update(site.gathers)
        report.sites += 1

    # A norm of a norm stays on this rank's tokens too. Gemma's blocks have those.
    for node in calls(graph, ops.add_norm):
        gather = arguments(node)["x"]
        if gather in gathers and len(gather.users) == 1 and (norm := Norm.reading(gather)):
            site = _Site(graph, arguments(gather)["group"], arguments(gather)["rows"])
            site.split_norm(norm, gather)
            gathers.update(site.gathers)

    # Taking this rank's tokens from a gather gives back what went into it.
    for node in calls(graph, own_rows):
        whole = arguments(node)["x"]
        if whole in gathers and split_of(whole) == split_of(node) and undisturbed(whole, node):
            replace(node, arguments(whole)["x"])
    for gather in calls(graph, all_gather):
        if gather in gathers and [our_op(user) for user in users_but_adapters(gather)] == [ops.quantize]:
            shrink_first(graph, gather)
        if gather in gathers and not gather.users:
            graph.erase_node(gather)
        elif gather in gathers and (quantize := sole_quantize(gather)):
            _quantize_first(graph, gather, quantize)
    return report
