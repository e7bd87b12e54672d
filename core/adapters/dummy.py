"""Adapters of seeded random numbers, for checks. Unlike a new adapter, one of these changes the model."""

from collections.abc import Mapping

import numpy as np

from samesum.core.adapters.adapter import Adapter, LowRank
from samesum.core.adapters.lora import RankAndScale
from samesum.core.adapters.names import LORA_A, LORA_B, adaptable
from samesum.core.model.dummy import dummy_tensor
from samesum.core.model.spec import ModelSpec

STRENGTH = 0.25  # about the size of a term, beside the product with a dummy weight


def dummy_adapter(spec: ModelSpec, adapted: Mapping[str, RankAndScale], seed: int) -> Adapter:
    """Return a float32 adapter for the projections in `adapted`, which is what `LoRA.resolve` gives."""
    shapes = adaptable(spec)
    whole = (slice(None), slice(None))
    float32 = np.dtype(np.float32)
    adapter = {}
    for name, (rank, scale) in adapted.items():
        outputs, inputs = shapes[name]
        a = dummy_tensor(seed, name + LORA_A, (rank, inputs), float32, whole)
        b = dummy_tensor(seed, name + LORA_B, (outputs, rank), float32, whole)
        adapter[name] = LowRank(a, b * np.float32(STRENGTH / scale), scale)
    return adapter
