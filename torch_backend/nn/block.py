"""A block of the model, which is built from its spec."""

from typing import assert_never

from torch import Tensor, nn

from samesum.core.model.spec import BlockSpec, MlpSpec
from samesum.core.model.spec.token_mixers import GatedDeltaMixer, GroupedQueryMixer, LatentMixer
from samesum.core.model.spec.token_mixers.gated_delta import DELTA_MODULE
from samesum.core.model.tensors import norm_names
from samesum.torch_backend.nn.attention import Attention
from samesum.torch_backend.nn.batch import Batch
from samesum.torch_backend.nn.experts import Experts
from samesum.torch_backend.nn.gated_delta import GatedDelta
from samesum.torch_backend.nn.latent_attention import LatentAttention
from samesum.torch_backend.nn.layout import Layout
from samesum.torch_backend.nn.mlp import Mlp
from samesum.torch_backend.nn.norm import RMSNorm

TokenMixerLayer = Attention | LatentAttention | GatedDelta


def token_mixer_name(spec: BlockSpec) -> str:
    """Return the name that transformers gives the module of a block's token mixer."""
    return DELTA_MODULE if isinstance(spec.token_mixer, GatedDeltaMixer) else "self_attn"


def token_mixer_layer(width: int, spec: BlockSpec, layout: Layout) -> TokenMixerLayer:
    """Make the layer for a block's kind of token mixer."""
    token_mixer = spec.token_mixer
    match token_mixer:
        case GroupedQueryMixer():
            return Attention(width, token_mixer.spec, output_scale=spec.residual_scale, layout=layout)
        case LatentMixer():
            return LatentAttention(width, token_mixer.spec, output_scale=spec.residual_scale, layout=layout)
        case GatedDeltaMixer():
            return GatedDelta(width, token_mixer.spec, output_scale=spec.residual_scale, layout=layout)
    assert_never(token_mixer)


def feed_forward_layer(width: int, spec: BlockSpec, layout: Layout) -> Mlp | Experts:
    """Make the layer for a block's feed-forward part."""
    if isinstance(spec.mixer, MlpSpec):
        return Mlp(width, spec.mixer, output_scale=spec.residual_scale, layout=layout)
    return Experts(width, spec.mixer, output_scale=spec.residual_scale, layout=layout)


class Block(nn.Module):
    """A token mixer and a feed-forward part, each behind a norm. Its modules have transformers' names."""

    def __init__(self, width: int, spec: BlockSpec, layout: Layout) -> None:
        super().__init__()
        self._norm_names = norm_names(spec)
        for name in self._norm_names.values():
            self.add_module(name, RMSNorm(width, eps=spec.norm_eps, offset=spec.norm_offset, layout=layout))
        self._token_mixer_name = token_mixer_name(spec)
        self.add_module(self._token_mixer_name, token_mixer_layer(width, spec, layout))
        self.mlp = feed_forward_layer(width, spec, layout)

    @property
    def token_mixer(self) -> TokenMixerLayer:
        """The block's first half, which is its `self_attn` or its `linear_attn`."""
        return getattr(self, self._token_mixer_name)

    @property
    def norms(self) -> dict[str, RMSNorm]:
        """The block's norms, by the names that their results have in a recording."""
        return {op: getattr(self, name) for op, name in self._norm_names.items()}

    def forward(self, x: Tensor, residual: Tensor | None, batch: Batch, cache: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the block's result and the residual, which the next norm adds. The first block has no residual yet."""
        norms = self.norms
        if residual is None:
            residual = x
            x = norms["attention_norm"](x)
        else:
            x, residual = norms["attention_norm"](x, residual)
        x = self.token_mixer(x, batch, cache)
        if "attention_output_norm" in norms:
            x = norms["attention_output_norm"](x)

        x, residual = norms["mlp_norm"](x, residual)
        x = self.mlp(x, batch.adapter_slots) if isinstance(self.mlp, Mlp) else self.mlp(x, batch)
        if "mlp_output_norm" in norms:
            x = norms["mlp_output_norm"](x)
        return x, residual
