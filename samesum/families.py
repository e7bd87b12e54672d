"""The names that a new model family needs.

A family is a function from a checkpoint's `Config` to a `ModelSpec`. Wrap it in a `Family`, and pass that to
`register`. docs/architecture.md has an example.
"""

from samesum.core.model.config import Config
from samesum.core.model.family import Family, PeftNames, register
from samesum.core.model.spec import (
    ActivationSpec,
    AttentionSpec,
    BlockSpec,
    ExpertsSpec,
    GatedDeltaSpec,
    LatentSpec,
    LongContext,
    MlpSpec,
    ModelSpec,
    RouterSpec,
)
from samesum.core.numerics.query_scale import QueryScale
from samesum.core.numerics.rope import LinearScaling, Llama3Scaling, LongRopeScaling, Rope, YarnScaling

__all__ = [
    "ActivationSpec",
    "AttentionSpec",
    "BlockSpec",
    "Config",
    "ExpertsSpec",
    "Family",
    "GatedDeltaSpec",
    "LatentSpec",
    "LinearScaling",
    "Llama3Scaling",
    "LongContext",
    "LongRopeScaling",
    "MlpSpec",
    "ModelSpec",
    "PeftNames",
    "QueryScale",
    "Rope",
    "RouterSpec",
    "YarnScaling",
    "register",
]
