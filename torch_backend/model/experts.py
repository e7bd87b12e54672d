"""A mixture of experts. An expert is never split: a rank holds the experts of its leaves."""

from torch import Tensor, nn

from samesum.core.model import tensors
from samesum.core.model.config import Experts
from samesum.core.model.shards import cut_points, expert_borders, owned_leaves
from samesum.core.numerics.constants import LEAVES
from samesum.core.serving.settings import Settings
from samesum.torch_backend import ops
from samesum.torch_backend.model.linear import Linear
from samesum.torch_backend.model.weights import ShardReader
from samesum.torch_backend.ranks.group import Group


class GroupedLinear(Linear):
    def rows_read(self, x: Tensor, *bounds: Tensor) -> Tensor:
        return x[: bounds[0][-1]]

    def forward(self, x: Tensor, bounds: Tensor) -> Tensor:  # type: ignore[override]
        """`x` is `quantized`, and sorted by expert."""
        return ops.grouped_linear(x, bounds, self.weight, self.scales, self.dtype)


class Mixture(nn.Module):
    """Spread over the TP ranks, which all hold every token, or with expert parallelism over all of `group`."""

    def __init__(self, reader: ShardReader, layer: int, shape: Experts, settings: Settings, group: Group) -> None:
        super().__init__()
        self.dispatches = settings.enable_expert_parallel and group.size > 1
        self.group, self.shape, self.scale = (
            group if self.dispatches else group.replica,
            shape,
            reader.config.residual_scale,
        )
        leaves = owned_leaves(self.group.size, self.group.rank)
        self.leaf_borders = list(cut_points(shape.count, 1, LEAVES)[leaves.start : leaves.stop + 1])
        self.rank_borders = list(expert_borders(shape.count, self.group.size))
        self.ids = range(self.leaf_borders[0], self.leaf_borders[-1])
        held = self.ids or range(1)  # a rank with no expert still needs the projections' shapes and static scales
        self.router = nn.Buffer(reader.read(tensors.layer_prefix(layer) + tensors.ROUTER))
        self.gate_up = GroupedLinear(reader.experts(layer, held, ("gate", "up")), settings)
        self.down = GroupedLinear(reader.experts(layer, held, ("down",)), settings)

    def _route(self, x: Tensor, real: Tensor) -> Tensor:
        return ops.route(ops.logits(x, self.router), real, self.shape.chosen, self.shape.normalised, self.scale)

    def _own_experts(self, x: Tensor, routes: Tensor) -> Tensor:
        sorting = ops.sort_pairs(routes, self.ids.start, len(self.ids))
        places, bounds = sorting[0], sorting[1]
        rows = ops.spread(x, places, min(self.shape.chosen, len(self.ids)))
        outputs = self.down(self.down.quantized(ops.swiglu(self.gate_up(rows, bounds))), bounds)
        return ops.sum_experts(outputs, places, routes, self.leaf_borders)

    def forward(self, x: Tensor, slots: Tensor) -> Tensor:
        """[T D] -> partial [T D], summed over this rank's experts only"""
        return self._own_experts(self.gate_up.quantized(x), self._route(x, slots + 1))

    def dispatched(self, x: Tensor, slots: Tensor, capacity: int) -> Tensor:
        """[T D] -> [T D]. Each TP rank sends its share of the tokens, at most `capacity`."""
        replica, everyone = self.group.replica, (self.rank_borders, self.group.channel.name)
        rows, real = slots.size(0), slots + 1
        if replica.size > 1:
            x, real = ops.own_rows(x, replica.channel.name, -2), ops.own_rows(real, replica.channel.name, 0)
        routes = self._route(x, real)
        arrived = ops.dispatch(self.gate_up.quantized(x), routes, capacity, *everyone)
        own = ops.combine(self._own_experts(arrived[0], arrived[1]), arrived[1], routes, *everyone)
        return ops.all_gather(own, rows, replica.channel.name, -2) if replica.size > 1 else own
