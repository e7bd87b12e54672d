"""The epilogues pass saves kernels in a step: an op joins the kernel that makes its input.

It runs last, and only on the engine's own graphs.
"""

from collections.abc import Iterator
from typing import Any

from torch import fx
from torch._ops import OpOverload

from samesum.torch_backend import ops
from samesum.torch_backend.ops import chained
from samesum.torch_backend.passes.graphs import PassReport, arguments, calls, item, items, our_op, replace

EPILOGUES = "epilogues"


def _pairs(graph: fx.Graph, first: OpOverload, second: OpOverload) -> Iterator[tuple[fx.Node, fx.Node]]:
    """Yield each call of `first` with the call of `second` that is its only user, and takes it as first argument."""
    for node in calls(graph, second):
        source = node.args[0]
        if isinstance(source, fx.Node) and our_op(source) is first and len(source.users) == 1:
            yield source, node


def _join(first: fx.Node, second: fx.Node, op: OpOverload, *args: Any) -> fx.Node:
    """Replace two nodes with one call of `op`, and return that."""
    with second.graph.inserting_before(second):
        joined = second.graph.call_function(op, args)
        replace(second, joined)
    first.graph.erase_node(first)
    return joined


def _is_one_leaf(node: fx.Node) -> bool:
    """Say whether a matmul or a `quantize` takes all its columns as one leaf."""
    return len(arguments(node)["borders"]) == 2


def _join_after_matmuls(graph: fx.Graph) -> Iterator[fx.Node]:
    """Join RoPE or SwiGLU to the matmul before it, and yield each new node."""
    for matmul_op in (ops.linear, ops.scaled_linear):
        for matmul, rope in _pairs(graph, matmul_op, ops.rope):
            # RoPE with a norm of each head was no faster in the matmul than as a kernel of its own.
            if _is_one_leaf(matmul) and arguments(rope)["q_norm"] is None:
                matmul_args = (*matmul.args[:3], arguments(matmul).get("scales"))
                rope_args = (*rope.args[1:5], rope.args[-1])
                yield _join(matmul, rope, chained.linear_rope, *matmul_args, *rope_args)
    for matmul, swiglu in _pairs(graph, ops.linear, ops.swiglu):
        if _is_one_leaf(matmul):
            yield _join(matmul, swiglu, chained.linear_swiglu, *matmul.args[:3])
    for matmul, swiglu in _pairs(graph, ops.grouped_linear, ops.swiglu):
        if arguments(matmul)["scales"] is None and arguments(matmul).get("bias") is None:
            yield _join(matmul, swiglu, chained.grouped_swiglu, *matmul.args[:3])


def _join_quantizing(graph: fx.Graph) -> Iterator[fx.Node]:
    """Join `quantize` to the SwiGLU, attention or norm before it, and yield each new node."""
    for op, joined_op in ((ops.swiglu, chained.swiglu_quantize), (ops.attention, chained.attention_quantize)):
        for source, quantize in _pairs(graph, op, ops.quantize):
            yield _join(source, quantize, joined_op, *source.args, *quantize.args[1:])
    for norm in calls(graph, ops.add_norm):
        users = [user for normed in items(norm, 0) for user in normed.users]
        if len(users) != 1:
            continue
        [quantize] = users
        if our_op(quantize) is ops.quantize and _is_one_leaf(quantize):
            quantize_args = arguments(quantize)
            scale = quantize_args["scale"]
            if scale:
                norm.prepend(scale)
            norm.target = chained.add_norm_quantize
            norm.args = (*norm.args, quantize_args["scheme"], scale)
            replace(quantize, quantize_args["x"])
            yield norm


def _join_routing(graph: fx.Graph) -> Iterator[fx.Node]:
    """Join the choice of experts, the sort by expert and the spreading of the rows, and yield each new node."""
    for sorting in calls(graph, ops.sort_pairs):
        route = arguments(sorting)["routes"]
        if our_op(route) is not ops.route:  # the routes came from other ranks
            continue
        [places] = items(sorting, 0)
        [bounds] = items(sorting, 1)
        [spread] = (user for user in places.users if our_op(user) is ops.spread)
        with graph.inserting_before(spread):
            joined = graph.call_function(chained.route_and_spread, (spread.args[0], *sorting.args[1:], *route.args))
            new_route, new_places, new_bounds, new_spread = (item(graph, joined, index) for index in range(4))
        replace(spread, new_spread)
        replace(places, new_places)
        replace(bounds, new_bounds)
        replace(route, new_route)
        graph.erase_node(sorting)
        yield joined


def _join_after_experts(graph: fx.Graph) -> Iterator[fx.Node]:
    """Join the experts' sum to the norm after it, where no sum over the ranks comes between. Yield each new node."""
    # A plain norm lacks the scheme and the scale that the joined op takes.
    for norm_op, missing_args in ((ops.add_norm, (None, None)), (chained.add_norm_quantize, ())):
        for total, norm in _pairs(graph, ops.sum_experts, norm_op):
            yield _join(total, norm, chained.sum_experts_norm, *total.args, *norm.args[1:], *missing_args)


def _merge_repeated_work(graph: fx.Graph) -> None:
    """Compute only once what each layer works out from the batch alone, such as which rows are real."""
    first_calls: dict[Any, fx.Node] = {}
    from_batch = {node for node in graph.find_nodes(op="placeholder") if node.name.startswith("batch")}
    for node in list(graph.nodes):
        is_plain_call = node.op == "call_function" and not our_op(node)
        if is_plain_call and node.all_input_nodes and from_batch.issuperset(node.all_input_nodes):
            first_call = first_calls.setdefault((node.target, node.args), node)
            if first_call is node:
                from_batch.add(node)
            else:
                replace(node, first_call)


def epilogues(graph: fx.Graph) -> PassReport:
    """Apply the pass to `graph` in place."""
    _merge_repeated_work(graph)
    report = PassReport(EPILOGUES)
    for join in (_join_after_matmuls, _join_quantizing, _join_routing, _join_after_experts):
        report.sites += len(list(join(graph)))
    return report
