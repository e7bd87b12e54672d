# mypy: disable-error-code="no-untyped-def"
"""The gradients of the experts' weighted sum, and of the router's weights. A token chooses k of the E experts."""

import torch
import triton
import triton.language as tl

from samesum.core.numerics.formats import next_power_of_two
from samesum.torch_backend.kernels import chaining, launcher
from samesum.torch_backend.kernels.functions import LOG2_E, exp2, pairwise_sum
from samesum.torch_backend.kernels.routing import Choice, choose


@triton.jit
def _sum_experts_backward(
    grads, outputs, places, routes, grad_outputs, grad_weights, width, CHOSEN: tl.constexpr, PADDED: tl.constexpr
):
    """Compute both gradients for one pair of a token and one of its experts, in fp32.

    The output's is the token's gradient times the weight, rounded once. The weight's is the pairwise sum of the token's
    gradient times the output.
    """
    chaining.follow_and_lead()
    pair = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, PADDED)[None, :]
    token = pair // CHOSEN
    output_row = tl.load(places + pair).to(tl.int64)
    inside = (columns < width) & (output_row >= 0)
    weight_bits = tl.load(routes + pair + (token + 1) * CHOSEN)
    grad = tl.load(grads + token * width + columns, inside, other=0).to(tl.float32)
    output = tl.load(outputs + output_row * width + columns, inside, other=0).to(tl.float32)
    tl.store(grad_outputs + output_row * width + columns, grad * weight_bits.to(tl.float32, bitcast=True), inside)
    tl.store(grad_weights + pair + tl.zeros((1, 1), tl.int32), pairwise_sum(grad * output))


def sum_experts_backward(
    grad: torch.Tensor, outputs: torch.Tensor, places: torch.Tensor, routes: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the gradient of `outputs`, and that of the router's weights as fp32 [T k].

    Args:
        grad: [T D], the gradient of the sum.
        outputs: [P D], the outputs of this rank's experts.
        places: [T k], each pair's row in `outputs`. It is negative for another rank's expert, whose weight gets 0.
        routes: int32 [T 2k], each token's experts and then the bits of their weights.
    """
    grad_outputs = outputs.new_empty(outputs.shape)
    grad_weights = grad.new_empty(places.shape, dtype=torch.float32)
    width = grad.shape[1]
    chosen = places.shape[1]
    padded = next_power_of_two(width)
    launcher.run(
        _sum_experts_backward,
        (places.numel(),),
        grad.contiguous(),
        outputs,
        places,
        routes,
        grad_outputs,
        grad_weights,
        width,
        chosen,
        padded,
        num_warps=min(max(padded // 512, 1), 16),
        **chaining.early(),
    )
    return grad_outputs, grad_weights


@triton.jit
def _route_backward(
    grads, logits, grad_logits, scale, bias, CHOSEN: tl.constexpr, CHOICE: tl.constexpr, PADDED: tl.constexpr
):
    """Choose one token's experts again, and compute its logits' gradient in fp32, rounded once.

    The one sum is pairwise, over all experts in the order of their ids.
    """
    chaining.follow_and_lead()
    token = tl.program_id(0).to(tl.int64)
    ids = tl.arange(0, PADDED)[None, :]
    x = tl.load(logits + token * CHOICE.experts + ids, ids < CHOICE.experts, other=-float("inf"))
    is_chosen, weight_bits = choose(x, ids, 1.0, bias, CHOSEN, CHOICE)
    has_weight = is_chosen if CHOICE.normalised else ids < CHOICE.experts
    weights = tl.where(has_weight, weight_bits.to(tl.float32, bitcast=True), 0.0)
    # The chosen experts' gradients lie in the order of their ids.
    grad_pointers = grads + token * CHOSEN + tl.cumsum(is_chosen.to(tl.int32), axis=1) - 1
    grad = tl.load(grad_pointers, is_chosen, other=0.0) * scale
    if CHOICE.normalised or bias is None:  # The weights were divided by a sum, to which each logit adds.
        grad -= pairwise_sum(weights * grad)
    if bias is not None:  # A sigmoid's slope has the further factor 1 - sigmoid.
        weights = tl.div_rn(weights, 1.0 + exp2(x * LOG2_E, False))
    tl.store(grad_logits + token * CHOICE.experts + ids, weights * grad, ids < CHOICE.experts)


def route_backward(
    grad: torch.Tensor,
    logits: torch.Tensor,
    dtype: torch.dtype,
    chosen: int,
    normalised: bool,
    scale: float,
    bias: torch.Tensor | None,
    groups: int,
    chosen_groups: int,
) -> torch.Tensor:
    """Return the gradient of the fp32 `logits` [T E] in `dtype`, from `grad`, that of the chosen weights, fp32 [T k].

    The other arguments are those of the forward pass. With a `bias` [E], the scores are sigmoids and not a softmax.
    """
    tokens, experts = logits.shape
    grad_logits = logits.new_empty(logits.shape, dtype=dtype)
    launcher.run(
        _route_backward,
        (tokens,),
        grad.contiguous(),
        logits.contiguous(),
        grad_logits,
        scale,
        bias,
        chosen,
        Choice(experts, normalised, groups, chosen_groups),
        next_power_of_two(experts),
        num_warps=1,
        **chaining.early(),
    )
    return grad_logits
