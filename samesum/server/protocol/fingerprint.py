"""The `system_fingerprint` of an answer: a digest of all that decides its bits, apart from the request."""

from collections.abc import Iterable
from dataclasses import replace

from samesum import __version__
from samesum.core.adapters.versions import AdapterVersion
from samesum.core.digests import digest
from samesum.core.origins import LOCATIONS
from samesum.core.settings.settings import DEFAULT_TIMEOUT
from samesum.core.text.dates import with_date
from samesum.core.text.tokenizer import Tokenizer
from samesum.loaded import LoadedModel

_DIGITS = 16


def _text_rules(tokenizer: Tokenizer) -> object:
    """Return what turns a request's text into tokens. The date counts only in a template that prints it."""
    if not tokenizer.exists:
        return None
    loaded = tokenizer.loaded
    rust_tokenizer = getattr(loaded, "backend_tokenizer", None)
    vocabulary = rust_tokenizer.to_str() if rust_tokenizer else sorted(loaded.get_vocab().items())
    templates = loaded.chat_template if isinstance(loaded.chat_template, dict) else {"": loaded.chat_template or ""}
    return vocabulary, {name: with_date(text, tokenizer.date) for name, text in sorted(templates.items())}


def _unpromised_flags(model: LoadedModel) -> object:
    """Return what decides the bits beyond an origin. Where the batch does, that is every flag, and this release."""
    settings = model.settings
    if settings.keeps_bits_in_any_batch:
        return None
    return __version__, model.options.backend, replace(settings, timeout=DEFAULT_TIMEOUT, launcher=None)


class Fingerprints:
    """Gives the fingerprints of a model's answers. Making it hashes the weights, unless their digests are cached.

    `defaults` are the settings that a request gets unless it has its own.
    """

    def __init__(self, model: LoadedModel, defaults: object) -> None:
        self._model = model
        origin = model.origins.of_model().as_json()
        self._fixed = digest(
            (
                {name: value for name, value in origin.items() if name not in (*LOCATIONS, "weights")},
                _unpromised_flags(model),
                _text_rules(model.tokenizer),
                model.checkpoint.generation.end_tokens,
                defaults,
            )
        )

    def of(self, adapter: AdapterVersion | None, weight_versions: Iterable[int]) -> str:
        """Return the fingerprint of an answer whose tokens came from this adapter and these versions of the weights."""
        versions = sorted(set(weight_versions)) or [self._model.weight_version]
        weights = dict.fromkeys(map(self._model.origins.weights, versions))
        parts = (self._fixed, list(weights), adapter.digest if adapter else None)
        return f"samesum-{digest(parts)[:_DIGITS]}"
