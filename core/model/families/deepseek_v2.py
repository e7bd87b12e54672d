"""DeepSeek-V2 and V2-Lite: latent attention, dense first layers, and then routed experts beside shared ones."""

import math

from samesum.core.errors import InputError, require_choice, whole_number
from samesum.core.model.config import Config
from samesum.core.model.family import Family
from samesum.core.model.spec import AttentionSpec, ExpertsSpec, LatentSpec, MlpSpec, ModelSpec, RouterSpec, leaves_for
from samesum.core.numerics.rope import LinearScaling, Llama3Scaling, YarnScaling, yarn_magnitude

SIZES = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}


def count_or_zero(config: Config, name: str) -> int:
    """Return a field that must be a whole number of 0 or more. If it is missing or null, return 0."""
    if (count := whole_number(config.fields.get(name) or 0)) is None or count < 0:
        raise InputError(f"{name} is {config.fields[name]!r:.80}; use a whole number of 0 or more")
    return count


def attention(config: Config, *, interleaved: bool = True) -> AttentionSpec:
    """Return DeepSeek's latent attention. YaRN's magnitude for `mscale_all_dim`, squared, scales the whole score."""
    if config.flag("attention_bias"):
        raise InputError("attention_bias is not supported with latent attention")
    heads = config.count("num_attention_heads")
    if config.count("num_key_value_heads", heads) != heads:
        raise InputError(f"num_key_value_heads must be the {heads} of num_attention_heads, with latent attention")
    latent = LatentSpec(
        kv_rank=config.count("kv_lora_rank"),
        query_rank=count_or_zero(config, "q_lora_rank") or None,
        rope_size=config.count("qk_rope_head_dim"),
        value_size=config.count("v_head_dim"),
        interleaved=interleaved,
    )
    head_size = config.count("qk_nope_head_dim") + latent.rope_size
    rope = config.rope()
    magnitude = 1.0
    rope_config = Config(config.rope_fields)
    if isinstance(rope.scaling, LinearScaling | Llama3Scaling | YarnScaling) and rope_config.flag("mscale_all_dim"):
        magnitude = yarn_magnitude(rope.scaling.factor, rope_config.number("mscale_all_dim"))
    scale = magnitude * magnitude / math.sqrt(head_size)
    return AttentionSpec(heads=heads, kv_heads=1, head_size=head_size, rope=rope, scale=scale, latent=latent)


def model(
    config: Config,
    attention: AttentionSpec,
    router: RouterSpec,
    *,
    normalised: bool,
    bias: bool = False,
    extra_layers: int = 0,
) -> ModelSpec:
    """Return the spec of a DeepSeek model with this attention and router.

    `bias` applies to the dense and the shared MLPs. The `extra_layers` are saved after the model's, and are not read.
    """
    if (step := config.count("moe_layer_freq", 1)) != 1:
        raise InputError(f"moe_layer_freq = {step} is not supported")
    dense_layers = min(count_or_zero(config, "first_k_dense_replace"), config.layers)
    blocks = [config.block(attention, config.mlp(bias=bias))] * dense_layers
    if dense_layers < config.layers:
        width = config.count("moe_intermediate_size")
        shared_experts = count_or_zero(config, "n_shared_experts")
        if bias and not shared_experts:
            raise InputError("mlp_bias with no shared expert is not supported")
        count = config.count("n_routed_experts")
        experts = ExpertsSpec(
            count=count,
            chosen=config.count("num_experts_per_tok"),
            width=width,
            normalised=normalised,
            shared=MlpSpec(width=shared_experts * width, bias=bias) if shared_experts else None,
            leaves=leaves_for(count),
            router=router,
        )
        blocks += [config.block(attention, experts)] * (config.layers - dense_layers)
    unread = [rf"model\.layers\.{config.layers + layer}\." for layer in range(extra_layers)]
    if not config.flag("n_shared_experts"):  # transformers then keeps an MLP of no width
        unread.append(r".*\.shared_experts\.")
    return config.model(blocks, ignored="|".join(unread) or None)


def router(config: Config, *, sigmoid: bool, grouped: bool) -> RouterSpec:
    """Return DeepSeek's router, whose weight stays in float32. Unless it is `grouped`, all experts form one group."""
    scores = "sigmoid" if sigmoid else "softmax"
    require_choice("scoring_func", config.fields.get("scoring_func", scores), (scores,))
    groups = config.count("n_group") if grouped else 1
    chosen = config.count("topk_group") if grouped else 1
    scale = config.number("routed_scaling_factor")
    return RouterSpec(sigmoid=sigmoid, groups=groups, chosen_groups=chosen, scale=scale, float32=True)


def read(config: Config) -> ModelSpec:
    """Return the spec of a DeepSeek-V2. As in transformers, `norm_topk_prob` has no effect."""
    method = config.fields["topk_method"]
    require_choice("topk_method", method, ("greedy", "group_limited_greedy"))
    softmax = router(config, sigmoid=False, grouped=method != "greedy")
    return model(config, attention(config), softmax, normalised=False, bias=config.flag("mlp_bias"))


FAMILY = Family(
    model_type="deepseek_v2",
    architecture="DeepseekV2",
    read=read,
    defaults=SIZES
    | {
        "max_position_embeddings": 2048,
        "moe_intermediate_size": 1407,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "routed_scaling_factor": 1.0,
        "topk_method": "greedy",
    },
    handles=("kv_lora_rank",),
)
