"""A Hugging Face config.json as a family reads it: checked fields, and the parts that most families spell alike."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

from samesum.core.errors import InputError, require_choice, require_positive, require_positive_number
from samesum.core.model.spec import (
    AttentionSpec,
    BlockSpec,
    ExpertsSpec,
    GatedDeltaSpec,
    MlpSpec,
    ModelSpec,
    require_layer_count,
)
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
    """The fields of a config.json, with methods that check them and build specs from them.

    `fields` holds the file's contents, with the family's defaults for what it leaves out. A field that would change the
    result in a way that we do not implement raises an `InputError`, unless it is among those `handled` by the family.
    In the methods that build a spec, a keyword argument replaces the value that would be read.
    """

    def __init__(self, fields: Mapping[str, Any], *, handled: Container[str] = ()) -> None:
        self.fields = dict(fields)
        self._handled = handled
        for name, neutral in _NEUTRAL.items():
            if name not in handled and fields.get(name) not in (None, *neutral):
                raise InputError(f"{name} = {fields[name]!r:.80} is not supported")

    def count(self, name: str, default: int | None = None) -> int:
        """Return a field that must be a whole number of at least 1. If it is missing or null, use `default`."""
        value = default if self.fields.get(name) is None else self.fields[name]
        if value is None:
            raise InputError(f"{name} is missing")
        return require_positive(name, value)

    def number(self, name: str, default: float | None = None) -> float:
        """Return a field that must be a positive number. If it is missing, use `default`."""
        return require_positive_number(name, self.fields.get(name, default))

    def flag(self, name: str) -> bool:
        """Say whether a field is present and true."""
        return bool(self.fields.get(name))

    @property
    def layers(self) -> int:
        """Return `num_hidden_layers`."""
        return require_layer_count("num_hidden_layers", self.count("num_hidden_layers"))

    @property
    def norm_eps(self) -> float:
        """Return `rms_norm_eps`, which is 1e-6 by default."""
        return self.number("rms_norm_eps", 1e-6)

    @property
    def window(self) -> int | None:
        """Return `sliding_window`, or None if it is not set."""
        return self.count("sliding_window") if self.flag("sliding_window") else None

    def windows(self, size: int | None, *, first: int = 0, full_each: int | None = None) -> list[int | None]:
        """Return the sliding window of each layer: `size`, or None for full attention.

        The field `layer_types` says which layers have a window. Without it, the layers from `first` on have one, except
        for the last of every `full_each` layers.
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
        """Refuse a sliding window that is shorter than the context.

        This is for families whose attention in transformers ignores the window, while their cache does not.
        """
        if any(size and size < self.count("max_position_embeddings") for size in self.windows(self.window)):
            raise InputError(f"a sliding_window of {self.window} is not supported in {self.fields['model_type']}")

    @property
    def rope_fields(self) -> Any:
        """Return the RoPE parameters, under either of their names in a config."""
        return self.fields.get("rope_scaling") or self.fields.get("rope_parameters") or {}

    def rope(self, given: Any = None) -> Rope:
        """Return the RoPE that the config describes, or that the parameters in the dict `given` do."""
        parameters = self.rope_fields if given is None else given
        if not isinstance(parameters, dict) or any(isinstance(value, dict) for value in parameters.values()):
            raise InputError(f"the RoPE parameters {parameters!r} are not supported")
        kind = parameters.get("rope_type", parameters.get("type", "default"))
        require_choice("rope_type", kind, ("default", "linear", "llama3", "yarn"))
        rope = Config({"rope_theta": self.fields.get("rope_theta", 10000.0)} | parameters, handled=self._handled)
        theta = rope.number("rope_theta")
        scaling = None if kind == "default" else self._scaling(str(kind), rope)
        return Rope(theta, scaling)

    def _scaling(self, kind: str, rope: "Config") -> Scaling:
        """Return the scaling of this `kind`, from the RoPE parameters in `rope`."""
        if kind == "linear":
            return LinearScaling(rope.number("factor"))
        max_positions = self.count("max_position_embeddings")
        context_field = "original_max_position_embeddings"
        context_source = self if self.flag(context_field) else rope
        original_context = context_source.number(context_field, max_positions)
        if kind == "llama3":
            return Llama3Scaling(
                factor=rope.number("factor"),
                low_freq_factor=rope.number("low_freq_factor"),
                high_freq_factor=rope.number("high_freq_factor"),
                original_context=original_context,
            )

        # 0 and null mean the default.
        yarn = Config({name: value for name, value in rope.fields.items() if value}, handled=self._handled)
        factor = yarn.number("factor", max_positions / original_context)
        magnitude = yarn_magnitude(factor)
        if yarn.flag("mscale") and yarn.flag("mscale_all_dim"):
            numerator = yarn_magnitude(factor, yarn.number("mscale"))
            denominator = yarn_magnitude(factor, yarn.number("mscale_all_dim"))
            magnitude = numerator / denominator
        return YarnScaling(
            factor=factor,
            original_context=original_context,
            beta_fast=yarn.number("beta_fast", 32),
            beta_slow=yarn.number("beta_slow", 1),
            attention_factor=yarn.number("attention_factor", magnitude),
            truncate=bool(rope.fields.get("truncate", True)),
        )

    def _rotary_size(self, head_size: int) -> int | None:
        """Return how many of a head's dimensions `partial_rotary_factor` makes rotary, or None if it is all of them."""
        name = "partial_rotary_factor"
        rope_fields = self.rope_fields if isinstance(self.rope_fields, dict) else {}
        factor = self.fields.get(name) if rope_fields.get(name) is None else rope_fields[name]
        if factor is None or require_positive_number(name, factor) == 1:
            return None
        size = int(head_size * min(factor, 1))
        if factor > 1 or not size or size % 2:
            raise InputError(f"{name} is {factor}; it must select an even number of a head's {head_size} dimensions")
        return size

    def attention(self, **changes: Any) -> AttentionSpec:
        """Return an attention spec with the config's head counts, head size and RoPE.

        The RoPE may be partial if the family handles `partial_rotary_factor`.
        """
        width = self.count("hidden_size")
        heads = self.count("num_attention_heads")
        head_size = self.count("head_dim", width // heads)
        from_config: dict[str, Any] = {
            "heads": heads,
            "kv_heads": self.count("num_key_value_heads", heads),
            "head_size": head_size,
            "rotary_size": self._rotary_size(changes.get("head_size", head_size)),
            "rope": changes.get("rope") or self.rope(),
        }
        return AttentionSpec(**from_config | changes)

    def mlp(self, *, bias: bool = False, **changes: Any) -> MlpSpec:
        """Return the spec of an MLP whose width is `intermediate_size`."""
        return replace(MlpSpec(width=self.count("intermediate_size"), bias=bias), **changes)

    def block(
        self, attention: AttentionSpec | GatedDeltaSpec, mixer: MlpSpec | ExpertsSpec, **changes: Any
    ) -> BlockSpec:
        """Return the spec of a block of this token mixer and feed-forward part, with the config's norm epsilon."""
        return replace(BlockSpec(attention=attention, mixer=mixer, norm_eps=self.norm_eps), **changes)

    def model(self, blocks: Iterable[BlockSpec], **changes: Any) -> ModelSpec:
        """Return the spec of a model of these blocks, with its other fields read from the config."""
        blocks = tuple(blocks)
        dtype = str(self.fields.get("dtype") or self.fields.get("torch_dtype"))
        from_config: dict[str, Any] = {
            "width": self.count("hidden_size"),
            "vocabulary": self.count("vocab_size"),
            "context": context_length(self, blocks),
            "norm_eps": self.norm_eps,
            "tied_head": self.flag("tie_word_embeddings"),
            "dtype": dtype if dtype in DTYPES else "bfloat16",
        }
        return ModelSpec(blocks=blocks, **from_config | changes)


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
