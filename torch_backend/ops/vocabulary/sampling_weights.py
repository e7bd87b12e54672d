"""Computes the weights that tokens are drawn by, which are a softmax's terms at a temperature."""

import torch
from torch import Tensor

from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.vocabulary.best_logit import below_best
from samesum.torch_backend.ops.vocabulary.softmax_terms import fixed_point_exp2


def on_cpu(logits: Tensor, best: Tensor, scales: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
    """Compute `sampling_weights`."""
    return fixed_point_exp2(below_best(logits, best) * scales[:, None]).to(dtype)


def _fake(logits: Tensor, best: Tensor, scales: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
    return best.new_empty(logits.shape, dtype=dtype)


# Returns 2^((logit - best) * scale) in fixed point: fp32 [T V] -> `dtype` [T V]. `best` has each row's largest ranking
# key, and `scales` is fp32 [T]. The weights are integers that fp32 also holds exactly.
sampling_weights = define(
    "sampling_weights(Tensor logits, Tensor best, Tensor scales, ScalarType dtype=long) -> Tensor",
    cpu=on_cpu,
    cuda=triton_form("softmax", "sampling_weights"),
    fake=_fake,
)
