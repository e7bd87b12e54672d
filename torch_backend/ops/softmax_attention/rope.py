"""RoPE alone, at any positions and with no cache. It reads the positions on the host."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from samesum.core.numerics.constants import KEY_BLOCK
from samesum.core.numerics.rope import Rope, rope_at, scaling_from
from samesum.torch_backend.arrays import to_numpy, to_torch
from samesum.torch_backend.ops.gradients import Backward, Gradients
from samesum.torch_backend.ops.library import define
from samesum.torch_backend.ops.softmax_attention.rope_to_cache import rope_to_cache


def _rope(
    x: Tensor, positions: Tensor, theta: float, scaling_kind: str, scaling: Sequence[float], inverse: bool
) -> Tensor:
    head_size = x.shape[2]
    distinct_positions, table_rows = np.unique(to_numpy(positions), return_inverse=True)
    spec = Rope(theta, scaling_from(scaling_kind, scaling) if scaling_kind else None)
    cos, sin = (to_torch(table, x.device) for table in rope_at(spec, head_size, distinct_positions))
    rows = to_torch(table_rows, x.device)
    return rope_to_cache(
        x.flatten(1).contiguous(),
        positions=rows,
        slots=torch.full_like(rows, -1),
        cos=cos,
        sin=-sin if inverse else sin,
        q_norm=None,
        k_norm=None,
        eps=0.0,
        cache=x.new_empty((0, 2, 0, KEY_BLOCK, head_size)),  # with no KV heads, all heads count as queries
    )


def _backward(
    grad: Tensor, positions: Tensor, theta: float, scaling_kind: str, scaling: Sequence[float], inverse: bool
) -> Gradients:
    return {"x": rope(grad, positions, theta=theta, scaling_kind=scaling_kind, scaling=scaling, inverse=not inverse)}


# Rotates [T H d] by the angles of `positions` [T], or back if `inverse`. `scaling_kind` is empty, or names the class
# whose `scaling_numbers` are `scaling`.
rope = define(
    "rope(Tensor x, Tensor positions, float theta, str scaling_kind, float[] scaling, bool inverse) -> Tensor",
    cpu=_rope,
    fake=lambda x, *_: x.new_empty(x.shape),
    backward=Backward(_backward),
)
