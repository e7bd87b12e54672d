"""The router and this rank's experts, as one op with a backward pass. Its weights may be held in a wider dtype."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samesum.core.numerics.constants import GRADIENT_COLUMNS
from samesum.torch_backend.ops.collectives.all_reduce import all_reduce
from samesum.torch_backend.ops.experts.grouped_linear import grouped_linear
from samesum.torch_backend.ops.experts.route import route, route_backward
from samesum.torch_backend.ops.experts.sort_pairs import sort_pairs
from samesum.torch_backend.ops.experts.spread import spread
from samesum.torch_backend.ops.experts.sum_experts import sum_experts, sum_experts_backward
from samesum.torch_backend.ops.gradients import Rule
from samesum.torch_backend.ops.library import define
from samesum.torch_backend.ops.matmuls.gradients import by_leaf, input_gradient, transposed, weight_gradient
from samesum.torch_backend.ops.matmuls.logits import logits, wide_logits
from samesum.torch_backend.ops.matmuls.projection import bias_gradient, summed
from samesum.torch_backend.ops.rows.glu import glu_backward
from samesum.torch_backend.ops.rows.swiglu import activated

_ONE = 0x3F800000  # the bits of 1.0


class Call(NamedTuple):
    """The op's arguments."""

    x: Tensor
    router: Tensor
    router_bias: Any
    gate_up: Tensor
    gate_up_bias: Any
    down: Tensor
    down_bias: Any
    selection_bias: Tensor | None  # it only chooses
    real: Tensor
    wide: bool  # whether the router's weight stays in fp32
    chosen: int
    normalised: bool
    scale: float
    groups: Sequence[int]  # all, and those that are chosen
    kind: str
    alpha: float
    limit: float
    borders: Sequence[int]  # of this rank's leaves, in experts
    ranks: str  # the group that holds the others, if there is one

    @property
    def routing(self) -> tuple[Any, ...]:
        return self.chosen, self.normalised, self.scale, self.selection_bias, *self.groups

    @property
    def activation(self) -> tuple[str, float, float]:
        return self.kind, self.alpha, self.limit

    def sorted_rows(self, places: Tensor) -> Tensor:
        return spread(self.x, places, min(self.chosen, self.borders[-1] - self.borders[0]))


def _forward(*given: Any) -> tuple[Tensor, ...]:
    call, dtype = Call(*given), given[0].dtype
    router, router_bias, gate_up, gate_up_bias, down, down_bias = (
        x if x is None or (call.wide and x is call.router) else x.to(dtype) for x in given[1:7]
    )
    scores = wide_logits(call.x, router) if call.wide else logits(call.x, router, router_bias)
    routes = route(scores, call.real, *call.routing)
    places, bounds = sort_pairs(routes, call.borders[0], call.borders[-1] - call.borders[0])
    both = grouped_linear(call.sorted_rows(places), bounds, gate_up, None, dtype, gate_up_bias)
    outputs = grouped_linear(activated(both, *call.activation), bounds, down, None, dtype, down_bias)
    return sum_experts(outputs, places, routes, call.borders), scores, routes, places, bounds, both, outputs


def _of_rows(grad: Tensor, bounds: Tensor, weight: Tensor, parts: int) -> Tensor:
    """As `input_gradient` on one leaf, for each expert."""
    weight, width = transposed([weight], len(bounds) - 1, grad.dtype), grad.shape[1] // parts
    if parts > 1 and width % GRADIENT_COLUMNS:
        grad, weight = (by_leaf(x, [part * width for part in range(parts + 1)], 1)[0] for x in (grad, weight))
    return grouped_linear(grad, bounds, weight, None, grad.dtype)


def _backward(
    needed: Sequence[bool], grads: Sequence[Tensor], *kept: Any, dtype: torch.dtype | None = None
) -> list[Tensor | None]:
    """The router's share of the input's gradient is added once, after the sum over the ranks.

    A weight's gradient has that weight's dtype, unless `dtype` is given.
    """
    (scores, routes, places, bounds, both, outputs), call = kept[:6], Call(*kept[6:])
    of_outputs, of_weights = sum_experts_backward(grads[0], outputs, places, routes)
    of_both = glu_backward(_of_rows(of_outputs, bounds, call.down, 1), both, *call.activation)
    of_weights = all_reduce(of_weights, "pairwise", call.ranks) if call.ranks else of_weights
    of_scores = route_backward(of_weights, scores, call.x.dtype, *call.routing)

    def of_x() -> Tensor:
        unweighted = torch.cat([routes[:, : call.chosen], torch.full_like(places, _ONE)], dim=1)
        partial = sum_experts(_of_rows(of_both, bounds, call.gate_up, 2), places, unweighted, call.borders)
        return summed(partial, call.ranks) + input_gradient(of_scores, [call.router], [0, len(call.router)], 1)

    gradients = (
        of_x,
        lambda: weight_gradient(of_scores, call.x, None, dtype or call.router.dtype),
        lambda: bias_gradient(of_scores, call.router_bias, None, dtype),
        lambda: weight_gradient(of_both, call.sorted_rows(places), bounds, dtype or call.gate_up.dtype),
        lambda: bias_gradient(of_both, call.gate_up_bias, bounds, dtype),
        lambda: weight_gradient(of_outputs, activated(both, *call.activation), bounds, dtype or call.down.dtype),
        lambda: bias_gradient(of_outputs, call.down_bias, bounds, dtype),
    )
    return [*(gradient() if is_needed else None for gradient, is_needed in zip(gradients, needed, strict=False)), None]


# [T D] -> partial [T D], and what the backward pass reads
routed_experts = define(
    "routed_experts(Tensor x, Tensor router, Tensor? router_bias, Tensor gate_up, Tensor? gate_up_bias, Tensor down, "
    "Tensor? down_bias, Tensor? selection_bias, Tensor real, bool wide, int chosen, bool normalised, float scale, "
    f"int[] groups, str kind, float alpha, float limit, int[] borders, str ranks) -> ({', '.join(['Tensor'] * 7)})",
    cpu=_forward,
    fake=_forward,
    backward=Rule(lambda results, *given: (*results[1:], *given), _backward),
)
