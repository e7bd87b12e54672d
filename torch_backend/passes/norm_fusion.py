"""The fusion: a norm and the collectives next to it become one op.

That is all-reduce and norm, or where SP has run, the norm with its reduce-scatter, its all-gather or both. A
`quantize` of the norm joins too.
"""

from typing import Any

from torch import fx

from samesum.core.settings.pass_ranges import FUSION
from samesum.torch_backend import ops
from samesum.torch_backend.passes.graphs import (
    DISTURBED,
    Norm,
    PassReport,
    all_reduces_before_norms,
    arguments,
    calls,
    example,
    item,
    items,
    our_op,
    replace,
    sole_quantize,
    undisturbed,
)


def _why_not(reduction: fx.Node, norm: Norm) -> str:
    """With no residual, the fused op also gives the sum, so later nodes may read it."""
    if min(reduction.users) is not norm.node or (norm.residual is not None and len(reduction.users) > 1):
        return "the sum has another user than the norm"
    return "" if undisturbed(reduction, norm.node) else DISTURBED


def _result(norm: Norm) -> fx.Node | None:
    """The one node that stands for the normed rows."""
    if norm.residual is None:
        return norm.node
    normed = items(norm.node, 0)
    return normed[0] if len(normed) == 1 and len(norm.node.users) == 1 + len(items(norm.node, 1)) else None


def _comes_early(node: fx.Node, norm: Norm) -> bool:
    """Whether all but the first of its inputs are known where the norm stands. Reading a weight can be moved there."""
    return all(other < norm.node or other.op in ("get_attr", "placeholder") for other in node.all_input_nodes[1:])


def _quantize_after(norm: Norm) -> fx.Node | None:
    quantize = (result := _result(norm)) and sole_quantize(result)
    return quantize if quantize and len(arguments(quantize)["borders"]) == 2 and _comes_early(quantize, norm) else None


def _gather_after(norm: Norm) -> fx.Node | None:
    """The all-gather that alone reads the norm, or its quantised form."""
    result = _quantize_after(norm) or _result(norm)
    if not result or len(result.users) != 1 or our_op(gather := next(iter(result.users))) is not ops.all_gather:
        return None
    return gather if _comes_early(gather, norm) else None


def _substitute(graph: fx.Graph, norm: Norm, reduction: fx.Node | None, op: Any, *rest: object) -> fx.Node:
    """Returns the new norm's result."""
    x, quantize = arguments(reduction)["x"] if reduction else norm.x, _quantize_after(norm)
    scheme, scale = (arguments(quantize)[name] if quantize else None for name in ("scheme", "scale"))
    if scale and scale > norm.node:
        norm.node.prepend(scale)
    with graph.inserting_before(norm.node):
        fused = graph.call_function(op, (x, norm.residual, norm.weight, norm.eps, scheme, scale, *rest))  # type: ignore[arg-type]
        normed, sums = item(graph, fused, 0), item(graph, fused, 1)
        norm.replace_results(normed, sums)
    if reduction:
        replace(reduction, sums)
    if quantize:
        replace(quantize, normed)
    return normed


def _fuse_sharded(graph: fx.Graph, node: fx.Node) -> bool:
    given = arguments(node)
    if example(given["x"]) is not None and example(given["x"]).dim() < 2:
        return False
    norm, scatter = Norm(node, given["x"], given.get("residual"), given["weight"], given["eps"]), None
    for source in (norm.x, norm.residual):
        found = source and our_op(source) is ops.reduce_scatter and Norm.reading(source)
        if source and found and found.node is node and not _why_not(source, found):
            norm, scatter = found, source
            break
    gather = _gather_after(norm)
    if scatter and gather and scatter.args[2:] != gather.args[2:]:  # another group or dimension
        gather = None
    if not (collective := scatter or gather):
        return False
    order, rows = scatter and arguments(scatter)["order"], gather and arguments(gather)["rows"]
    normed = _substitute(graph, norm, scatter, ops.sharded_norm, order, bool(gather), rows, *collective.args[2:])
    if gather:
        replace(gather, normed)
    return True


def norm_fusion(graph: fx.Graph) -> PassReport:
    report = PassReport(FUSION)
    for all_reduce, norm in all_reduces_before_norms(graph, report):
        if reason := _why_not(all_reduce, norm):
            report.leave(all_reduce, reason)
            continue
        given = arguments(all_reduce)
        _substitute(graph, norm, all_reduce, ops.all_reduce_norm, given["order"], given["group"])
        report.sites += 1
    report.sites += sum(_fuse_sharded(graph, node) for node in calls(graph, ops.norm, ops.add_norm))
    return report
