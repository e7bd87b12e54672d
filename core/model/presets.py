"""Models that need no files: they have dummy weights."""

from dataclasses import replace

from samesum.core.model.spec import AttentionSpec, BlockSpec, ExpertsSpec, MlpSpec, ModelSpec
from samesum.core.numerics.rope import Llama3Scaling, Rope


def _llama_3(*, layers: int, width: int, heads: int, mlp_width: int) -> ModelSpec:
    rope = Rope(500000.0, Llama3Scaling(8.0, 1.0, 4.0, 8192))
    attention = AttentionSpec(heads=heads, kv_heads=8, head_size=128, rope=rope)
    block = BlockSpec(attention=attention, mixer=MlpSpec(width=mlp_width))
    return ModelSpec(blocks=(block,) * layers, width=width, vocabulary=128256, context=131072)


def _tiny(mixer: MlpSpec | ExpertsSpec) -> ModelSpec:
    """Awkward on purpose: no leaf is empty, and nothing divides by 8 ranks or fills a tile."""
    block = BlockSpec(attention=AttentionSpec(heads=18, kv_heads=6, head_size=64), mixer=mixer)
    return ModelSpec(blocks=(block,) * 2, width=160, vocabulary=1003, context=4096)


def _qwen3_30b() -> ModelSpec:
    attention = AttentionSpec(heads=32, kv_heads=4, head_size=128, rope=Rope(1e6), qk_norm_eps=1e-6)
    block = BlockSpec(attention=attention, mixer=ExpertsSpec(count=128, chosen=8, width=768), norm_eps=1e-6)
    return ModelSpec(blocks=(block,) * 48, width=2048, vocabulary=151936, context=40960, norm_eps=1e-6)


# All blocks of a preset are alike.
PRESETS = {
    "tiny": _tiny(MlpSpec(width=1104)),
    "tiny-moe": _tiny(ExpertsSpec(count=19, chosen=5, width=144)),
    "llama-3.1-8b": _llama_3(layers=32, width=4096, heads=32, mlp_width=14336),
    "llama-3.3-70b": _llama_3(layers=80, width=8192, heads=64, mlp_width=28672),
    "qwen3-30b-a3b": _qwen3_30b(),
}


def preset(name: str, layers: int | None = None) -> ModelSpec:
    spec = PRESETS[name]
    return replace(spec, blocks=spec.blocks[:1] * (layers or spec.layers))
