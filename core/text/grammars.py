"""Finds the tokens that a JSON schema, a regex or a list of choices allows next, with the llguidance library.

The library's limits count work and not time, so the host and every rank come to the same masks and the same errors.
It is loaded only when a request has a grammar.
"""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer as RustTokenizer

from samesum.core.errors import InputError
from samesum.core.settings.sampling_params import SamplingParams
from samesum.core.text.decoding import Detokenizer
from samesum.core.text.grammar_trial import trial_failure

REQUIREMENT = "llguidance>=1.9,<2"
# Where only one text can follow, the library would otherwise allow only the tokenizer's own way to split it.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
_LIBRARY_END_TOKEN = "<|the end of a grammar|>"


def _library() -> Any:
    """Import llguidance, or raise InputError if it is missing."""
    try:
        import llguidance
    except ImportError:
        raise InputError(f"json_schema, regex and choice need llguidance; run: pip install '{REQUIREMENT}'") from None
    return llguidance


def _rules_of(params: SamplingParams) -> str | None:
    """Write the `json_schema`, `regex` or `choice` of these settings in the library's syntax."""
    if params.json_schema is not None:
        return f"start: %json {params.json_schema}"
    if params.regex is not None:
        return f"start: /{_library().regex_to_lark(params.regex, 'd') or '()'}/"
    if params.choice is not None:
        # As one terminal they are not bound by the parser's limit on alternatives.
        choices = " | ".join(json.dumps(text, ensure_ascii=False) for text in params.choice)
        return "start: CHOICE\nCHOICE: " + choices.replace("\x7f", r"\u007f")  # which only JSON takes unescaped
    return None


def grammar_of(params: SamplingParams) -> str | None:
    """Return the grammar of these settings, or None if they have none. One that is too large raises InputError."""
    rules = _rules_of(params)
    if rules is None:
        return None
    _library()
    grammar = _OPTIONS + rules
    if failure := trial_failure(grammar):
        raise InputError(f"the grammar is refused: {failure}")
    return grammar


class _Vocabulary(NamedTuple):
    """The library's table of each token's bytes."""

    tokenizer: Any
    text_tokens: int  # how many tokens the model's tokenizer has. The library's end token comes after them


@lru_cache(maxsize=2)  # it takes about a second, and the ranks get a new detokenizer whenever they start afresh
def _vocabulary_from_json(tokenizer_json: str, text_tokens: int) -> _Vocabulary:
    """Build the table. It gets an end token of its own, because a model may have none and a request several."""
    fields = json.loads(tokenizer_json)
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    fields["added_tokens"].append({"id": text_tokens, "content": _LIBRARY_END_TOKEN, "special": True, **flags})
    fields |= {"padding": None, "truncation": None}
    library = _library()
    try:
        return _Vocabulary(library.LLTokenizer(json.dumps(fields), eos_token=text_tokens), text_tokens)
    except ValueError as error:
        raise InputError(f"grammars do not work with this model's tokenizer: {error!s:.200}") from None


@lru_cache(maxsize=2)
def _vocabulary_of(detokenizer: Detokenizer) -> _Vocabulary:
    backend = detokenizer.backend
    if not isinstance(backend, RustTokenizer):
        raise InputError("grammars need a tokenizer that the tokenizers library runs; give the model a tokenizer.json")
    return _vocabulary_from_json(backend.to_str(), max(backend.get_vocab().values()) + 1)


@lru_cache(maxsize=16)
def _compiled(grammar: str, vocabulary: _Vocabulary) -> Any:
    """Return a matcher to copy from. It is never used itself: what it cached would move a later request's limits."""
    library = _library()
    limits = library.LLParserLimits(verbose_errors=False)
    return library.LLMatcher(vocabulary.tokenizer, grammar, log_level=0, limits=limits)


class GrammarMatcher:
    """Follows one generation through a grammar. A grammar that is bad or too complex raises InputError."""

    def __init__(self, grammar: str, detokenizer: Detokenizer) -> None:
        vocabulary = _vocabulary_of(detokenizer)
        self._text_tokens = vocabulary.text_tokens
        self._matcher = _compiled(grammar, vocabulary).deep_copy()
        self._require_no_error("the grammar is refused")

    def _require_no_error(self, summary: str) -> None:
        """Raise InputError with the library's reason, less its quotation of the grammar, if it has failed."""
        if not self._matcher.is_error():
            return
        lines = re.sub(r"^at \d+\(\d+\): |<non-verbose/>", "", self._matcher.get_error()).splitlines()
        reason = " ".join(f"{line:.160}" for line in lines if line and not line.startswith(" "))
        if reason.startswith("NoExtension"):
            reason = "no token of the model can continue its text"
        raise InputError(f"{summary}: {reason:.300}")

    def add(self, tokens: Sequence[int]) -> None:
        """Move past these new tokens."""
        self._matcher.consume_tokens(list(tokens))
        self._require_no_error("the grammar cannot go on")

    @property
    def is_complete(self) -> bool:
        """Say whether the text so far matches the whole grammar, so that it may end here."""
        return self._matcher.is_accepting()

    def next_tokens(self, vocabulary: int) -> np.ndarray:
        """Return bool [vocabulary]: the tokens after which the text can still match. No special token is among them."""
        packed = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._require_no_error("the grammar cannot go on")
        is_allowed = np.zeros(vocabulary, bool)
        count = min(vocabulary, self._text_tokens)
        is_allowed[:count] = np.unpackbits(packed, count=count, bitorder="little")
        return is_allowed
