"""A request on its way through the scheduler."""

import math
import time
from array import array
from functools import cached_property

from samesum.core.adapters.adapter import NO_ADAPTER
from samesum.core.model.spec import CacheForm
from samesum.core.numerics.constants import BEST_TOKEN, KEY_BLOCK, NO_TARGET
from samesum.core.scheduling.constraints import Constraints, GrammarMasks
from samesum.core.scheduling.messages import NewTokens
from samesum.core.scheduling.pages import extend_keys
from samesum.core.scheduling.requests import Request, Result
from samesum.core.scheduling.sampling import GREEDY
from samesum.core.scheduling.steps import Adjustment, Chunk, OtherPages, Redraws, StateSlots, pages_for
from samesum.core.text.decoding import Detokenizer
from samesum.core.text.stops import StopFinder


class Sequence:
    """The scheduler's state for one request: its tokens so far, its pages, and how far it has been computed."""

    def __init__(self, id: int, request: Request, *, streamed: bool = False) -> None:
        self.id = id
        self.request = request
        self.streamed = streamed  # whether the host hears of each new token
        self.slot = request.adapter.slot if request.adapter else NO_ADAPTER
        self.result = Result()
        self.told = 0  # how many of the result's tokens the host knows
        self.arrived = time.perf_counter()

        self.pages: tuple[int, ...] = ()
        self.other_pages: OtherPages = {}
        self.state: StateSlots | None = None  # for its next chunk
        self.keys: list[bytes] = []  # of its full pages
        self.offered = 0  # how many of its full pages other sequences can find

        self.scheduled = 0  # tokens that are in the cache once the steps that have started end
        self.furthest = 0  # the most that `scheduled` has been, also before a preemption
        self.next_target = request.first_target  # the position of the next token whose logprob is wanted
        self.last_row = 0  # its last row in the output of its latest step
        self._stop_finder: StopFinder | None = None
        self.grammar_masks: GrammarMasks | None = None  # the scheduler sets it, if the request has a grammar

    @cached_property
    def tokens(self) -> "array[int]":
        """Return the inputs that are known so far, which lack a token that a running step is about to give."""
        return array("i", self.request.prompt[: self.request.inputs])

    def go_on_from(self, earlier: Result, detokenizer: Detokenizer | None) -> None:
        """Take over the tokens that the request generated under another scheduler. None of them has ended it."""
        self.result = Result(list(earlier.tokens), list(earlier.logprobs), list(earlier.top))
        self.told = len(earlier.tokens)
        self.next_target += len(earlier.tokens)
        for token in earlier.tokens:
            self.tokens.append(token)
            self.stops_after(token, detokenizer)

    def take_new_tokens(self, *, has_ended: bool = False) -> NewTokens:
        """Return the tokens that the host does not know yet, and count them as told."""
        new_tokens = NewTokens.after(self.told, self.result, has_ended=has_ended)
        self.told = len(self.result.tokens)
        return new_tokens

    @property
    def will_grow(self) -> bool:
        """Say whether it needs another page to reach its greatest length."""
        return len(self.pages) < pages_for(self.request.inputs)

    def extend_keys(self) -> list[bytes]:
        """Bring `keys` up to date with the tokens that are known, and return it."""
        return extend_keys(self.keys, self.tokens, self.request.key_before_prompt)

    def set_other_pages(self, form: CacheForm, pages: tuple[int, ...]) -> None:
        """Replace its pages in one pool. Chunks share the mapping without a copy, so it is never changed in place."""
        self.other_pages = {**self.other_pages, form: pages}

    def start_after(self, shared_pages: int) -> int:
        """Return the first position to compute, if so many of its first pages come from the cache."""
        return min(shared_pages * KEY_BLOCK, self.next_target - 1)

    def next_chunk(self, budget: int) -> Chunk:
        """Schedule up to `budget` more tokens. A token gets a target only once, even if it is computed again."""
        request = self.request
        start = self.scheduled
        # If the next token is not known yet, the chunk names the row of the running step that gives it.
        tokens = tuple(self.tokens[start : start + budget]) or (~self.last_row,)
        stop = start + len(tokens)
        self.scheduled = stop

        wanted = range(self.next_target, stop + 1)
        self.next_target += len(wanted)
        draws_tokens = request.max_tokens or request.redraws_after
        targets = (BEST_TOKEN,) * len(wanted) if draws_tokens else request.prompt[wanted.start : wanted.stop]
        targets = (NO_TARGET,) * (len(tokens) - len(wanted)) + targets

        draw = request.sampling.draw(stop) if request.sampling and wanted else None
        earlier = self.tokens[: stop - 1] if draw and draw.penalty != 1 else ()
        redraws = self._redraws(wanted) if request.redraws_after and wanted else None
        constraints = None if redraws else request.constraints
        adjustment = self._adjustment(constraints, stop) if constraints and wanted else None
        return Chunk(
            start,
            tokens,
            targets,
            self.pages,
            draw,
            earlier,
            self.id,
            self.other_pages,
            self.slot,
            self.state,
            adjustment,
            redraws,
        )

    def _redraws(self, positions: range) -> Redraws:
        """Return what decoding did at each of these positions, given the tokens that the request has before it."""
        sampling = self.request.sampling
        constraints = self.request.constraints
        return Redraws(
            uniforms=[(sampling.draw(position) if sampling else GREEDY).uniform for position in positions],
            adjustments=[self._adjustment(constraints, position) for position in positions] if constraints else (),
        )

    def _adjustment(self, constraints: Constraints, position: int) -> Adjustment | None:
        """Return what changes the logits of the token at this position. A grammar must know all tokens before it."""
        prompt_length = self.request.redraws_after or len(self.request.prompt)
        earlier = self.tokens[prompt_length : position - 1] if constraints.penalises else ()
        grammar_mask = b""
        if self.grammar_masks:
            assert len(self.tokens) >= position
            tokens = self.tokens[:position] if self.request.redraws_after else self.tokens
            grammar_mask = self.grammar_masks.mask_after(tokens, prompt_length)
        return constraints.adjustment(position - prompt_length, earlier, grammar_mask)

    def stops_after(self, token: int, detokenizer: Detokenizer | None) -> bool:
        """Tell whether a new token ends the request. It must see each new token once, after `tokens` has got it."""
        if self.request.stops_at(token):
            return True
        if self.request.stop_texts and self._completes_stop_text(token, detokenizer):
            return True
        if self.grammar_masks is None or self.grammar_masks.mask_after(self.tokens, len(self.request.prompt)):
            return False
        self.result.error = self.grammar_masks.error
        self.result.completes_grammar = self.grammar_masks.error is None
        return True

    def _completes_stop_text(self, token: int, detokenizer: Detokenizer | None) -> bool:
        if self._stop_finder is None:
            assert detokenizer
            self._stop_finder = self.request.stop_finder(detokenizer)
        return self._stop_finder.add(token) is not None

    def note_top(self, tokens: list[list[int]], logprobs: list[list[float]]) -> None:
        """Store the likeliest tokens in each of the newest places. As in vLLM, a place's token is among them too."""
        result = self.result
        for place_tokens, place_logprobs in zip(tokens, logprobs, strict=True):
            pairs = zip(place_tokens[: self.request.top_logprobs], place_logprobs, strict=False)
            top = {token: logprob for token, logprob in pairs if logprob != -math.inf}
            place = len(result.top)
            result.top.append(top | {result.tokens[place]: result.logprobs[place]})
