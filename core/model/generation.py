"""What a checkpoint says about generating. Only its end tokens are applied; the rest is reported."""

from dataclasses import dataclass, field
from typing import Any

from samesum.core.model.source import Source

# transformers' settings that change the tokens, with the value at which each does nothing.
_ALWAYS: dict[str, Any] = {
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "penalty_alpha"), 0),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty", "constraints")),
    **dict.fromkeys(("stop_strings", "token_healing", "watermarking_config", "dola_layers", "max_time")),
    "max_new_tokens": None,
}
_WHEN_SAMPLING: dict[str, Any] = {
    **dict.fromkeys(("temperature", "top_p", "typical_p"), 1),
    **dict.fromkeys(("top_k", "min_p", "top_h", "epsilon_cutoff", "eta_cutoff"), 0),
}


def effective_settings(settings: dict[str, Any], *, sampling: bool) -> dict[str, Any]:
    """Return those of transformers' generation settings that would change the tokens."""
    neutral_values = _ALWAYS | (_WHEN_SAMPLING if sampling else {})
    effective = {}
    for name, neutral in neutral_values.items():
        value = settings.get(name)
        is_off = value in (None, [], {}, neutral) or value is False or (name, value) == ("top_k", -1)
        if not is_off:
            effective[name] = value
    return effective


def is_known_setting(name: str) -> bool:
    """Say whether this is one of transformers' settings that can change the tokens."""
    return name in _ALWAYS or name in _WHEN_SAMPLING


def listed(settings: dict[str, Any]) -> str:
    """Format settings for a message."""
    return ", ".join(f"{name}={value!r:.40}" for name, value in settings.items())


@dataclass(frozen=True)
class GenerationDefaults:
    """A checkpoint's end tokens, and its other generation settings."""

    end_tokens: tuple[int, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, source: Source, config: dict[str, Any]) -> "GenerationDefaults":
        """Read generation_config.json. Without one, read the model's config, as transformers does."""
        generation_config = source.json("generation_config.json")
        fields = config if generation_config is None else generation_config
        eos = fields.get("eos_token_id", config.get("eos_token_id"))
        if eos is None and isinstance(text_config := config.get("text_config"), dict):
            eos = text_config.get("eos_token_id")
        candidates = eos if isinstance(eos, list) else [eos]
        end_tokens = tuple(token for token in candidates if isinstance(token, int))
        settings = {name: fields[name] for name in ("do_sample", *_ALWAYS, *_WHEN_SAMPLING) if name in fields}
        return cls(end_tokens, settings)

    def not_applied(self, params: Any) -> dict[str, Any]:
        """Return the checkpoint's settings that a request with these `SamplingParams` ignores.

        A setting that the caller has set replaces the checkpoint's, so it is not listed.
        """
        samples = bool(self.settings.get("do_sample"))
        settings = effective_settings(self.settings, sampling=samples or params.temperature > 0)
        is_set = {
            "temperature": params.temperature,
            "top_p": params.temperature and params.top_p < 1,
            "top_k": params.temperature and params.top_k,
            "min_p": params.temperature and params.min_p,
            "repetition_penalty": params.repetition_penalty != 1,
            "presence_penalty": params.presence_penalty,
            "frequency_penalty": params.frequency_penalty,
            "min_new_tokens": params.min_tokens,
            "stop_strings": params.stop,
            "num_return_sequences": params.n > 1,
        }
        left_out = {name: value for name, value in settings.items() if not is_set.get(name)}
        return ({"do_sample": True} if samples and not params.temperature else {}) | left_out
