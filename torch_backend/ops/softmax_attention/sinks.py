"""The gradient of attention's sinks. A sink is one more key, whose value is zero."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from samesum.core.numerics.constants import LOG2_E
from samesum.core.numerics.formats import dtype_name
from samesum.core.numerics.versions import softmax_power
from samesum.torch_backend.ops.collectives.all_reduce import finish_wide_sum
from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.matmuls.gradients import bias_gradient
from samesum.torch_backend.ops.softmax_attention.backward import log_sums_and_deltas
from samesum.torch_backend.ops.softmax_attention.softmax import unrounded_weights


def _sink_terms(grad: Tensor, heads: Tensor, sums: Tensor, sinks: Tensor, version: int) -> Tensor:
    log_sums, deltas = log_sums_and_deltas(grad, heads, sums)
    power = softmax_power(dtype_name(grad.dtype), version)
    weights = unrounded_weights(sinks.float()[:, None].expand_as(log_sums), LOG2_E, log_sums, power)
    return (weights * -deltas).squeeze(2)


# Gives each token's term of the gradient of the `sinks` [H], as fp32 [T H]: the sink's softmax weight, times minus the
# dot product of the head's result with its gradient. The other arguments are those of `attention_backward`.
sink_terms = define(
    "sink_terms(Tensor grad, Tensor heads, Tensor sums, Tensor sinks, int version) -> Tensor",
    cpu=_sink_terms,
    cuda=triton_form("backward.sinks", "sink_terms"),
    fake=lambda grad, *_: grad.new_empty(grad.shape[:2], dtype=torch.float32),
)


def sinks_gradient(
    grad: Tensor, heads: Tensor, sums: Tensor, sinks: Tensor, *, first_head: int, version: int, group: str
) -> Tensor:
    """Return the fp32 gradient of all ranks' `sinks`, from that of this rank's `heads` [T H d].

    Those start at `first_head`. Each is summed over the tokens as a bias's is, and the other ranks add zeros to it.
    """
    stop_head = first_head + grad.shape[1]
    terms = sink_terms(grad, heads, sums, sinks[first_head:stop_head], version=version)
    summed = bias_gradient(terms, torch.float32)
    return finish_wide_sum(pad(summed, (first_head, sinks.shape[0] - stop_head)), group) if group else summed
