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


def effective_settings(given: dict[str, Any], *, sampling: bool) -> dict[str, Any]:
    """Those of transformers' generation settings that would change the tokens."""
    neutral = _ALWAYS | (_WHEN_SAMPLING if sampling else {})
    found = {name: given[name] for name, value in neutral.items() if given.get(name) not in (None, [], {}, value)}
    return {name: value for name, value in found.items() if value is not False and (name, value) != ("top_k", -1)}


def is_known_setting(name: str) -> bool:
    return name in _ALWAYS or name in _WHEN_SAMPLING


def listed(settings: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r:.40}" for name, value in settings.items())


@dataclass(frozen=True)
class GenerationDefaults:
    end_tokens: tuple[int, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, source: Source, config: dict[str, Any]) -> "GenerationDefaults":
        """From generation_config.json, or as transformers does without one, from the config."""
        own = source.json("generation_config.json")
        given = config if own is None else own
        ends = given.get("eos_token_id", config.get("eos_token_id"))
        ends = tuple(token for token in (ends if isinstance(ends, list) else [ends]) if isinstance(token, int))
        return cls(ends, {name: given[name] for name in ("do_sample", *_ALWAYS, *_WHEN_SAMPLING) if name in given})

    def not_applied(self, params: Any) -> dict[str, Any]:
        """To a request with these `SamplingParams`. One that the caller has set replaces the checkpoint's."""
        samples = bool(self.settings.get("do_sample"))
        settings = effective_settings(self.settings, sampling=samples or params.temperature > 0)
        is_set = {
            "temperature": params.temperature,
            "top_p": params.temperature and params.top_p < 1,
            "top_k": params.temperature and params.top_k,
            "min_p": params.temperature and params.min_p,
            "repetition_penalty": params.repetition_penalty != 1,
            "stop_strings": params.stop,
            "num_return_sequences": params.n > 1,
        }
        left_out = {name: value for name, value in settings.items() if not is_set.get(name)}
        return ({"do_sample": True} if samples and not params.temperature else {}) | left_out
