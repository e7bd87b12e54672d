"""The epilogues pass saves kernels in a step: an op joins the kernel that makes its input.

It runs last, and only on the engine's own graphs.
"""

from collections.abc import Iterator
from typing import Any

from torch import fx
from torch._ops import OpOverload

from samesum.torch_backend import ops
from samesum.torch_backend.ops import chained
from samesum.torch_backend.passes.graphs import PassReport, add_call, arguments, calls, item, items, our_op, replace

EPILOGUES = "epilogues"


def _pairs(graph: fx.Graph, first: OpOverload, second: OpOverload) -> Iterator[tuple[fx.Node, fx.Node]]:
    """Yield each call of `first` with the call of `second` that is its only user, and takes it as first argument."""
    for node in calls(graph, second):
        source = node.args[0]
        if isinstance(source, fx.Node) and our_op(source) is first and len(source.users) == 1:
            yield source, node


def _join(first: fx.Node, second: fx.Node, op: OpOverload, **args: Any) -> fx.Node:
    """Replace two nodes with one call of `op`, and return that. Its other arguments are theirs, by name."""
    with second.graph.inserting_before(second):
        joined = add_call(second.graph, op, arguments(first), arguments(second), **args)
        replace(second, joined)
    first.graph.erase_node(first)
    return joined


def _is_one_leaf(node: fx.Node) -> bool:
    """Say whether a matmul or a `quantize` takes all its columns as one leaf."""
    return len(arguments(node)["borders"]) == 2


def _join_after_matmuls(graph: fx.Graph) -> Iterator[fx.Node]:
    """Join RoPE or SwiGLU to the matmul before it, and yield each new node."""
    for matmul_op in (ops.linear, ops.scaled_linear):
        for matmul, rope in _pairs(graph, matmul_op, ops.rope_to_cache):
            # RoPE with a norm of each head was no faster in the matmul than as a kernel of its own.
            if _is_one_leaf(matmul) and arguments(rope)["q_norm"] is None:
                yield _join(matmul, rope, chained.linear_rope, scales=arguments(matmul).get("scales"))
    for matmul, swiglu in _pairs(graph, ops.linear, ops.swiglu):
        if _is_one_leaf(matmul):
            yield _join(matmul, swiglu, chained.linear_swiglu)
    for matmul, swiglu in _pairs(graph, ops.grouped_linear, ops.swiglu):
        if arguments(matmul)["scales"] is None and arguments(matmul)["bias"] is None:
            yield _join(matmul, swiglu, chained.grouped_swiglu)


def _join_quantizing(graph: fx.Graph) -> Iterator[fx.Node]:
    """Join `quantize` to the SwiGLU, attention or norm before it, and yield each new node."""
    for swiglu, quantize in _pairs(graph, ops.swiglu, ops.quantize):
        yield _join(swiglu, quantize, chained.swiglu_quantize)
    for attention, quantize in _pairs(graph, ops.paged_attention, ops.quantize):
        yield _join(attention, quantize, chained.attention_quantize, static_scale=arguments(quantize)["scale"])
    for norm in calls(graph, ops.add_norm):
        users = [user for normed in items(norm, 0) for user in normed.users]
        if len(users) != 1:
            continue
        [quantize] = users
        if our_op(quantize) is ops.quantize and _is_one_leaf(quantize):
            quantize_args = arguments(quantize)
            scale = quantize_args["scale"]
            if scale:
                norm.prepend(scale)  # the joined op reads it, and takes the norm's place
            with graph.inserting_before(norm):
                joined = add_call(graph, chained.add_norm_quantize, arguments(norm), quantize_args)
            replace(norm, joined)
            replace(quantize, quantize_args["x"])  # which is now the joined op's first result, and already packed
            yield joined


def _join_routing(graph: fx.Graph) -> Iterator[fx.Node]:
    """Join the choice of experts, the sort by expert and the spreading of the rows, and yield each new node."""
    for sorting in calls(graph, ops.sort_pairs):
        route = arguments(sorting)["routes"]
        if our_op(route) is not ops.route:  # the routes came from other ranks
            continue
        [places] = items(sorting, 0)
        [bounds] = items(sorting, 1)
        spread = min(user for user in places.users if our_op(user) is ops.spread)  # any later one is for adapters
        with graph.inserting_before(spread):
            joined = add_call(graph, chained.route_and_spread, arguments(spread), arguments(sorting), arguments(route))
            new_route, new_places, new_bounds, new_spread = (item(graph, joined, index) for index in range(4))
        replace(spread, new_spread)
        replace(places, new_places)
        replace(bounds, new_bounds)
        replace(route, new_route)
        graph.erase_node(sorting)
        yield joined


def _join_after_experts(graph: fx.Graph) -> Iterator[fx.Node]:
    """Join the experts' sum to the norm after it, where no sum over the ranks comes between. Yield each new node."""
    for total, norm in _pairs(graph, ops.sum_experts, ops.add_norm):
        yield _join(total, norm, chained.sum_experts_norm, scheme=None, scale=None)
    for total, norm in _pairs(graph, ops.sum_experts, chained.add_norm_quantize):
        yield _join(total, norm, chained.sum_experts_norm)


def _merge_repeated_work(graph: fx.Graph) -> None:
    """Compute only once what each layer works out from the batch alone, such as which rows are real.

    Under expert parallelism, that includes the gather of the rows' adapters.
    """
    first_calls: dict[Any, fx.Node] = {}
    from_batch = {node for node in graph.find_nodes(op="placeholder") if node.name.startswith("batch")}
    for node in list(graph.nodes):
        is_repeatable = node.op == "call_function" and our_op(node) in (None, ops.own_rows, ops.all_gather)
        reads_only_batch = bool(node.all_input_nodes) and from_batch.issuperset(node.all_input_nodes)
        if (is_repeatable or node.target == "size") and reads_only_batch:
            first_call = first_calls.setdefault((node.target, repr(node.args), repr(node.kwargs)), node)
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
