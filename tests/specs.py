"""Very small models that between them have every part with a backward pass."""

from dataclasses import replace

from samesum.families import (
    ActivationSpec,
    AttentionSpec,
    BlockSpec,
    ExpertsSpec,
    GatedDeltaSpec,
    LatentSpec,
    LongRopeScaling,
    MlpSpec,
    ModelSpec,
    QueryScale,
    Rope,
    RouterSpec,
)

# The first leaf has two query heads, and three leaves share each KV head.
ATTENTION = AttentionSpec(heads=9, kv_heads=3, head_size=4, qkv_bias=True, out_bias=True, qk_norm_eps=1e-6)
DENSE = BlockSpec(attention=ATTENTION, mixer=MlpSpec(width=72, bias=True), residual_scale=0.75)
SPARSE = replace(DENSE, mixer=ExpertsSpec(count=9, chosen=2, width=8, normalised=True))
BIASED = replace(SPARSE, mixer=replace(SPARSE.mixer, bias=True, leaves=16))
GROUPED = replace(
    DENSE,
    mixer=ExpertsSpec(
        count=8,
        chosen=3,
        width=8,
        shared=MlpSpec(width=40),
        activation=ActivationSpec(kind="clamped", limit=0.8),
        router=RouterSpec(sigmoid=True, groups=4, chosen_groups=2, scale=2.5, float32=True),
    ),
)
WINDOWED = BlockSpec(
    attention=replace(ATTENTION, window=3, qk_norm_offset=1),
    mixer=MlpSpec(width=72, activation=ActivationSpec(kind="gelu_tanh")),
    output_norms=True,
    norm_offset=1,
)
# As gpt-oss, with sinks, a window, and biases in the router and the experts.
SINKS = replace(BIASED, attention=replace(ATTENTION, qk_norm_eps=None, sinks=True, window=70))
# As DeepSeek-V2-Lite, whose queries have no latent, and whose softmax router keeps to groups and does not normalise.
_LATENT = LatentSpec(kv_rank=16, query_rank=None, rope_size=4, value_size=6)
LATENT = replace(
    DENSE,
    attention=AttentionSpec(heads=9, kv_heads=1, head_size=12, latent=_LATENT),
    mixer=ExpertsSpec(
        count=8, chosen=3, width=8, normalised=False, router=RouterSpec(groups=4, chosen_groups=2, float32=True)
    ),
)
# The queries have a latent too, as DeepSeek-V3's.
TWO_LATENTS = replace(DENSE, attention=replace(LATENT.attention, latent=replace(_LATENT, query_rank=20)))
# Attention and the shared expert each have 8 leaves that are not empty.
GATED = replace(
    DENSE,
    attention=replace(ATTENTION, head_size=8, rotary_size=4, gated=True, qk_norm_offset=1),
    mixer=ExpertsSpec(count=9, chosen=2, width=8, shared=MlpSpec(width=256), shared_gate=True),
    norm_offset=1,
)
# Two leaves share each key head, and the second leaf reads two of them.
DELTA = replace(DENSE, attention=GatedDeltaSpec(heads=15, key_heads=5, key_size=8, value_size=16))
# The first block has LongRoPE and a query scale, and the second has no RoPE. Neither norms its heads.
_LONG_ROPE = Rope(scaling=LongRopeScaling(1.2, (1.5, 7.0)))
POSITIONAL = (
    replace(DENSE, attention=replace(ATTENTION, qk_norm_eps=None, rope=_LONG_ROPE, query_scale=QueryScale(0.3, 4))),
    replace(DENSE, attention=replace(ATTENTION, qk_norm_eps=None, rope=Rope(rotates=False))),
)
SPEC = ModelSpec(
    blocks=(DENSE,) * 2, width=16, vocabulary=150, context=64, tied_head=True, embedding_scale=3, logit_scale=0.5
)
