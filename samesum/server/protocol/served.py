"""A loaded model with what its API adds: the names that requests call it by, their defaults and their limits."""

from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

from samesum.core.errors import InputError, placed, require_choice, some_of
from samesum.core.settings.sampling_params import RAW, SamplingParams
from samesum.core.text.decoding import text_after
from samesum.core.text.replies import FORMATS
from samesum.loaded import LoadedModel
from samesum.server.protocol.errors import ApiError
from samesum.server.protocol.fingerprint import Fingerprints

DEFAULT_MAX_LOGPROBS = 20
GENERATION_CONFIGS = ("auto", "vllm")
_DEFAULTS_FROM_CHECKPOINT = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)


class ServedModel:
    """Holds what is the same for all requests to one model.

    Args:
        model: The model, with its tokenizer and adapters.
        names: What a request's `model` may be, beside the names of adapters. Answers have the first.
        generation_config: With "auto", the checkpoint's generation_config.json gives the sampling defaults, and with
            "vllm" it does not.
        max_logprobs: The most top logprobs that a request may ask for.
        logprobs_mode: As in `SamplingParams`.
        reply_format: How the model writes tool calls and reasoning. With None, its chat template tells.
    """

    def __init__(
        self,
        model: LoadedModel,
        names: Sequence[str],
        *,
        generation_config: str = "auto",
        max_logprobs: int = DEFAULT_MAX_LOGPROBS,
        logprobs_mode: str = RAW,
        reply_format: str | None = None,
    ) -> None:
        require_choice("--generation-config", generation_config, GENERATION_CONFIGS)
        if reply_format is not None:
            require_choice("--reply-format", reply_format, FORMATS)
        if clashes := set(names) & set(model.adapters.names):
            raise InputError(f"{min(clashes)} names both the model and an adapter; rename one")
        self.model = model
        self.names = list(names)
        self.max_logprobs = max_logprobs
        self.reply_format = reply_format

        stored = model.checkpoint.generation.settings if generation_config == "auto" else {}
        self.default_max_tokens: int | None = stored.get("max_new_tokens")
        self.defaults: dict[str, Any] = {"temperature": 1.0, "logprobs_mode": logprobs_mode}
        with placed("the sampling defaults"):
            self.defaults |= {name: stored[name] for name in _DEFAULTS_FROM_CHECKPOINT if stored.get(name) is not None}
            SamplingParams(**self.defaults)
        self.fingerprints = Fingerprints(model, (self.defaults, self.default_max_tokens))

        self._token_texts: dict[int, str] = {}
        self._some_text = model.tokenizer.encode("a", add_special_tokens=False) if model.tokenizer.exists else []

    def adapter_named(self, name: str | None) -> str | None:
        """Return the adapter that a request's `model` names, or None if it names the model itself or nothing."""
        if not name or name in self.names:
            return None
        adapters = self.model.adapters.names
        if name not in adapters:
            message = f"the model {name!r:.80} does not exist; use {some_of([*self.names, *adapters], 8)}"
            raise ApiError(message, status=HTTPStatus.NOT_FOUND, param="model")
        return name

    def token_text(self, token: int) -> str:
        """Return a token's text as it reads after other text. With no tokenizer, return `token_id:` and its number."""
        if token not in self._token_texts:
            tokenizer = self.model.tokenizer
            if not tokenizer.exists:
                return token_placeholder(token)
            special_text = tokenizer.detokenizer.special_tokens.get(token)
            self._token_texts[token] = special_text or text_after(self._some_text, [token], tokenizer.detokenizer)
        return self._token_texts[token]

    def token_bytes(self, token: int) -> bytes:
        """Return the bytes that a token stands for, which may be a part of a character."""
        return self.model.tokenizer.detokenizer.token_bytes(token, self.token_text(token))


def token_placeholder(token: int) -> str:
    """Return what stands for a token where a request wants no text."""
    return f"token_id:{token}"
