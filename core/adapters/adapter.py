"""An adapter as both backends take it: a low-rank term for some of the model's projections."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

RANK_GROUP = 16  # a projection's h starts its own group of so many terms in a chain, and is padded with zeros
MAX_LORAS = 16  # the most adapters that one batch can mix
MAX_LORA_RANK = 512  # as in vLLM
NO_ADAPTER = 0  # the slot of a row that runs the base model. Adapters have the slots from 1 to `max_loras`.
LEARNED_SLOT = 1  # holds the adapter that a trainer is learning


def padded_rank(rank: int) -> int:
    """Round a rank up to whole groups of a chain."""
    return rank + -rank % RANK_GROUP


class LowRank(NamedTuple):
    """The term that an adapter adds to one projection: with h = round(scale * x @ a.T), it is h @ b.T.

    Both matrices are whole, and a backend rounds them to the model's dtype as it takes its shard.
    """

    a: np.ndarray  # [rank K]
    b: np.ndarray  # [N rank]
    scale: float  # exact in fp32


# By the projection's name among our tensors, without ".weight": such as "model.layers.0.self_attn.q_proj",
# "model.layers.0.mlp.experts.3.up_proj", or "model.layers.0.mlp.gate" for a router.
Adapter = Mapping[str, LowRank]
