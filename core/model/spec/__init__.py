"""A model as data: what each layer computes, with its sizes. Everything else reads this, and names no family."""

from samesum.core.model.spec.attention import AttentionSpec, LatentSpec, require_head_groups, require_head_size
from samesum.core.model.spec.checks import MAX_WIDTH, require_part
from samesum.core.model.spec.feed_forward import (
    CLAMPED,
    EXPERT_LEAVES,
    GELU_TANH,
    SILU,
    ActivationSpec,
    ExpertsSpec,
    MlpSpec,
    RouterSpec,
    leaves_for,
    require_expert_ranks,
)
from samesum.core.model.spec.gated_delta import TAPS, GatedDeltaSpec
from samesum.core.model.spec.model import MAX_LAYERS, BlockSpec, LongContext, ModelSpec, Renamings, require_layer_count
from samesum.core.model.spec.token_mixers import CacheForm, GatedDeltaMixer, GroupedQueryMixer, LatentMixer, TokenMixer

__all__ = [
    "CLAMPED",
    "EXPERT_LEAVES",
    "GELU_TANH",
    "MAX_LAYERS",
    "MAX_WIDTH",
    "SILU",
    "TAPS",
    "ActivationSpec",
    "AttentionSpec",
    "BlockSpec",
    "CacheForm",
    "ExpertsSpec",
    "GatedDeltaMixer",
    "GatedDeltaSpec",
    "GroupedQueryMixer",
    "LatentMixer",
    "LatentSpec",
    "LongContext",
    "MlpSpec",
    "ModelSpec",
    "Renamings",
    "RouterSpec",
    "TokenMixer",
    "leaves_for",
    "require_expert_ranks",
    "require_head_groups",
    "require_head_size",
    "require_layer_count",
    "require_part",
]
