# mypy: disable-error-code="no-untyped-def"
"""The gradients of the experts' weighted sum, and of the router's weights. `ops.experts` has the shapes."""

import torch
import triton
import triton.language as tl

from samesum.core.numerics.formats import next_power_of_two
from samesum.torch_backend.kernels import chaining, launcher
from samesum.torch_backend.kernels.functions import LOG2_E, exp2, pairwise_sum
from samesum.torch_backend.kernels.routing import Choice, choose


@triton.jit
def _sum_experts_backward(
    grads, outputs, places, routes, of_outputs, of_weights, width, CHOSEN: tl.constexpr, PADDED: tl.constexpr
):
    chaining.follow_and_lead()
    pair, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :]
    token, place = pair // CHOSEN, tl.load(places + pair).to(tl.int64)
    inside, weight = (columns < width) & (place >= 0), tl.load(routes + pair + (token + 1) * CHOSEN)
    grad = tl.load(grads + token * width + columns, inside, other=0).to(tl.float32)
    output = tl.load(outputs + place * width + columns, inside, other=0).to(tl.float32)
    tl.store(of_outputs + place * width + columns, grad * weight.to(tl.float32, bitcast=True), inside)
    tl.store(of_weights + pair + tl.zeros((1, 1), tl.int32), pairwise_sum(grad * output))


def sum_experts_backward(
    grad: torch.Tensor, outputs: torch.Tensor, places: torch.Tensor, routes: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    found, width = (outputs.new_empty(outputs.shape), grad.new_empty(places.shape, dtype=torch.float32)), grad.shape[1]
    launcher.run(
        _sum_experts_backward, (places.numel(),), grad.contiguous(), outputs, places, routes, *found, width,
        places.shape[1], padded := next_power_of_two(width), num_warps=min(max(padded // 512, 1), 16),
        **chaining.early(),
    )  # fmt: skip
    return found


@triton.jit
def _route_backward(grads, logits, out, scale, bias, CHOSEN: tl.constexpr, HOW: tl.constexpr, PADDED: tl.constexpr):
    chaining.follow_and_lead()
    row, ids = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :]
    x = tl.load(logits + row * HOW.experts + ids, ids < HOW.experts, other=-float("inf"))
    taken, bits = choose(x, ids, 1.0, bias, CHOSEN, HOW)
    shares = tl.where(taken if HOW.normalised else ids < HOW.experts, bits.to(tl.float32, bitcast=True), 0.0)
    scaled = tl.load(grads + row * CHOSEN + tl.cumsum(taken.to(tl.int32), axis=1) - 1, taken, other=0.0) * scale
    if HOW.normalised or bias is None:
        scaled -= pairwise_sum(shares * scaled)
    if bias is not None:
        shares = tl.div_rn(shares, 1.0 + exp2(x * LOG2_E, False))
    tl.store(out + row * HOW.experts + ids, shares * scaled, ids < HOW.experts)


def route_backward(
    grad: torch.Tensor, logits: torch.Tensor, dtype: torch.dtype, chosen: int, normalised: bool, scale: float,
    bias: torch.Tensor | None, groups: int, chosen_groups: int,
) -> torch.Tensor:  # fmt: skip
    (tokens, experts), out = logits.shape, logits.new_empty(logits.shape, dtype=dtype)
    launcher.run(
        _route_backward, (tokens,), grad.contiguous(), logits.contiguous(), out, scale, bias, chosen,
        Choice(experts, normalised, groups, chosen_groups), next_power_of_two(experts), num_warps=1, **chaining.early(),
    )  # fmt: skip
    return out
