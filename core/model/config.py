"""A Hugging Face config.json as a family reads it: checked fields, and the parts that most families spell alike."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

from samesum.core.errors import InputError, require_choice, require_positive, require_positive_number
from samesum.core.model.spec import AttentionSpec, BlockSpec, ExpertsSpec, MlpSpec, ModelSpec, require_layer_count
from samesum.core.numerics.formats import DTYPES
from samesum.core.numerics.rope import Llama3Scaling, Rope

# Fields that change the result, with the values that leave it as we compute it.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "attention_chunk_size": (),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "dual_chunk_attention_config": (),
    "kv_lora_rank": (),
    "vision_config": (),
    "per_layer_config": ({},),
    "kv_sharing_modes": (),
    "configuration_files": (),
}


class Config:
    """`fields` has the file's contents, over the family's defaults. Keywords replace what a method would read."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.fields = dict(fields)
        for name, neutral in _NEUTRAL.items():
            if fields.get(name) not in (None, *neutral):
                raise InputError(f"{name} = {fields[name]!r:.80} is not supported")

    def count(self, name: str, default: int | None = None) -> int:
        """A whole number of at least 1."""
        value = default if self.fields.get(name) is None else self.fields[name]
        if value is None:
            raise InputError(f"{name} is missing")
        return require_positive(name, value)

    def number(self, name: str, default: float | None = None) -> float:
        """A positive one."""
        return require_positive_number(name, self.fields.get(name, default))

    def flag(self, name: str) -> bool:
        return bool(self.fields.get(name))

    @property
    def layers(self) -> int:
        return require_layer_count("num_hidden_layers", self.count("num_hidden_layers"))

    @property
    def norm_eps(self) -> float:
        return self.number("rms_norm_eps", 1e-6)

    @property
    def window(self) -> int | None:
        return self.count("sliding_window") if self.flag("sliding_window") else None

    def windows(self, size: int | None, *, first: int = 0) -> list[int | None]:
        """By layer: `size` where `layer_types` says so, or without that field, from layer `first` on."""
        if not (kinds := self.fields.get("layer_types")):
            return [size if layer >= first else None for layer in range(self.layers)]
        if not isinstance(kinds, list):
            raise InputError(f"layer_types is {kinds!r:.80}; use a list")
        for kind in kinds:
            require_choice("layer_types:", kind, ("full_attention", "sliding_attention"))
        if "sliding_attention" in kinds and not size:
            raise InputError("layer_types has 'sliding_attention', but no sliding_window is in use")
        return [None if kind == "full_attention" else size for kind in islice(cycle(kinds), self.layers)]

    def rope(self) -> Rope:
        given = self.fields.get("rope_scaling") or self.fields.get("rope_parameters") or {}
        if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
            raise InputError(f"the RoPE parameters {given!r} are not supported")
        kind = given.get("rope_type", given.get("type", "default"))
        require_choice("rope_type", kind, ("default", "llama3"))
        rope = Config({"rope_theta": self.fields.get("rope_theta", 10000.0)} | given)
        if kind == "default":
            return Rope(rope.number("rope_theta"))
        original = "original_max_position_embeddings"
        context = (self if self.flag(original) else rope).number(original, self.count("max_position_embeddings"))
        factors = map(rope.number, ("factor", "low_freq_factor", "high_freq_factor"))
        return Rope(rope.number("rope_theta"), Llama3Scaling(*(*factors, context)))

    def attention(self, **changes: Any) -> AttentionSpec:
        width, heads = self.count("hidden_size"), self.count("num_attention_heads")
        read: dict[str, Any] = {
            "heads": heads,
            "kv_heads": self.count("num_key_value_heads", heads),
            "head_size": self.count("head_dim", width // heads),
            "rope": self.rope(),
        }
        return AttentionSpec(**read | changes)

    def mlp(self, *, bias: bool = False) -> MlpSpec:
        return MlpSpec(width=self.count("intermediate_size"), bias=bias)

    def block(self, attention: AttentionSpec, mixer: MlpSpec | ExpertsSpec, **changes: Any) -> BlockSpec:
        return replace(BlockSpec(attention=attention, mixer=mixer, norm_eps=self.norm_eps), **changes)

    def model(self, blocks: Iterable[BlockSpec], **changes: Any) -> ModelSpec:
        dtype = str(self.fields.get("dtype") or self.fields.get("torch_dtype"))
        read: dict[str, Any] = {
            "width": self.count("hidden_size"),
            "vocabulary": self.count("vocab_size"),
            "context": self.count("max_position_embeddings"),
            "norm_eps": self.norm_eps,
            "tied_head": self.flag("tie_word_embeddings"),
            "dtype": dtype if dtype in DTYPES else "bfloat16",
        }
        return ModelSpec(blocks=tuple(blocks), **read | changes)
