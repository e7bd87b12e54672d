"""What a request does to its logits before a token is drawn: masks, biases, and penalties on its new tokens.

The order is vLLM's, and each operation rounds to fp32:

1. A token that the grammar, `allowed_token_ids` or `min_tokens` rules out gets the logit -inf.
2. The bias is added.
3. The repetition penalty of the request's `Draw` is applied.
4. A token that was generated `count` times loses frequency_penalty * count, and then presence_penalty.

The best logit is found after these, so the weight of the likeliest token that is left never rounds to zero.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from samesum.core.errors import InputError
from samesum.core.numerics.constants import fp32
from samesum.core.scheduling.steps import Adjustment
from samesum.core.settings.sampling_params import SamplingParams, has_grammar
from samesum.core.text.decoding import Detokenizer
from samesum.core.text.grammars import GrammarMatcher, grammar_of


def _packed(is_allowed: np.ndarray) -> bytes:
    """Turn bool [V] into the mask of an `Adjustment`."""
    return np.packbits(is_allowed, bitorder="little").tobytes()


def _bias_arrays(bias_by_token: dict[int, float]) -> tuple[np.ndarray, np.ndarray]:
    return np.array(list(bias_by_token), np.int32), np.array(list(bias_by_token.values()), np.float32)


@dataclass(frozen=True)
class Constraints:
    """The settings of a request that change its logits, apart from those in its `Draw`. The numbers are fp32."""

    vocabulary: int
    min_tokens: int = 0
    late_tokens: tuple[int, ...] = ()  # they wait for `min_tokens`: the model's end tokens, and the stop tokens
    allowed_tokens: tuple[int, ...] | None = None
    biases: tuple[tuple[int, float], ...] = ()  # pairs of a token and its bias
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    grammar: str | None = None
    closing_tokens: tuple[int, ...] = ()  # they end the request, so a grammar allows them just where it is complete

    @cached_property
    def is_allowed(self) -> np.ndarray:
        """Return bool [V], which marks the `allowed_tokens`, or all tokens if there is no such list."""
        is_allowed = np.full(self.vocabulary, self.allowed_tokens is None)
        is_allowed[list(self.allowed_tokens or ())] = True
        return is_allowed

    @cached_property
    def fixed_mask(self) -> bytes:
        """Return the mask of a request with no grammar."""
        return b"" if self.allowed_tokens is None else _packed(self.is_allowed)

    @cached_property
    def bias_arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the tokens that have a bias, and their biases."""
        return _bias_arrays(dict(self.biases))

    @cached_property
    def early_bias_arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `bias_arrays` with -inf for the `late_tokens`, which takes far less room than a mask."""
        return _bias_arrays(dict(self.biases) | dict.fromkeys(self.late_tokens, -np.inf))

    def adjustment(self, generated: int, earlier: Sequence[int], grammar_mask: bytes = b"") -> Adjustment | None:
        """Return what changes the logits after so many new tokens, or None if nothing does.

        `earlier` has all but the last of those tokens, and is read only with a penalty.
        """
        is_early = generated < self.min_tokens and self.grammar is None  # a grammar's mask has `min_tokens` in it
        bias_tokens, biases = self.early_bias_arrays if is_early else self.bias_arrays
        mask = grammar_mask or self.fixed_mask
        is_penalised = generated > 0 and self.penalises
        if not (mask or biases.size or is_penalised):
            return None
        return Adjustment(
            mask=mask,
            bias_tokens=bias_tokens,
            biases=biases,
            earlier_generated=earlier if is_penalised else None,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
        )

    @property
    def penalises(self) -> bool:
        """Say whether the frequency or the presence penalty is on."""
        return bool(self.frequency_penalty or self.presence_penalty)


class GrammarMasks:
    """Makes the masks of one sequence that has a grammar. It never raises, since a rank serves other requests too.

    Once `mask_after` has returned no mask, the sequence must end: it has failed if `error` is set, and is complete
    otherwise.
    """

    def __init__(self, constraints: Constraints, detokenizer: Detokenizer) -> None:
        self.error: str | None = None
        self._constraints = constraints
        self._detokenizer = detokenizer
        self._matcher: GrammarMatcher | None = None
        self._generated = 0  # the tokens that the matcher has moved past
        self._mask = b""  # for the token after them

    def mask_after(self, tokens: Sequence[int], prompt_length: int = 0) -> bytes:
        """Return the mask for the token after these, or no bytes if none can follow. Later calls only add tokens."""
        new_tokens = tokens[prompt_length + self._generated :]
        if self.error is None and (new_tokens or self._matcher is None):
            try:
                self._mask = self._advance(new_tokens)
            except InputError as error:
                self.error = str(error)
                self._mask = b""
        return self._mask

    def _advance(self, new_tokens: Sequence[int]) -> bytes:
        """Move past new tokens, and return the next mask. A dead end raises InputError."""
        constraints = self._constraints
        if self._matcher is None:
            assert constraints.grammar is not None
            self._matcher = GrammarMatcher(constraints.grammar, self._detokenizer)
        if new_tokens:
            self._matcher.add(new_tokens)
            self._generated += len(new_tokens)
        is_complete = self._matcher.is_complete
        is_allowed = self._matcher.next_tokens(constraints.vocabulary)
        is_allowed[list(constraints.closing_tokens)] = is_complete
        is_allowed &= constraints.is_allowed
        if self._generated < constraints.min_tokens:
            goes_on = is_allowed.copy()
            goes_on[list(constraints.late_tokens)] = False
            if goes_on.any():  # otherwise the grammar wins, as in vLLM
                is_allowed = goes_on
        if is_allowed.any():
            return _packed(is_allowed)
        if is_complete:
            return b""
        raise InputError(
            "the grammar cannot go on: each token that it allows is a stop token, or is not in allowed_token_ids"
        )


def _require_first_token(constraints: Constraints, detokenizer: Detokenizer | None) -> None:
    """Raise InputError if the grammar is bad, or if no token can come first."""
    if constraints.grammar is not None:
        assert detokenizer
        masks = GrammarMasks(constraints, detokenizer)
        if not masks.mask_after(()):
            raise InputError(masks.error or "the grammar allows only an empty text, and no token can end that")
    elif constraints.min_tokens and not np.delete(constraints.is_allowed, list(constraints.late_tokens)).any():
        raise InputError("min_tokens cannot be reached, as each allowed token ends the text; allow another token")


def is_constrained(params: SamplingParams) -> bool:
    """Say whether a request with these settings needs `Constraints`."""
    has_penalty = params.presence_penalty or params.frequency_penalty
    return bool(
        params.min_tokens or has_penalty or params.logit_bias or params.allowed_token_ids or has_grammar(params)
    )


@lru_cache(maxsize=16)  # so that the requests of a call share one, which is checked and sent once
def constraints_of(
    params: SamplingParams, vocabulary: int, model_end_tokens: tuple[int, ...], detokenizer: Detokenizer | None
) -> Constraints:
    """Check these settings against a model, and return their constraints. Only a grammar needs the `detokenizer`."""
    for name, tokens in (("logit_bias", params.logit_bias), ("allowed_token_ids", params.allowed_token_ids)):
        if (token := max(tokens or (0,))) >= vocabulary:
            raise InputError(f"token {token} in {name} is out of range; the vocabulary is 0 to {vocabulary - 1}")
    stop_tokens = set(params.stop_token_ids or ())
    late_tokens = stop_tokens | {token for token in model_end_tokens if 0 <= token < vocabulary}
    constraints = Constraints(
        vocabulary=vocabulary,
        min_tokens=params.min_tokens,
        late_tokens=tuple(sorted(late_tokens)),
        allowed_tokens=None if params.allowed_token_ids is None else tuple(params.allowed_token_ids),
        biases=tuple(sorted((token, fp32(bias)) for token, bias in (params.logit_bias or {}).items())),
        frequency_penalty=fp32(params.frequency_penalty),
        presence_penalty=fp32(params.presence_penalty),
        grammar=grammar_of(params),
        closing_tokens=tuple(sorted(stop_tokens if params.ignore_eos else late_tokens)),
    )
    _require_first_token(constraints, detokenizer)
    return constraints
