"""A softmax's terms at a temperature."""

from torch import Tensor

from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.vocabulary.best_logit import below_best
from samesum.torch_backend.ops.vocabulary.softmax_terms import fixed_point_exp2


def on_cpu(logits: Tensor, best: Tensor, scales: Tensor) -> Tensor:
    return fixed_point_exp2(below_best(logits, best) * scales[:, None])


# [T V], `best_logit`'s maximum, fp32 [T] -> int64 [T V]: 2^((logit - best) * scale) in fixed point
sampling_weights = define(
    "sampling_weights(Tensor logits, Tensor best, Tensor scales) -> Tensor",
    cpu=on_cpu,
    cuda=triton_form("softmax", "sampling_weights"),
    fake=lambda logits, best, _: best.new_empty(logits.shape),
)
