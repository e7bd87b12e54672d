"""`rope` of any positions, with no cache. It reads the positions on the host."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samesum.core.numerics.constants import KEY_BLOCK
from samesum.core.numerics.rope import SCALINGS, Rope, rope_at
from samesum.torch_backend.arrays import to_numpy, to_torch
from samesum.torch_backend.ops.cache.rope import rope
from samesum.torch_backend.ops.gradients import Rule
from samesum.torch_backend.ops.library import define


def _turn(x: Tensor, positions: Tensor, theta: float, kind: str, scaling: Sequence[float], back: bool) -> Tensor:
    distinct, rows = np.unique(to_numpy(positions), return_inverse=True)
    tables = rope_at(Rope(theta, SCALINGS[kind](*scaling) if kind else None), x.shape[2], distinct)
    cos, sin, places = (to_torch(array, x.device) for array in (*tables, rows))
    no_cache = x.new_empty((0, 2, 0, KEY_BLOCK, x.shape[2]))
    return rope(
        x.flatten(1).contiguous(),
        places,
        torch.full_like(places, -1),
        cos,
        -sin if back else sin,
        None,
        None,
        0.0,
        no_cache,
    )


# [T H d], [T] -> [T H d]. `kind` is empty, or names the class that has the fields `scaling`.
turn: Any = define(
    "turn(Tensor x, Tensor positions, float theta, str kind, float[] scaling, bool back) -> Tensor",
    cpu=_turn,
    fake=lambda x, *_: x.new_empty(x.shape),
    backward=Rule(lambda _, __, *given: given, lambda _, grad, *given: (turn(grad, *given[:-1], not given[-1]),)),
)
