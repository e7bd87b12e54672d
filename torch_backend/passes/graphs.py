"""What the passes share: finding our ops in a graph, and replacing them."""

import inspect
import operator
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

from torch import fx
from torch._ops import OpOverload, OpOverloadPacket

from samesum.core.numerics.orders import as_order
from samesum.torch_backend import ops
from samesum.torch_backend.ops.library import FORWARD_ARGUMENT_COUNTS

ALL_REDUCES = (ops.all_reduce, ops.library_all_reduce)
_FUNCTIONAL_MODULES = ("builtins", "math", "torch", "torch._C._nn", "torch.functional", "torch.nn.functional")
_IN_PLACE_OPERATORS = {operator.setitem} | {
    function for name, function in vars(operator).items() if name[0] == "i" and hasattr(operator, f"__{name[1:]}__")
}


@dataclass
class PassReport:
    """Says what a pass did to a graph.

    `sites` counts the places that it rewrote. `left` has a line for each place that it left, with the reason.
    """

    name: str
    sites: int = 0
    left: list[str] = field(default_factory=list)

    def leave(self, node: fx.Node, reason: str) -> None:
        self.left.append(f"{node.name}: {reason}")


def our_op(node: Any) -> OpOverload | None:
    """Return the samesum op that a node calls, or None for anything else."""
    target = node.target if isinstance(node, fx.Node) else None
    op = getattr(target, "default", None) if isinstance(target, OpOverloadPacket) else target
    return op if isinstance(op, OpOverload) and op.namespace == "samesum" else None


def calls(graph: fx.Graph, *targets: OpOverload) -> list[fx.Node]:
    """Return the nodes that call any of these ops, in the graph's order."""
    return [node for node in graph.nodes if our_op(node) in targets]


def arguments(node: fx.Node) -> dict[str, Any]:
    """Return all arguments of a call of our op, defaults too, by their names in its schema.

    The library's all-reduce may add in any order, so it is given the order `rank`.
    """
    op = our_op(node)
    assert op is not None
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
    args = defaults | dict(zip(defaults, node.args, strict=False)) | node.kwargs
    return args | {"order": "rank"} if op is ops.library_all_reduce else args


def add_call(graph: fx.Graph, op: Any, *sources: Mapping[str, Any], **args: Any) -> fx.Node:
    """Add a call of `op`. It takes each argument by name: from `args`, or else the first of `sources` that has it."""
    by_name = ChainMap(args, *sources)  # type: ignore[arg-type]
    values = [
        by_name.get(argument.name, argument.default_value) if argument.has_default_value() else by_name[argument.name]
        for argument in op._schema.arguments
    ]
    return graph.call_function(op, tuple(values))


def shorten_calls(graph: fx.Graph) -> None:
    """Make our ops' calls cheap for the dispatcher to parse, in a graph that needs no backward pass.

    The arguments go by position, without those for the backward pass, and without the last ones if they are defaults.
    """
    for node in graph.nodes:
        if (op := our_op(node)) and op in FORWARD_ARGUMENT_COUNTS:
            by_name = arguments(node)
            passed = list(op._schema.arguments[: FORWARD_ARGUMENT_COUNTS[op]])
            while passed[-1].has_default_value() and by_name[passed[-1].name] == passed[-1].default_value:
                passed.pop()
            node.args = tuple(by_name[argument.name] for argument in passed)
            node.kwargs = {}


def split_of(node: fx.Node) -> dict[str, Any]:
    """Return the group over which a gather, a scatter or `own_rows` splits the tokens, and their dimension."""
    args = arguments(node)
    return {"group": args["group"], "dim": args["dim"]}


def example(node: fx.Node) -> Any:
    """Return the fake tensor that torch.compile traced a node with.

    The graph of our own model has none, and all its values are [T width].
    """
    return node.meta.get("example_value")


def item(graph: fx.Graph, node: fx.Node, index: int) -> fx.Node:
    """Add a node for `node[index]`."""
    return graph.call_function(operator.getitem, (node, index))


def items(node: fx.Node, index: int) -> list[fx.Node]:
    """Return the existing nodes for `node[index]`."""
    return [user for user in node.users if user.target is operator.getitem and user.args[1] == index]


def replace(old: fx.Node, new: fx.Node) -> None:
    """Make all users of `old` read `new`, and erase `old`."""
    new.meta = old.meta | new.meta
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def _may_write(node: fx.Node) -> bool:
    """Say whether a node might change a tensor in place, even through a view. An unknown function might."""
    if node.op in ("get_attr", "placeholder") or our_op(node):
        return False
    if node.op == "call_module" or "out" in node.kwargs:
        return True
    target = node.target
    module = getattr(target, "__module__", None)
    if isinstance(target, OpOverload):
        return target._schema.is_mutable
    if module == "_operator":
        return target in _IN_PLACE_OPERATORS
    name = target if isinstance(target, str) else target.__name__
    takes_inplace = isinstance(target, FunctionType) and "inplace" in inspect.signature(target).parameters
    is_known = node.op == "call_method" or module in _FUNCTIONAL_MODULES
    return name.endswith("_") or takes_inplace or not is_known


def undisturbed(first: fx.Node, last: fx.Node) -> bool:
    """Say whether `first` would read the same values if it were moved down to `last`."""
    node = first.next
    while node is not last and not _may_write(node):
        node = node.next
    return node is last


DISTURBED = "an op that may write to its input stands between it and its user"


def sole_quantize(value: fx.Node) -> fx.Node | None:
    """Return the `quantize` that is the only user of `value`, if it can swap places with what comes between."""
    if len(value.users) != 1:
        return None
    [user] = value.users
    return user if our_op(user) is ops.quantize and undisturbed(value, user) else None


class Norm(NamedTuple):
    """A call of `norm` or `add_norm`."""

    node: fx.Node
    x: fx.Node
    residual: fx.Node | None
    weight: fx.Node
    eps: Any

    @classmethod
    def reading(cls, value: fx.Node) -> "Norm | None":
        """Return the first norm that reads `value`, as its input or as its residual but not as both.

        The sum is the same either way round, so `value` always becomes `x`.
        """
        for user in sorted(value.users):
            if our_op(user) in (ops.norm, ops.add_norm):
                args = arguments(user)
                is_input = args["x"] is value
                is_residual = args.get("residual") is value
                if is_input != is_residual:
                    other_term = args.get("residual") if is_input else args["x"]
                    return cls(user, value, other_term, args["weight"], args["eps"])
        return None

    def replace_results(self, normed: fx.Node, sums: fx.Node | None) -> None:
        """Make the norm's users read `normed` and `sums` in place of its results, and erase it."""
        if self.residual is None:
            replace(self.node, normed)
            return
        assert sums is not None
        for index, new in enumerate((normed, sums)):
            for old in items(self.node, index):
                replace(old, new)
        if self.node.users:  # the pair is used as a whole
            self.node.replace_all_uses_with(self.node.graph.call_function(tuple, ([normed, sums],)))
        self.node.graph.erase_node(self.node)


def all_reduces_before_norms(graph: fx.Graph, report: PassReport) -> Iterator[tuple[fx.Node, Norm]]:
    """Yield each all-reduce that SP or the fusion may take, with its norm.

    The others go into the report. The caller may change the graph between two results.
    """
    for node in calls(graph, *ALL_REDUCES):
        order = as_order(arguments(node)["order"])
        norm = Norm.reading(node)
        if not norm:
            report.leave(node, "no samesum norm reads it")
        elif not order.is_uniform:
            report.leave(node, f"order {order} follows an element's place in the message, so the bits would change")
        elif example(node) is not None and example(node).dim() < 2:
            report.leave(node, "it has no dimension of tokens")
        else:
            yield node, norm
