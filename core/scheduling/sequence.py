"""A request on its way through the scheduler."""

import math
import time
from array import array
from functools import cached_property

from samesum.core.numerics.constants import BEST_TOKEN, KEY_BLOCK, NO_TARGET
from samesum.core.scheduling.requests import Request, Result
from samesum.core.scheduling.steps import Chunk, pages_for
from samesum.core.text.decoding import Detokenizer
from samesum.core.text.stops import StopFinder


class Sequence:
    def __init__(self, id: int, request: Request) -> None:
        self.id, self.request, self.result, self.arrived = id, request, Result(), time.perf_counter()
        self.pages: tuple[int, ...] = ()
        self.window_pages: tuple[int, ...] = ()
        self.behind = 0  # of those, how many it has given back
        self.keys: list[bytes] = []  # of its full pages
        self.offered = 0  # of those, how many the cache knows of
        self.scheduled = 0  # tokens that are in the cache once the steps that have started end
        self.furthest = 0  # that `scheduled` has been
        self.next_target = request.first_target
        self.last_row = 0  # in the output of its latest step
        self._stop_finder: StopFinder | None = None

    @cached_property
    def tokens(self) -> "array[int]":
        """The inputs that are known: without one that a running step is about to give."""
        return array("i", self.request.prompt[: self.request.inputs])

    @property
    def will_grow(self) -> bool:
        return len(self.pages) < pages_for(self.request.inputs)

    def start_after(self, shared: int) -> int:
        """The first position to compute, with so many shared pages."""
        return min(shared * KEY_BLOCK, self.next_target - 1)

    def next_chunk(self, budget: int) -> Chunk:
        """A token gets a target only once, even if it is computed again."""
        request, start = self.request, self.scheduled
        tokens = tuple(self.tokens[start : start + budget]) or (~self.last_row,)
        self.scheduled = stop = start + len(tokens)
        wanted = range(self.next_target, stop + 1)
        targets = (BEST_TOKEN,) * len(wanted) if request.max_tokens else request.prompt[wanted.start : wanted.stop]
        self.next_target += len(wanted)
        draw = request.sampling.draw(stop) if request.sampling and wanted else None
        earlier = self.tokens[: stop - 1] if draw and draw.penalty != 1 else ()
        targets = (NO_TARGET,) * (len(tokens) - len(wanted)) + targets
        return Chunk(start, tokens, targets, self.pages, draw, earlier, self.id, self.window_pages)

    def stops_after(self, token: int, detokenizer: Detokenizer | None) -> bool:
        """Tell whether a new token ends the request. It must see each new token once, in order."""
        if self.request.stops_at(token):
            return True
        if not self.request.stop_texts:
            return False
        if self._stop_finder is None:
            assert detokenizer
            self._stop_finder = self.request.stop_finder(detokenizer)
        return self._stop_finder.add(token) is not None

    def note_top(self, tokens: list[int], logprobs: list[float]) -> None:
        """For the newest token. As in vLLM, that token is among them too."""
        pairs = zip(tokens[: self.request.top_logprobs], logprobs, strict=False)
        top = {token: logprob for token, logprob in pairs if logprob != -math.inf}
        self.result.top.append(top | {self.result.tokens[-1]: self.result.logprobs[-1]})
