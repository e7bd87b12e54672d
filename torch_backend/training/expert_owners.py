"""Trains experts that are spread over all replicas: tokens and their gradients travel, and an expert's state stays.

The forward pass is the sampler's, and keeps nothing on the owners. Their buffers have room for the worst routing of a
whole round, which would be too much to keep for every layer. So the backward pass dispatches the tokens again, with
their gradients. An owner then takes the packs in turn, runs its experts forward and backward on one pack's tokens, and
adds their gradients to the sums. That is the sum that one rank gives. `combine` brings the tokens' gradients back.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from samesum.core.numerics.formats import ceil_div
from samesum.torch_backend import ops
from samesum.torch_backend.kernels import launcher
from samesum.torch_backend.nn import CausalLM
from samesum.torch_backend.nn.experts import Experts
from samesum.torch_backend.nn.lora import with_adapters
from samesum.torch_backend.training.slots import Slot

CAPACITY_UNIT = 8  # in rows. It keeps each pack's part of the arrivals aligned to 16 bytes.

AddGradient = Callable[[Slot, Tensor | None], None]  # adds one pack's gradient of a slot's weight to its sum


@dataclass
class RoundPlan:
    """What the owners must know of the current round. The learner sets it, and all layers share it.

    Attributes:
        capacity: The most rows that any rank dispatches.
        senders: The replica of each of the round's packs, in the order of the packs.
    """

    capacity: int = 0
    senders: Sequence[int] = ()

    def start(self, rows_by_pack: Sequence[int], first_replica: int, *, tp: int, dp: int) -> None:
        """Describe a round whose packs have so many rows, and go to the replicas from `first_replica` on."""
        self.capacity = ceil_div(max(rows_by_pack), tp * CAPACITY_UNIT) * CAPACITY_UNIT
        self.senders = [(first_replica + index) % dp for index in range(len(rows_by_pack))]


class _InputGradients(NamedTuple):
    """The gradients of the routed experts' inputs, for some tokens."""

    x: Tensor  # [T D]
    weights: Tensor  # fp32 [T k], of the router's weights


class ExpertOwners(nn.Module):
    """Runs one layer's routed experts on their owners, under autograd. A trace takes it as one node.

    The experts' own gradients do not come out of autograd, which would add the packs' before they reach the sums.

    Args:
        experts: The layer.
        slots: Those of this rank's experts in it, as far as they are trained.
        plan: The current round.
        add_gradient: Gets each slot's gradient for each pack, in the order of the packs.
    """

    _experts: Experts

    def __init__(self, experts: Experts, slots: Sequence[Slot], plan: RoundPlan, add_gradient: AddGradient) -> None:
        super().__init__()
        vars(self)["_experts"] = experts  # as a child, it would make a cycle
        self._slots = slots
        self._plan = plan
        self._add_gradient = add_gradient

    def forward(self, x: Tensor, routes: Tensor, weights: Tensor) -> Tensor:
        """Return the routed experts' sum [T D] on every TP rank, from the rows [T D] and both results of the router."""
        layout = self._experts.layout
        if layout.size == 1:
            return _OnOwners.apply(self, x, routes, weights)
        split = {"group": layout.channel, "dim": 0}
        tokens = len(routes)
        # The last ranks' shares may be padded with zeros. Shifted by one, the routes of those rows become -1.
        chosen = weights.shape[1]
        routes = ops.own_rows(torch.cat([routes[:, :chosen] + 1, routes[:, chosen:]], dim=1), **split)
        routes[:, :chosen] -= 1
        result = _OnOwners.apply(self, ops.own_rows(x, **split), routes, weights)
        return ops.all_gather(result, rows=tokens, **split)

    def routed_sum(self, x: Tensor, routes: Tensor) -> Tensor:
        """Return the routed experts' sum for this rank's share of the tokens."""
        return self._experts.on_owners(x, routes, None, self._plan.capacity)

    def _pack_backward(self, x: Tensor, routes: Tensor, grad: Tensor) -> _InputGradients:
        """Run this rank's experts forward and backward on what arrived of one pack, and add their gradients."""
        x = x.detach().requires_grad_()
        # The weights' values are read from the routes, and this tensor only receives their gradient.
        weights = x.new_empty((len(x), routes.shape[1] // 2), dtype=torch.float32).requires_grad_()
        with torch.enable_grad():
            partial = self._experts.differentiable_partial(x, routes, weights)
        inputs = [x, weights, *(slot.weight for slot in self._slots)]
        grad_x, grad_weights, *grad_parameters = torch.autograd.grad(partial, inputs, grad, allow_unused=True)
        if not launcher.is_loading_only():
            for slot, grad_parameter in zip(self._slots, grad_parameters, strict=True):
                self._add_gradient(slot, grad_parameter)
        return _InputGradients(grad_x, grad_weights)

    def input_gradients(self, x: Tensor, routes: Tensor, grad: Tensor, tokens: int) -> _InputGradients:
        """Go back through `routed_sum`, whose result has the gradient `grad`. All ranks call this together.

        The weights' gradient has a row for each of the replica's `tokens`. It is zero outside this rank's share,
        because the router's backward pass adds up the TP ranks' gradients.
        """
        layout = self._experts.layout
        owners = self._experts.owner_keywords
        capacity = self._plan.capacity
        arrived_x, arrived_routes = ops.dispatch(x, routes, capacity, **owners)
        arrived_grad, _ = ops.dispatch(grad, routes, capacity, **owners)

        # A replica with no pack gets zeros.
        partial_x = torch.zeros_like(arrived_x)
        partial_weights = x.new_zeros((len(arrived_x), routes.shape[1] // 2), dtype=torch.float32)
        rows_per_replica = layout.size * capacity
        for replica in self._plan.senders:
            rows = slice(replica * rows_per_replica, (replica + 1) * rows_per_replica)
            pack_gradients = self._pack_backward(arrived_x[rows], arrived_routes[rows], arrived_grad[rows])
            partial_x[rows] = pack_gradients.x
            partial_weights[rows] = pack_gradients.weights

        grad_x = ops.combine(partial_x, arrived_routes, routes, **owners)
        grad_weights = ops.combine(partial_weights, arrived_routes, routes, **owners)
        if layout.size > 1:
            by_rank = grad_weights.new_zeros((layout.size, *grad_weights.shape))
            by_rank[layout.rank] = grad_weights
            grad_weights = by_rank.flatten(0, 1)[:tokens]
        return _InputGradients(grad_x, grad_weights)


class _OnOwners(torch.autograd.Function):
    """Joins `ExpertOwners.routed_sum` to its backward pass."""

    @staticmethod
    def forward(ctx: Any, owners: ExpertOwners, x: Tensor, routes: Tensor, weights: Tensor) -> Tensor:
        ctx.owners = owners
        ctx.tokens = len(weights)
        ctx.save_for_backward(x, routes)
        return owners.routed_sum(x, routes)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None, Tensor]:
        x, routes = ctx.saved_tensors
        gradients = ctx.owners.input_gradients(x, routes, grad, ctx.tokens)
        return None, gradients.x, None, gradients.weights


def with_owners(
    model: CausalLM, slots_by_block: Sequence[Sequence[Slot]], plan: RoundPlan, add_gradient: AddGradient
) -> CausalLM:
    """Return a copy of the model that shares its tensors, and whose experts have their `ExpertOwners`."""
    model = with_adapters(model, {})
    for block, slots in zip(model.blocks, slots_by_block, strict=True):
        if isinstance(block.mlp, Experts):
            block.mlp.owners = ExpertOwners(block.mlp, slots, plan, add_gradient)
    return model
