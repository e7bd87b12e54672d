"""Async TP: a matmul and the reduce-scatter after it, or the all-gather before it, become one op that overlaps them."""

from typing import Any

from torch import fx

from samesum.core.settings.pass_ranges import ASYNC_TP
from samesum.torch_backend import ops
from samesum.torch_backend.ops.collectives.all_reduce import LEAF_ORDER
from samesum.torch_backend.ops.fused.matmuls import WHOLE_ON_EACH_RANK
from samesum.torch_backend.passes.graphs import (
    DISTURBED,
    PassReport,
    add_call,
    arguments,
    calls,
    example,
    item,
    our_op,
    replace,
    undisturbed,
)
from samesum.torch_backend.passes.sequence_parallel import shrink_first, users_but_adapters

MATMULS = (ops.linear, ops.library_linear, ops.scaled_linear, ops.library_scaled_linear)
NO_ADAPTERS = "PyTorch's fused matmuls take no adapter"


def _matmul_arguments(graph: fx.Graph, matmul: fx.Node) -> dict[str, Any]:
    """Return a matmul's arguments, with all that `scaled_linear` has.

    The library's matmul has no borders and may add in any order, so it gets one chain over all of K.
    """
    args = {"scales": None, "dtype": None} | arguments(matmul)
    if "borders" not in args:
        args["borders"] = [0, graph.call_method("size", (args["weight"], 1))]
    return args


def _splits_tokens(collective: fx.Node) -> bool:
    """Say whether a collective's result has a dimension of tokens besides its columns."""
    return example(collective) is None or example(collective).dim() > 1


def _drops_adapter(matmul: fx.Node, op: Any) -> bool:
    """Say whether a matmul has an adapter that the fused `op` does not take."""
    is_pytorchs = op in (ops.pytorch_all_gather_matmul, ops.pytorch_matmul_reduce_scatter)
    return is_pytorchs and arguments(matmul).get("lora_h") is not None


def _fuse_scatter(graph: fx.Graph, scatter: fx.Node, op: Any) -> str:
    """Fuse a reduce-scatter with the matmul before it. Return "", or the reason why that cannot be done."""
    args = arguments(scatter)
    matmul = args["x"]
    if our_op(matmul) not in MATMULS or not _splits_tokens(scatter):
        return "no samesum matmul of tokens comes before it"
    if _drops_adapter(matmul, op):
        return NO_ADAPTERS
    # A node that only counts the product's tokens can count those of the matmul's input.
    token_counts = [user for user in matmul.users if user.target == "size" and user.args[1:] == (-2,)]
    if len(matmul.users) > 1 + len(token_counts):
        return "the partial has another user"
    if not undisturbed(matmul, scatter):
        return DISTURBED
    x = arguments(matmul)["x"]
    for token_count in token_counts:
        token_count.replace_input_with(matmul, x)
    with graph.inserting_before(scatter):
        fused = add_call(graph, op, _matmul_arguments(graph, matmul), args)
    replace(scatter, fused)
    graph.erase_node(matmul)
    return ""


def _fuse_gather(graph: fx.Graph, gather: fx.Node, op: Any, *, overlap: bool = True) -> str:
    """Fuse an all-gather with the matmul after it. Return "", or the reason why that cannot be done.

    The gather's other users get the gathered rows from the fused op.
    """
    args = arguments(gather)
    matmul = min(users_but_adapters(gather), default=gather)  # nodes compare by their place in the graph
    if our_op(matmul) not in MATMULS or [name for name, arg in arguments(matmul).items() if arg is gather] != ["x"]:
        return "its first user is no samesum matmul"
    if not _splits_tokens(gather):
        return "it has no dimension of tokens"
    if _drops_adapter(matmul, op):
        return NO_ADAPTERS
    if not undisturbed(gather, matmul):
        return DISTURBED
    shrink_first(graph, gather)
    # The matmul's all-reduce of its input's gradient, and the gather's choice of rows, become a reduce-scatter.
    output_group = arguments(matmul).get("output_group")
    gradient_order = LEAF_ORDER if output_group == args["group"] else None
    if arguments(matmul).get("output_cuts") and not output_group:  # this rank has all of its leaves
        gradient_order = WHOLE_ON_EACH_RANK
    with graph.inserting_before(matmul):
        options = {"keep": len(gather.users) > 1, "overlap": overlap, "order": gradient_order}
        fused = add_call(graph, op, args, _matmul_arguments(graph, matmul), **options)
        product = item(graph, fused, 0)
        gathered = item(graph, fused, 1)
    replace(matmul, product)
    replace(gather, gathered)
    return ""


def async_tp(graph: fx.Graph, provider: str) -> PassReport:
    """Apply the pass to `graph` in place. With the provider "pytorch", the fused ops are PyTorch's and not ours."""
    report = PassReport(ASYNC_TP)
    if provider == "pytorch":
        scatter_op, gather_op = ops.pytorch_matmul_reduce_scatter, ops.pytorch_all_gather_matmul
    else:
        scatter_op, gather_op = ops.matmul_reduce_scatter, ops.all_gather_matmul
    for collective, fuse, op in (
        (ops.reduce_scatter, _fuse_scatter, scatter_op),
        (ops.all_gather, _fuse_gather, gather_op),
    ):
        for node in calls(graph, collective):
            if reason := fuse(graph, node, op):
                report.leave(node, reason)
            else:
                report.sites += 1
    return report


def gather_in_matmuls(graph: fx.Graph) -> None:
    """Join each all-gather to the matmul after it, without overlapping them.

    This is for training under SP alone. The matmul then saves only this rank's rows for the backward pass.
    """
    for gather in calls(graph, ops.all_gather):
        _fuse_gather(graph, gather, ops.all_gather_matmul, overlap=False)
