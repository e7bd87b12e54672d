"""Qwen3-Next: Qwen3.5's layers with experts, but with a gated delta layer's input projections grouped by key head."""

from samesum.core.model.config import Config
from samesum.core.model.families import qwen2_moe, qwen3_5_moe_text, qwen3_5_text
from samesum.core.model.family import Family
from samesum.core.model.spec import ModelSpec


def read(config: Config) -> ModelSpec:
    """Return the spec of a Qwen3-Next."""
    feed_forward = qwen2_moe.feed_forward_parts(config, qwen2_moe.experts(config))
    return qwen3_5_text.hybrid(config, feed_forward, interleaved=True)


FAMILY = Family(
    model_type="qwen3_next",
    architecture="Qwen3Next",
    read=read,
    handles=qwen3_5_text.FAMILY.handles,
    defaults={
        **qwen3_5_moe_text.FAMILY.defaults,
        "vocab_size": 151936,
        "intermediate_size": 5632,
        "num_hidden_layers": 48,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
    },
)
