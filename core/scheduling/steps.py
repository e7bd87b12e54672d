"""One forward pass, as both backends take it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from samesum.core.numerics.constants import KEY_BLOCK, NO_TARGET
from samesum.core.numerics.formats import ceil_div
from samesum.core.scheduling.sampling import Draw

MAX_STEP_TOKENS = 1 << 18  # whatever the settings allow


@dataclass(frozen=True)
class Chunk:
    """Consecutive tokens of one sequence, whose earlier tokens are in the cache.

    The token `~k`, which is negative, stands for entry k of the tokens that the step before this one gives.
    """

    start: int  # the position of the first token
    tokens: tuple[int, ...]
    targets: tuple[int, ...]  # for each token, whose logprob is wanted next: a token, BEST_TOKEN or NO_TARGET
    pages: tuple[int, ...]  # the sequence's pages of the KV cache
    draw: Draw | None = None  # for each token with a target
    earlier: Sequence[int] = ()  # the sequence's tokens before the last of these, if the draw has a penalty
    request: int = 0  # the id that the scheduler knows it by
    window_pages: tuple[int, ...] = ()  # those of layers with a window, if they have others. It may hide the first ones

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    @property
    def outputs(self) -> int:
        """Count its rows in the step's output: one for each target."""
        return len(self.targets) - self.targets.count(NO_TARGET)


class StepOutput(NamedTuple):
    """One entry for each token of the step that has a target."""

    tokens: np.ndarray  # int64: the target, with BEST_TOKEN resolved
    logprobs: np.ndarray  # float32
    best: np.ndarray  # int64: the most likely token
    top_tokens: np.ndarray  # int64 [rows n], the likeliest first; n may be more than a draw asked for
    top_logprobs: np.ndarray  # float32 [rows n], -inf for a token that cannot be drawn
    hidden: np.ndarray | None = None  # [rows, D] after the final norm, if asked for


class CacheSize(NamedTuple):
    """The size of one replica's KV cache."""

    pages: int
    longest: int  # tokens in the longest sequence
    sequences: int = 0  # the most that run at once. With 0, layers with a window get all the pages too

    @property
    def tokens(self) -> int:
        return self.pages * KEY_BLOCK


class WindowCache(NamedTuple):
    """The pages of the layers with a window. They are numbered apart, and need not hold a whole sequence."""

    keys: int  # how many the widest window sees
    pages: int = 0

    @property
    def most_pages(self) -> int:
        """Return the most pages that one token reads."""
        return pages_for(self.keys - 1) + 1

    def first_page(self, position: int) -> int:
        """Return the index of the first page that the token at this position reads."""
        return max(position + 1 - self.keys, 0) // KEY_BLOCK

    def demand(self, size: CacheSize, step_tokens: int) -> int:
        """Return the pages that these layers need: a window for each running sequence, and one step's tokens."""
        if not size.sequences:
            return size.pages
        return min(size.pages, size.sequences * self.most_pages + pages_for(step_tokens))


class Runner(Protocol):
    """Runs the scheduler's steps through a model, and owns the memory of its cache."""

    window_cache: WindowCache | None = None  # after `reserve`. With None, all layers take a chunk's `pages`

    def step(self, chunks: Sequence[Chunk], *, keep_hidden: bool = False) -> StepOutput:
        """Run one step, and wait for its output."""

    def start(self, chunks: Sequence[Chunk]) -> Callable[[], StepOutput]:
        """Start a step, and return a function that waits for its output. The next may be started before that."""

    def reserve(self, size: CacheSize) -> int:
        """Grow the cache as far toward `size` as memory allows, keep what it holds, and return its number of pages."""

    def finish(self) -> None:
        """Return when the other DP replicas have no steps left either."""


class StepByStep(Runner):
    """The base of a runner that is done with a step when `step` returns, and whose cache has no size."""

    _last_tokens: np.ndarray  # of the latest step's output

    def _with_known_token(self, chunk: Chunk) -> Chunk:
        """Replace a reference to the latest step's output by the token itself."""
        if chunk.tokens[0] >= 0:
            return chunk
        return replace(chunk, tokens=(int(self._last_tokens[~chunk.tokens[0]]),))

    def start(self, chunks: Sequence[Chunk]) -> Callable[[], StepOutput]:
        output = self.step([self._with_known_token(chunk) for chunk in chunks])
        self._last_tokens = output.tokens
        return lambda: output

    def reserve(self, size: CacheSize) -> int:
        return size.pages

    def finish(self) -> None:
        pass


def pages_for(tokens: int) -> int:
    """Return the number of pages that hold so many tokens."""
    return ceil_div(tokens, KEY_BLOCK)
