"""Fewer kernels in a step: an op joins the kernel that makes its input. It runs last, on the engine's own graphs."""

from collections.abc import Iterator
from typing import Any

from torch import fx
from torch._ops import OpOverload

from samesum.torch_backend import ops
from samesum.torch_backend.ops import chained
from samesum.torch_backend.passes.graphs import PassReport, arguments, calls, item, items, our_op, replace

EPILOGUES = "epilogues"


def _pairs(graph: fx.Graph, first: OpOverload, second: OpOverload) -> Iterator[tuple[fx.Node, fx.Node]]:
    """Where `second` alone reads the result of `first`, as its first argument."""
    for node in calls(graph, second):
        if isinstance(source := node.args[0], fx.Node) and our_op(source) is first and len(source.users) == 1:
            yield source, node


def _join(first: fx.Node, second: fx.Node, op: OpOverload, *given: Any) -> fx.Node:
    with second.graph.inserting_before(second):
        replace(second, joined := second.graph.call_function(op, given))
    first.graph.erase_node(first)
    return joined


def _after_matmuls(graph: fx.Graph) -> Iterator[fx.Node]:
    """RoPE with a norm of each head was no faster there than as a kernel of its own."""
    for matmul in (ops.linear, ops.scaled_linear):
        for first, second in _pairs(graph, matmul, ops.rope):
            if len(arguments(first)["borders"]) == 2 and arguments(second)["q_norm"] is None:
                factors = (*first.args[:3], arguments(first).get("scales"))
                yield _join(first, second, chained.linear_rope, *factors, *second.args[1:5], second.args[-1])
    for first, second in _pairs(graph, ops.linear, ops.swiglu):
        if len(arguments(first)["borders"]) == 2:
            yield _join(first, second, chained.linear_swiglu, *first.args[:3])
    for first, second in _pairs(graph, ops.grouped_linear, ops.swiglu):
        if arguments(first)["scales"] is None and arguments(first).get("bias") is None:
            yield _join(first, second, chained.grouped_swiglu, *first.args[:3])


def _before_quantizing(graph: fx.Graph) -> Iterator[fx.Node]:
    for op, joined in ((ops.swiglu, chained.swiglu_quantize), (ops.attention, chained.attention_quantize)):
        for first, second in _pairs(graph, op, ops.quantize):
            yield _join(first, second, joined, *first.args, *second.args[1:])
    for norm in calls(graph, ops.add_norm):
        match [user for normed in items(norm, 0) for user in normed.users]:
            case [quantize] if our_op(quantize) is ops.quantize and len(arguments(quantize)["borders"]) == 2:
                if scale := arguments(quantize)["scale"]:
                    norm.prepend(scale)
                norm.target, norm.args = chained.add_norm_quantize, (*norm.args, arguments(quantize)["scheme"], scale)
                replace(quantize, arguments(quantize)["x"])
                yield norm


def _routing(graph: fx.Graph) -> Iterator[fx.Node]:
    for sorting in calls(graph, ops.sort_pairs):
        if our_op(route := arguments(sorting)["routes"]) is not ops.route:  # the routes came from other ranks
            continue
        [places], [bounds] = items(sorting, 0), items(sorting, 1)
        [spread] = (user for user in places.users if our_op(user) is ops.spread)
        with graph.inserting_before(spread):
            joined = graph.call_function(chained.route_and_spread, (spread.args[0], *sorting.args[1:], *route.args))
            results = [item(graph, joined, index) for index in range(4)]
        for old, new in zip((spread, places, bounds, route), (results[3], *results[1:3], results[0]), strict=True):
            replace(old, new)
        graph.erase_node(sorting)
        yield joined


def _after_experts(graph: fx.Graph) -> Iterator[fx.Node]:
    """Only where no sum over the ranks comes between."""
    for norm, no_scheme in ((ops.add_norm, (None, None)), (chained.add_norm_quantize, ())):
        for first, second in _pairs(graph, ops.sum_experts, norm):
            yield _join(first, second, chained.sum_experts_norm, *first.args, *second.args[1:], *no_scheme)


def _once(graph: fx.Graph) -> None:
    """What each layer works out from the batch alone, such as which rows are real."""
    seen: dict[Any, fx.Node] = {}
    of_batch = {node for node in graph.find_nodes(op="placeholder") if node.name.startswith("batch")}
    for node in list(graph.nodes):
        is_plain = node.op == "call_function" and not our_op(node)
        if is_plain and node.all_input_nodes and of_batch.issuperset(node.all_input_nodes):
            if (first := seen.setdefault((node.target, node.args), node)) is node:
                of_batch.add(node)
            else:
                replace(node, first)


def epilogues(graph: fx.Graph) -> PassReport:
    _once(graph)
    joins = (_after_matmuls, _before_quantizing, _routing, _after_experts)
    return PassReport(EPILOGUES, sum(1 for join in joins for _ in join(graph)))
