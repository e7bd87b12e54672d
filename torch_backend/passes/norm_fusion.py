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
    add_call,
    all_reduces_before_norms,
    arguments,
    calls,
    example,
    item,
    items,
    our_op,
    replace,
    sole_quantize,
    split_of,
    undisturbed,
)


def _reason_against(reduction: fx.Node, norm: Norm) -> str:
    """Return why a sum over the ranks cannot be fused with its norm, or "" if it can.

    With no residual, the fused op also gives the sum, so later nodes may read it.
    """
    if min(reduction.users) is not norm.node or (norm.residual is not None and len(reduction.users) > 1):
        return "the sum has another user than the norm"
    return "" if undisturbed(reduction, norm.node) else DISTURBED


def _normed_rows(norm: Norm) -> fx.Node | None:
    """Return the node for the norm's first result, if there is just one and the pair is not used as a whole."""
    if norm.residual is None:
        return norm.node
    normed = items(norm.node, 0)
    sums = items(norm.node, 1)
    return normed[0] if len(normed) == 1 and len(norm.node.users) == 1 + len(sums) else None


def _can_move_up(node: fx.Node, norm: Norm) -> bool:
    """Say whether all of a node's inputs but the first are known where the norm stands.

    A node that only reads a weight can be moved there too.
    """
    return all(other < norm.node or other.op in ("get_attr", "placeholder") for other in node.all_input_nodes[1:])


def _quantize_after(norm: Norm) -> fx.Node | None:
    """Return the `quantize` that is the norm's only user, if it can join the norm."""
    normed = _normed_rows(norm)
    quantize = normed and sole_quantize(normed)
    if quantize and len(arguments(quantize)["borders"]) == 2 and _can_move_up(quantize, norm):
        return quantize
    return None


def _gather_after(norm: Norm) -> fx.Node | None:
    """Return the all-gather that is the only user of the norm or of its quantised form, if it can join the norm."""
    result = _quantize_after(norm) or _normed_rows(norm)
    if not result or len(result.users) != 1:
        return None
    [user] = result.users
    return user if our_op(user) is ops.all_gather and _can_move_up(user, norm) else None


def _substitute(graph: fx.Graph, norm: Norm, reduction: fx.Node | None, op: Any, **options: object) -> fx.Node:
    """Replace a norm, the `reduction` before it and any `quantize` after it with one call of `op`.

    `options` has the op's arguments for its collectives. Returns the node for the new normed rows.
    """
    x = arguments(reduction)["x"] if reduction else norm.x
    quantize = _quantize_after(norm)
    scheme = arguments(quantize)["scheme"] if quantize else None
    scale = arguments(quantize)["scale"] if quantize else None
    if scale and scale > norm.node:
        norm.node.prepend(scale)
    with graph.inserting_before(norm.node):
        fused = add_call(graph, op, norm._asdict(), options, x=x, scheme=scheme, scale=scale)
        normed = item(graph, fused, 0)
        sums = item(graph, fused, 1)
        norm.replace_results(normed, sums)
    if reduction:
        replace(reduction, sums)
    if quantize:
        replace(quantize, normed)
    return normed


def _fuse_sharded(graph: fx.Graph, node: fx.Node) -> bool:
    """Fuse a norm with the reduce-scatter before it, the all-gather after it, or both. Say whether it did."""
    args = arguments(node)
    if example(args["x"]) is not None and example(args["x"]).dim() < 2:
        return False
    norm = Norm(node, args["x"], args.get("residual"), args["weight"], args["eps"])
    scatter = None
    for source in (norm.x, norm.residual):
        if source is None or our_op(source) is not ops.reduce_scatter:
            continue
        candidate = Norm.reading(source)
        if candidate and candidate.node is node and not _reason_against(source, candidate):
            norm = candidate
            scatter = source
            break
    gather = _gather_after(norm)
    if scatter and gather and split_of(scatter) != split_of(gather):
        gather = None
    collective = scatter or gather
    if not collective:
        return False
    order = arguments(scatter)["order"] if scatter else None
    rows = arguments(gather)["rows"] if gather else None
    normed = _substitute(
        graph, norm, scatter, ops.sharded_norm, order=order, gather=bool(gather), rows=rows, **split_of(collective)
    )
    if gather:
        replace(gather, normed)
    return True


def norm_fusion(graph: fx.Graph) -> PassReport:
    """Apply the pass to `graph` in place."""
    report = PassReport(FUSION)
    for all_reduce, norm in all_reduces_before_norms(graph, report):
        if reason := _reason_against(all_reduce, norm):
            report.leave(all_reduce, reason)
            continue
        args = arguments(all_reduce)
        _substitute(graph, norm, all_reduce, ops.all_reduce_norm, order=args["order"], group=args["group"])
        report.sites += 1
    report.sites += sum(_fuse_sharded(graph, node) for node in calls(graph, ops.norm, ops.add_norm))
    return report
