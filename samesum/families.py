"""Adding a model family: a function from its config to a spec. docs/architecture.md has an example."""

from samesum.core.model.config import Config
from samesum.core.model.family import Family, register
from samesum.core.model.spec import AttentionSpec, BlockSpec, ExpertsSpec, LatentSpec, MlpSpec, ModelSpec
from samesum.core.numerics.rope import Llama3Scaling, Rope

__all__ = [
    "AttentionSpec",
    "BlockSpec",
    "Config",
    "ExpertsSpec",
    "Family",
    "LatentSpec",
    "Llama3Scaling",
    "MlpSpec",
    "ModelSpec",
    "Rope",
    "register",
]
