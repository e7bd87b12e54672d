"""The kinds of token mixer, which is the part of a block that looks at other tokens. Each kind is a class."""

from typing import get_args

from samesum.core.model.spec.attention import AttentionSpec
from samesum.core.model.spec.gated_delta import GatedDeltaSpec
from samesum.core.model.spec.token_mixers.gated_delta import GatedDeltaMixer
from samesum.core.model.spec.token_mixers.grouped_query import GroupedQueryMixer
from samesum.core.model.spec.token_mixers.kind import CacheForm, TokenMixerKind
from samesum.core.model.spec.token_mixers.latent import LatentMixer

__all__ = ["KINDS", "CacheForm", "GatedDeltaMixer", "GroupedQueryMixer", "LatentMixer", "TokenMixer", "token_mixer_of"]

TokenMixer = GroupedQueryMixer | LatentMixer | GatedDeltaMixer
KINDS: tuple[type[TokenMixerKind], ...] = get_args(TokenMixer)


def token_mixer_of(spec: AttentionSpec | GatedDeltaSpec) -> TokenMixer:
    """Return the token mixer that a family's spec describes."""
    if isinstance(spec, GatedDeltaSpec):
        return GatedDeltaMixer(spec)
    return LatentMixer(spec, spec.latent) if spec.latent else GroupedQueryMixer(spec)
