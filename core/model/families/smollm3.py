"""SmolLM3: Llama in which some layers have no RoPE."""

from itertools import cycle, islice

from samesum.core.errors import InputError
from samesum.core.model.config import Config
from samesum.core.model.family import Family
from samesum.core.model.spec import ModelSpec
from samesum.core.numerics.rope import Rope


def _rotating_layers(config: Config) -> list[bool]:
    """Say for each layer whether it has RoPE. In spite of its name, `no_rope_layers` has a 1 for those that do."""
    flags = config.fields.get("no_rope_layers")
    if flags is None:
        interval = config.count("no_rope_layer_interval")
        return [(layer + 1) % interval != 0 for layer in range(config.layers)]
    if not (isinstance(flags, list) and flags and all(flag in (0, 1) for flag in flags)):
        raise InputError(f"no_rope_layers is {flags!r:.80}; use a list with a 0 or a 1 for each layer")
    return [bool(flag) for flag in islice(cycle(flags), config.layers)]


def read(config: Config) -> ModelSpec:
    """Return the spec of a SmolLM3. Without `layer_types`, a window in use applies to the layers without RoPE."""
    rotating = _rotating_layers(config)
    size = config.window if config.flag("use_sliding_window") else None
    windows = config.windows(size) if config.flag("layer_types") else [None if flag else size for flag in rotating]
    bias = config.flag("attention_bias")
    mlp = config.mlp(bias=config.flag("mlp_bias"))
    blocks = []
    for rotates, window in zip(rotating, windows, strict=True):
        rope = config.rope() if rotates else Rope(rotates=False)
        blocks.append(config.block(config.attention(rope=rope, qkv_bias=bias, out_bias=bias, window=window), mlp))
    return config.model(blocks)


FAMILY = Family(
    model_type="smollm3",
    architecture="SmolLM3",
    read=read,
    defaults={
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 11008,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "no_rope_layer_interval": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    },
)
