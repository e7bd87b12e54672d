"""A mixture of experts. An expert is never split: a rank holds the experts of its leaves."""

import torch
from torch import Tensor

from samesum.core.errors import require_positive, require_positive_number
from samesum.core.model.shards import cut_points, expert_borders, owned_leaves
from samesum.core.model.spec import ExpertsSpec, require_expert_ranks, require_part
from samesum.torch_backend import ops
from samesum.torch_backend.nn.batch import Batch, require_batch
from samesum.torch_backend.nn.differentiable import routed_arguments
from samesum.torch_backend.nn.layout import Layer, Layout, require_rows
from samesum.torch_backend.nn.linear import Linear, Part, quantized
from samesum.torch_backend.nn.mlp import Mlp, activated
from samesum.torch_backend.ops.gradients import tie


class GroupedLinear(Linear):
    def __init__(
        self, ids: range, names: tuple[str, ...], inputs: int, outputs: int, bias: bool, layout: Layout
    ) -> None:
        parts = [Part(f"experts.{expert}.{name}", outputs, range(outputs)) for expert in ids for name in names]
        super().__init__(parts, inputs, (0, inputs), bias=bias, layout=layout)

    def forward(self, x: Tensor, bounds: Tensor) -> Tensor:  # type: ignore[override]
        """`x` is `quantized`, and sorted by expert."""
        return ops.grouped_linear(x, bounds, self.weight, self.scales, self.layout.dtype, self.bias)


class Router(Layer):
    def __init__(self, width: int, spec: ExpertsSpec, scale: float, layout: Layout) -> None:
        super().__init__(layout)
        self.spec, self.scale, router = spec, spec.weight_scale(scale), spec.router
        self._is_wide = router.float32 and layout.dtype != torch.float32
        self.weight = layout.parameter(spec.count, width, dtype=torch.float32 if router.float32 else None)
        self.bias = layout.parameter(spec.count) if spec.bias else None
        self.e_score_correction_bias = layout.parameter(spec.count, dtype=torch.float32) if router.sigmoid else None

    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        spec, groups = self.spec, (self.spec.router.groups, self.spec.router.chosen_groups)
        logits = ops.wide_logits(x, self.weight) if self._is_wide else ops.logits(x, self.weight, self.bias)
        return ops.route(logits, real, spec.chosen, spec.normalised, self.scale, self.e_score_correction_bias, *groups)


class Experts(Layer):
    """Spread over the TP ranks, which all hold every token, or with expert parallelism over the whole group.

    This rank holds the experts `ids`. A shared expert is an `Mlp` over the TP ranks. `output_scale` multiplies the
    router's weights, and is that `Mlp`'s.
    """

    def __init__(
        self, width: int, spec: ExpertsSpec, *, output_scale: float = 1.0, layout: Layout | None = None
    ) -> None:
        super().__init__(layout)
        self.spec, layout, width = (
            require_part("the spec", spec, ExpertsSpec),
            self.layout,
            require_positive("the width", width),
        )
        group = layout.group if layout.dispatches else None
        rank, ranks = (group.rank, group.size) if group else (layout.rank, layout.size)
        require_expert_ranks(spec, ranks)
        leaves = owned_leaves(ranks, rank, spec.leaves)
        self.leaf_borders = list(cut_points(spec.count, 1, spec.leaves)[leaves.start : leaves.stop + 1])
        self._owners = (list(expert_borders(spec.count, ranks, spec.leaves)), group.channel.name) if group else ()
        self.ids = range(self.leaf_borders[0], self.leaf_borders[-1])
        self._first, self._count = self.ids.start, len(self.ids)
        held = self.ids or range(1)  # a rank with no expert still needs the projections' shapes and static scales
        self.gate = Router(width, spec, require_positive_number("output_scale", output_scale), layout)
        self.gate_up_proj = GroupedLinear(held, ("gate_proj", "up_proj"), width, spec.width, spec.bias, layout)
        self.down_proj = GroupedLinear(held, ("down_proj",), spec.width, width, spec.bias, layout)
        self.shared_experts = Mlp(width, spec.shared, output_scale=output_scale, layout=layout) if spec.shared else None

    def forward(self, x: Tensor, batch: Batch | None = None) -> Tensor:
        """[T D] -> [T D], on every rank. Expert parallelism needs the `batch`."""
        layout = self.layout
        require_rows(self, x, self.gate_up_proj.width, flat=True)
        if layout.checked and (batch is not None or layout.dispatches):
            require_batch(batch, x)
        real = x.new_ones(x.shape[0], dtype=torch.int64) if batch is None else batch.slots + 1
        shared = None if self.shared_experts is None else self.shared_experts(x)
        is_differentiated = self._is_differentiated(x)
        refusal = "with expert parallelism" if layout.dispatches else "in FP8" if self.gate_up_proj.scheme else ""
        if batch is not None and layout.dispatches:
            mixed = self._dispatched(x, real, batch.capacity)
        else:
            if is_differentiated and not refusal:
                how = (self.spec, self.gate.scale, self.leaf_borders, layout.peers)
                partial = ops.routed_experts(*routed_arguments(x, self.weights, real, *how))[0]
            else:
                partial = self._own_experts(quantized(self.gate_up_proj, x), self.gate(x, real))
            mixed = layout.all_reduce(partial, "pairwise-narrow")  # in `batch` mode too: DP changes who owns an expert
        if shared is not None:
            mixed = ops.plus(mixed, shared)
        return tie(mixed, [x, *self.parameters()], f"Experts {refusal}") if is_differentiated and refusal else mixed

    @property
    def weights(self) -> list[Tensor | None]:
        pairs = [(layer.weight, layer.bias) for layer in (self.gate, self.gate_up_proj, self.down_proj)]
        return [*(x for pair in pairs for x in pair), self.gate.e_score_correction_bias]

    def _own_experts(self, x: Tensor, routes: Tensor) -> Tensor:
        sorting = ops.sort_pairs(routes, self._first, self._count)
        places, bounds = sorting[0], sorting[1]
        rows = ops.spread(x, places, min(self.spec.chosen, self._count))
        hidden = activated(self.gate_up_proj(rows, bounds), self.spec.activation)
        return ops.sum_experts(
            self.down_proj(quantized(self.down_proj, hidden), bounds), places, routes, self.leaf_borders
        )

    def _dispatched(self, x: Tensor, real: Tensor, capacity: int) -> Tensor:
        """Each TP rank sends its share of the tokens, at most `capacity`."""
        layout, rows = self.layout, real.size(0)
        if layout.size > 1:
            x, real = ops.own_rows(x, layout.channel, -2), ops.own_rows(real, layout.channel, 0)
        routes = self.gate(x, real)
        arrived = ops.dispatch(quantized(self.gate_up_proj, x), routes, capacity, *self._owners)
        own = ops.combine(self._own_experts(arrived[0], arrived[1]), arrived[1], routes, *self._owners)
        return ops.all_gather(own, rows, layout.channel, -2) if layout.size > 1 else own
