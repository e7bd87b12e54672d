"""The `system_fingerprint` of an answer: a digest of all that decides its bits, apart from the request."""

import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from samesum import __version__
from samesum.core.adapters.versions import AdapterVersion
from samesum.core.digests import digest
from samesum.core.model.storage import Stored
from samesum.core.settings.settings import DEFAULT_TIMEOUT
from samesum.core.text.dates import with_date
from samesum.core.text.tokenizer import Tokenizer
from samesum.loaded import LoadedModel

_READERS = 8  # threads
_DIGITS = 16


def _checksum(stored: Stored) -> int:
    return zlib.crc32(np.ascontiguousarray(stored.mapped()).reshape(-1).view(np.uint8).data)


def _text_rules(tokenizer: Tokenizer) -> object:
    """Return what turns a request's text into tokens. The date counts only in a template that prints it."""
    if not tokenizer.exists:
        return None
    loaded = tokenizer.loaded
    rust_tokenizer = getattr(loaded, "backend_tokenizer", None)
    vocabulary = rust_tokenizer.to_str() if rust_tokenizer else sorted(loaded.get_vocab().items())
    templates = loaded.chat_template if isinstance(loaded.chat_template, dict) else {"": loaded.chat_template or ""}
    return vocabulary, {name: with_date(text, tokenizer.date) for name, text in sorted(templates.items())}


def _order_of_sums(model: LoadedModel) -> object:
    """Return the flags that decide the bits. Where the batch does too, that is all of them, and this release."""
    settings = model.settings
    if settings.keeps_bits_in_any_batch:
        return settings.bits_version, None if settings.in_leaves else settings.tp, settings.reduction
    return __version__, model.options.backend, replace(settings, timeout=DEFAULT_TIMEOUT, launcher=None)


class Fingerprints:
    """Gives the fingerprints of a model's answers. Making it reads every weight once.

    `defaults` are the settings that a request gets unless it has its own.
    """

    def __init__(self, model: LoadedModel, defaults: object) -> None:
        self._model = model
        checkpoint = model.checkpoint
        self._fixed = digest(
            (
                replace(checkpoint.spec, context=1, dtype=model.settings.dtype),  # its length changes no bit
                None if checkpoint.files else checkpoint.seed,
                [(name, scales.tobytes()) for name, scales in sorted(checkpoint.weight_scales.items())],
                model.calibration,
                sorted(checkpoint.input_scales.items()),
                model.backend.device_kind(),
                _order_of_sums(model),
                _text_rules(model.tokenizer),
                checkpoint.generation.end_tokens,
                defaults,
            )
        )
        self._checksums: dict[str, int] = {}  # of the tensors that the model has now
        self._weight_digests: dict[int, str] = {}  # by weight version
        self.note_weights(checkpoint.files | checkpoint.updates)

    def note_weights(self, tensors: dict[str, Stored]) -> None:
        """Take these tensors as the ones that are new in the model's present version of its weights."""
        with ThreadPoolExecutor(_READERS) as readers:
            self._checksums |= zip(tensors, readers.map(_checksum, tensors.values()), strict=True)
        self._weight_digests[self._model.weight_version] = digest(sorted(self._checksums.items()))

    def of(self, adapter: AdapterVersion | None, weight_versions: Iterable[int]) -> str:
        """Return the fingerprint of an answer whose tokens came from this adapter and these versions of the weights."""
        known_versions = list(self._weight_digests)
        weights = [
            self._weight_digests[max(known for known in known_versions if known <= version)]
            for version in sorted(set(weight_versions)) or known_versions[-1:]
        ]
        parts = (self._fixed, list(dict.fromkeys(weights)), adapter.digest if adapter else None)
        return f"samesum-{digest(parts)[:_DIGITS]}"
