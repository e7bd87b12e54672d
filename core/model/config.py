"""A Hugging Face config.json as a family reads it: checked fields, and the parts that most families spell alike."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

from samesum.core.errors import InputError, require_choice, require_positive, require_positive_number
from samesum.core.model.spec import AttentionSpec, BlockSpec, ExpertsSpec, MlpSpec, ModelSpec, require_layer_count
from samesum.core.numerics.formats import DTYPES
from samesum.core.numerics.rope import LinearScaling, Llama3Scaling, Rope, Scaling, YarnScaling, yarn_magnitude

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

    def __init__(self, fields: Mapping[str, Any], *, handled: Container[str] = ()) -> None:
        self.fields = dict(fields)
        for name, neutral in _NEUTRAL.items():
            if name not in handled and fields.get(name) not in (None, *neutral):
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

    def windows(self, size: int | None, *, first: int = 0, full_each: int | None = None) -> list[int | None]:
        """By layer: `size` where `layer_types` says so.

        Without that field it is from layer `first` on, but for the last of each `full_each` layers.
        """
        if not (kinds := self.fields.get("layer_types")):
            period = full_each or self.layers + 1
            return [size if layer >= first and (layer + 1) % period else None for layer in range(self.layers)]
        if not isinstance(kinds, list):
            raise InputError(f"layer_types is {kinds!r:.80}; use a list")
        for kind in kinds:
            require_choice("layer_types:", kind, ("full_attention", "sliding_attention"))
        if "sliding_attention" in kinds and not size:
            raise InputError("layer_types has 'sliding_attention', but no sliding_window is in use")
        return [None if kind == "full_attention" else size for kind in islice(cycle(kinds), self.layers)]

    def require_no_window(self) -> None:
        """For a family whose attention in transformers ignores one, while its cache does not."""
        if any(size and size < self.count("max_position_embeddings") for size in self.windows(self.window)):
            raise InputError(f"a sliding_window of {self.window} is not supported in {self.fields['model_type']}")

    @property
    def rope_fields(self) -> Any:
        return self.fields.get("rope_scaling") or self.fields.get("rope_parameters") or {}

    def rope(self, given: Any = None) -> Rope:
        """`given` stands in place of `rope_fields`."""
        given = self.rope_fields if given is None else given
        if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
            raise InputError(f"the RoPE parameters {given!r} are not supported")
        kind = given.get("rope_type", given.get("type", "default"))
        require_choice("rope_type", kind, ("default", "linear", "llama3", "yarn"))
        rope = Config({"rope_theta": self.fields.get("rope_theta", 10000.0)} | given)
        return Rope(rope.number("rope_theta"), None if kind == "default" else self._scaling(str(kind), rope))

    def _scaling(self, kind: str, rope: "Config") -> Scaling:
        if kind == "linear":
            return LinearScaling(rope.number("factor"))
        original, longest = "original_max_position_embeddings", self.count("max_position_embeddings")
        context = (self if self.flag(original) else rope).number(original, longest)
        if kind == "llama3":
            return Llama3Scaling(*(*map(rope.number, ("factor", "low_freq_factor", "high_freq_factor")), context))
        given = Config({name: value for name, value in rope.fields.items() if value})
        magnitude = yarn_magnitude(factor := given.number("factor", longest / context))
        if given.flag("mscale") and given.flag("mscale_all_dim"):
            above, below = (yarn_magnitude(factor, given.number(name)) for name in ("mscale", "mscale_all_dim"))
            magnitude = above / below
        betas = given.number("beta_fast", 32), given.number("beta_slow", 1)
        truncate = bool(rope.fields.get("truncate", True))
        return YarnScaling(factor, context, given.number("attention_factor", magnitude), *betas, truncate)

    def attention(self, **changes: Any) -> AttentionSpec:
        width, heads = self.count("hidden_size"), self.count("num_attention_heads")
        read: dict[str, Any] = {
            "heads": heads,
            "kv_heads": self.count("num_key_value_heads", heads),
            "head_size": self.count("head_dim", width // heads),
            "rope": changes.get("rope") or self.rope(),
        }
        return AttentionSpec(**read | changes)

    def mlp(self, *, bias: bool = False, **changes: Any) -> MlpSpec:
        return replace(MlpSpec(width=self.count("intermediate_size"), bias=bias), **changes)

    def block(self, attention: AttentionSpec, mixer: MlpSpec | ExpertsSpec, **changes: Any) -> BlockSpec:
        return replace(BlockSpec(attention=attention, mixer=mixer, norm_eps=self.norm_eps), **changes)

    def model(self, blocks: Iterable[BlockSpec], **changes: Any) -> ModelSpec:
        """Return the spec of a model of these blocks, with its other fields read from the config."""
        blocks = tuple(blocks)
        dtype = str(self.fields.get("dtype") or self.fields.get("torch_dtype"))
        read: dict[str, Any] = {
            "width": self.count("hidden_size"),
            "vocabulary": self.count("vocab_size"),
            "context": context_length(self, blocks),
            "norm_eps": self.norm_eps,
            "tied_head": self.flag("tie_word_embeddings"),
            "dtype": dtype if dtype in DTYPES else "bfloat16",
        }
        return ModelSpec(blocks=blocks, **read | changes)


def context_length(config: Config, blocks: Iterable[BlockSpec], *, already_scaled: bool = False) -> int:
    """Return the longest sequence that a model of these blocks takes.

    As in vLLM, linear scaling multiplies `max_position_embeddings`, YaRN multiplies its original context, and
    Llama 3's scaling changes nothing. `already_scaled` says that the config's length includes a linear factor.
    """
    positions = config.count("max_position_embeddings")
    lengths = [positions]
    for scaling in {getattr(getattr(block, "attention", None), "rope", Rope()).scaling for block in blocks}:
        if isinstance(scaling, YarnScaling):
            lengths.append(int(scaling.factor * scaling.original_context))
        elif isinstance(scaling, LinearScaling) and not already_scaled:
            lengths.append(int(scaling.factor * positions))
    return max(lengths)
