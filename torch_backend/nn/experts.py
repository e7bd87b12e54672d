"""A mixture of experts. An expert is never split: a rank holds the experts of its leaves."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from samesum.core.errors import require_positive, require_positive_number
from samesum.core.model.shards import cut_points, expert_borders, owned_leaves
from samesum.core.model.spec import ExpertsSpec, require_expert_ranks, require_part
from samesum.core.model.tensors import shared_expert_name
from samesum.core.numerics.fp8 import TENSOR
from samesum.torch_backend import ops
from samesum.torch_backend.nn.batch import Batch, require_batch
from samesum.torch_backend.nn.layer import Layer
from samesum.torch_backend.nn.layout import Layout
from samesum.torch_backend.nn.linear import Linear, ProjectionShard, quantized, takes_packed_rows
from samesum.torch_backend.nn.lora import Lora
from samesum.torch_backend.nn.mlp import GATE_AND_UP, Mlp, activated
from samesum.torch_backend.ops.collectives.all_reduce import LEAF_ORDER
from samesum.torch_backend.ops.gradients import refuse_gradient


class AdapterInputs(NamedTuple):
    """What the experts' adapters read, with a row for each row of the matmul."""

    x: Tensor  # from before any quantising
    slots: Tensor | None  # None if the rows do not choose


class GroupedLinear(Linear):
    """The projections `names` of each of the experts `ids`, one below the other."""

    def __init__(
        self, ids: range, names: Sequence[str], inputs: int, outputs: int, *, bias: bool, layout: Layout
    ) -> None:
        projections = [
            ProjectionShard(f"experts.{expert}.{name}", outputs, range(outputs)) for expert in ids for name in names
        ]
        super().__init__(projections, inputs, (0, inputs), bias=bias, layout=layout)
        self._projections_per_expert = len(names)

    def forward(self, x: Tensor, bounds: Tensor, adapter_inputs: AdapterInputs, **origin: object) -> Tensor:  # type: ignore[override]
        """Multiply rows that are `quantized` and sorted by expert.

        `origin` has the keywords by which `ops.grouped_linear` makes x again in the backward pass.
        """
        lora = {}
        if self.lora is not None:
            unquantized, slots = adapter_inputs
            cuts = self._projection_cuts[: self._projections_per_expert + 1]
            lora = self.lora.keywords(unquantized, slots, borders=self.borders, cuts=cuts, bounds=bounds)
        return ops.grouped_linear(
            x,
            bounds,
            self.weight,
            scales=self.scales,
            dtype=self.layout.dtype,
            bias=self.bias,
            projections=self._projections_per_expert,
            **origin,
            **lora,
        )


class Router(Layer):
    """Chooses each token's experts. Every rank holds it whole. `scale` multiplies the experts' weights."""

    def __init__(self, width: int, spec: ExpertsSpec, scale: float, layout: Layout) -> None:
        super().__init__(layout)
        router = spec.router
        self.spec = spec
        self.scale = spec.weight_scale(scale)
        self._has_wide_weight = router.float32 and layout.dtype != torch.float32
        self.weight = layout.parameter(spec.count, width, dtype=torch.float32 if router.float32 else None)
        self.bias = layout.parameter(spec.count) if spec.bias else None
        self.e_score_correction_bias = layout.parameter(spec.count, dtype=torch.float32) if router.sigmoid else None
        self.width = width
        self.lora: Lora | None = None  # as a linear layer's

    def forward(self, x: Tensor, real: Tensor, adapter_slots: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Return the routes of the rows [T D], and if autograd records the call, their weights for it to follow.

        A row where `real` is 0 goes to no expert.
        """
        spec = self.spec
        lora = {}
        if self.lora is not None:
            lora = self.lora.keywords(x, adapter_slots, borders=[0, self.width], cuts=[0, spec.count])
        if self._has_wide_weight:
            logits = ops.wide_logits(x, self.weight, **lora)
        else:
            logits = ops.logits(x, self.weight, self.bias, **lora)
        rule = {
            "normalised": spec.normalised,
            "scale": self.scale,
            "bias": self.e_score_correction_bias,
            "groups": spec.router.groups,
            "chosen_groups": spec.router.chosen_groups,
        }
        routes = ops.route(logits, real, chosen=spec.chosen, **rule)
        if not self._is_differentiated(logits):  # they also show a weight that is computed, and so is no parameter
            return routes, None
        return routes, ops.route_weights(routes, logits=logits, **rule, group=self.layout.peers)


class SharedGate(Layer):
    """Projects each token to the logit of its shared expert's gate. Every rank holds it whole, and never in FP8."""

    def __init__(self, width: int, layout: Layout) -> None:
        super().__init__(layout)
        self.weight = layout.parameter(1, width)
        self.width = width
        self.lora: Lora | None = None  # as a linear layer's

    def forward(self, x: Tensor, adapter_slots: Tensor | None = None) -> Tensor:
        """Return the fp32 logits [T 1] of the rows [T D]."""
        lora = {}
        if self.lora is not None:
            lora = self.lora.keywords(x, adapter_slots, borders=[0, self.width], cuts=[0, 1])
        return ops.logits(x, self.weight, **lora)


class Experts(Layer):
    """Experts that are spread over the TP ranks, or with expert parallelism over the whole group.

    This rank holds the experts `ids`. A shared expert is an `Mlp` over the TP ranks. `output_scale` multiplies the
    router's weights, and is that `Mlp`'s.
    """

    def __init__(
        self, width: int, spec: ExpertsSpec, *, output_scale: float = 1.0, layout: Layout | None = None
    ) -> None:
        super().__init__(layout)
        layout = self.layout
        self.spec = require_part("the spec", spec, ExpertsSpec)
        self.width = require_positive("the width", width)
        owners = layout.group if layout.dispatches and layout.group else layout
        require_expert_ranks(spec, owners.size)
        leaves = owned_leaves(owners.size, owners.rank, spec.leaves)
        self._leaf_borders = list(cut_points(spec.count, 1, spec.leaves)[leaves.start : leaves.stop + 1])
        self._owner_borders = list(expert_borders(spec.count, owners.size, spec.leaves))
        self._owner_group = layout.group.channel.name if layout.group else ""
        self.ids = range(self._leaf_borders[0], self._leaf_borders[-1])
        self._spans_replicas = owners.size > layout.size
        self.owners: nn.Module | None = None  # in a trainer's copy, it runs experts that span the replicas

        held = self.ids or range(1)  # a rank with no expert still needs the projections' shapes and static scales
        self.gate = Router(width, spec, require_positive_number("output_scale", output_scale), layout)
        self.gate_up_proj = GroupedLinear(held, GATE_AND_UP, width, spec.width, bias=spec.bias, layout=layout)
        self.down_proj = GroupedLinear(held, ["down_proj"], spec.width, width, bias=spec.bias, layout=layout)
        self.shared_name = shared_expert_name(spec).removeprefix("mlp.")
        shared = Mlp(width, spec.shared, output_scale=output_scale, layout=layout) if spec.shared else None
        setattr(self, self.shared_name, shared)
        self.shared_expert_gate = SharedGate(width, layout) if spec.shared_gate else None

    @property
    def shared(self) -> Mlp | None:
        """The shared expert, if there is one. Its module is called `shared_name`, as in a checkpoint."""
        return getattr(self, self.shared_name)

    def forward(self, x: Tensor, batch: Batch | None = None) -> Tensor:
        """Transform each row of [T D], into [T D] on every rank. Expert parallelism needs the `batch`."""
        layout = self.layout
        self._require_rows(x, self.width, flat=True)
        if layout.checked and (batch is not None or layout.dispatches):
            require_batch(batch, x)
        real = x.new_ones(x.shape[0], dtype=torch.int64) if batch is None else batch.slots + 1
        adapter_slots = None if batch is None else batch.adapter_slots
        shared = None if self.shared is None else self.shared(x, adapter_slots)
        gate_logits = None
        if self.shared_expert_gate is not None:
            if self._is_differentiated(x):
                # With a view of its own, x gets the sum of the gate's and the routed part's gradients as one term.
                x = x.view_as(x)
            gate_logits = self.shared_expert_gate(x, adapter_slots)
        # Within one replica, the TP ranks hold the same experts with expert parallelism as without.
        dispatches = layout.dispatches and (self._spans_replicas or not self._is_differentiated(x))
        if self.owners is not None:
            x = x.view_as(x)  # as in `_on_every_token`
            result = self.owners(x, *self.gate(x, real, adapter_slots))
        elif batch is not None and dispatches:
            result = self._dispatched(x, real, batch.adapter_slots, batch.capacity)
        else:
            result = self._on_every_token(x, real, adapter_slots)
        if gate_logits is not None:
            result = ops.gated_plus(result, shared, gate_logits)
        elif shared is not None:
            result = ops.plus(result, shared)
        if self._is_differentiated(x) and dispatches and self.owners is None:
            return refuse_gradient(result, [x, *self.parameters()], "Experts with expert parallelism over replicas")
        if self._is_differentiated(x) and self.gate_up_proj.scheme == TENSOR:
            return refuse_gradient(result, [x, *self.parameters()], f"Experts in {TENSOR}")
        return result

    @property
    def _experts_read_slots(self) -> bool:
        """Whether the routed experts have adapters that each row chooses among."""
        return any(layer.lora is not None and layer.lora.by_row for layer in (self.gate_up_proj, self.down_proj))

    def _sorted_inputs(self, inputs: AdapterInputs, rows: Tensor, places: Tensor, rows_per_token: int) -> AdapterInputs:
        """Sort by expert what the adapters read of each token. `rows` are the tokens that are sorted already."""
        x = rows
        if self.gate_up_proj.lora is not None and takes_packed_rows(self.gate_up_proj, inputs.x):
            x = ops.spread(inputs.x, places, rows_per_token)
        if not self._experts_read_slots:
            return AdapterInputs(x, None)
        assert inputs.slots is not None
        return AdapterInputs(x, ops.spread(inputs.slots[:, None], places, rows_per_token)[:, 0])

    def _local_experts(
        self, x: Tensor, routes: Tensor, adapter_inputs: AdapterInputs, weights: Tensor | None = None
    ) -> Tensor:
        """Run this rank's experts on `quantized` rows, and return the partial [T D].

        `weights` is the router's second result. With it, the call has a backward pass.
        """
        borders = self._leaf_borders
        count = borders[-1] - borders[0]
        sorting = ops.sort_pairs(routes, first=borders[0], count=count)
        places, bounds = sorting[0], sorting[1]  # a traced value cannot be unpacked
        rows_per_token = min(self.spec.chosen, count)
        peers = "" if self._spans_replicas else self.layout.peers  # across replicas, `combine` adds the gradients
        rows = ops.spread(x, places, rows_per_token, routes=routes, borders=borders, group=peers)
        sorted_inputs = self._sorted_inputs(adapter_inputs, rows, places, rows_per_token)

        # The sorted rows take many times the memory of x, so the backward pass makes them again.
        activation = self.spec.activation
        gate_up = self.gate_up_proj(
            rows, bounds, sorted_inputs, source=None if weights is None else x.detach(), places=places
        )
        hidden = activated(gate_up, activation)
        outputs = self.down_proj(
            quantized(self.down_proj, hidden),
            bounds,
            AdapterInputs(hidden, sorted_inputs.slots),
            source=None if weights is None else gate_up.detach(),
            activation=activation.kind,
            alpha=activation.alpha,
            limit=activation.limit,
        )
        return ops.sum_experts(outputs, places, routes, borders, weights=weights)

    def _on_every_token(self, x: Tensor, real: Tensor, adapter_slots: Tensor | None) -> Tensor:
        """Run the routed experts where all TP ranks hold every token."""
        if self._is_differentiated(x):
            # With a view of its own, x gets the sum of the router's and the experts' gradients as one term.
            x = x.view_as(x)
        rows = quantized(self.gate_up_proj, x)
        routes, weights = self.gate(x, real, adapter_slots)
        partial = self._local_experts(rows, routes, AdapterInputs(x, adapter_slots), weights)
        return self.layout.all_reduce(partial, LEAF_ORDER)  # in `batch` mode too, as DP changes who owns an expert

    def _dispatched(self, x: Tensor, real: Tensor, adapter_slots: Tensor, capacity: int) -> Tensor:
        """Run the routed experts on their owners. Each TP rank sends its share of the tokens, at most `capacity`."""
        layout = self.layout
        tokens = real.size(0)
        if layout.size > 1:
            x = ops.own_rows(x, group=layout.channel, dim=-2)
            real = ops.own_rows(real, group=layout.channel, dim=0)
            if self._experts_read_slots or self.gate.lora is not None:
                adapter_slots = ops.own_rows(adapter_slots, group=layout.channel, dim=0)
        routes, _ = self.gate(x, real, adapter_slots)
        result = self.on_owners(x, routes, adapter_slots, capacity)
        return ops.all_gather(result, rows=tokens, group=layout.channel, dim=-2) if layout.size > 1 else result

    @property
    def owner_keywords(self) -> dict[str, Any]:
        """The keywords that tell `ops.dispatch` and `ops.combine` which rank owns an expert."""
        return {"borders": self._owner_borders, "group": self._owner_group}

    def differentiable_partial(self, x: Tensor, routes: Tensor, weights: Tensor) -> Tensor:
        """Run this rank's experts on rows [T D] that have arrived, with a backward pass to x and the `weights`."""
        return self._local_experts(quantized(self.gate_up_proj, x), routes, AdapterInputs(x, None), weights)

    def on_owners(self, x: Tensor, routes: Tensor, adapter_slots: Tensor | None, capacity: int) -> Tensor:
        """Send this rank's rows [T/r D] to their experts' owners, and return the sum of the outputs [T/r D]."""
        owners = self.owner_keywords

        # An adapter reads the rows from before quantising, so with one they are quantised where they arrive.
        is_adapted = self.gate_up_proj.lora is not None
        arrivals = ops.dispatch(x if is_adapted else quantized(self.gate_up_proj, x), routes, capacity, **owners)
        arrived_rows, arrived_routes = arrivals[0], arrivals[1]
        arrived_slots = None
        if self._experts_read_slots:  # a row arrives at its sender's place in a gather of `capacity` rows
            assert adapter_slots is not None
            padded_slots = pad(adapter_slots, (0, capacity - adapter_slots.size(0)))
            arrived_slots = ops.all_gather(padded_slots, rows=None, group=self._owner_group, dim=0)
        rows = quantized(self.gate_up_proj, arrived_rows) if is_adapted else arrived_rows
        partial = self._local_experts(rows, arrived_routes, AdapterInputs(arrived_rows, arrived_slots))
        return ops.combine(partial, arrived_routes, routes, **owners)
