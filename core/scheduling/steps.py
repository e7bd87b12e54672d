"""One forward pass, as both backends take it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np

from samesum.core.adapters.adapter import NO_ADAPTER, Adapter
from samesum.core.model.spec import CacheForm
from samesum.core.numerics.constants import KEY_BLOCK, NO_TARGET
from samesum.core.numerics.formats import ceil_div
from samesum.core.scheduling.sampling import Draw

MAX_STEP_TOKENS = 1 << 18  # whatever the settings allow

OtherPages = Mapping[CacheForm, tuple[int, ...]]  # a sequence's pages in each `Pool`

NO_SLOT = -1


class StateSlots(NamedTuple):
    """Where a chunk's recurrent state comes from, and where it is saved. A slot means the same in every such layer.

    Within a step, no chunk reads or writes a slot that another chunk writes. Unlike keys and values, a state that is
    updated in place changes again if its step is run again.
    """

    source: int = NO_SLOT  # has the state before the chunk's first token. With NO_SLOT that is zeros
    target: int = NO_SLOT  # gets the state after its last token, and may be the source
    snapshot: int = NO_SLOT  # also gets a state: that after the sequence's first `snapshot_at` tokens
    snapshot_at: int = 0  # it counts only if it is above the chunk's start, and not above its stop


class Adjustment(NamedTuple):
    """What changes the logits of a row before its token is drawn. `constraints` gives the order."""

    mask: bytes  # bit k of byte b is set if the token 8b + k may be drawn. With no bytes, all may
    bias_tokens: np.ndarray  # int32
    biases: np.ndarray  # float32
    earlier_generated: Sequence[int] | None  # the new tokens before the row's own, or None for no penalties
    frequency_penalty: float
    presence_penalty: float


class Redraws(NamedTuple):
    """What differs between the targets of a chunk in which each of them draws a token. Each field has one for each."""

    uniforms: Sequence[float]  # in place of that of the chunk's draw
    adjustments: Sequence[Adjustment | None]  # or none at all, if the request has no constraints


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
    other_pages: OtherPages = field(default_factory=dict, hash=False)  # a kind that it lacks takes `pages`
    adapter: int = NO_ADAPTER  # the slot of the adapter that its rows run with
    state: StateSlots | None = None  # see `state_slots`
    adjustment: Adjustment | None = None  # only of a chunk whose one target is its last token's
    redraws: Redraws | None = None

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    @property
    def state_slots(self) -> StateSlots:
        """Return `state`, without a snapshot that lies outside the chunk.

        If it has none, the sequence's slot has the number of its first page, and with no pages nothing is saved.
        """
        if self.state is None:
            slot = self.pages[0] if self.pages else NO_SLOT
            return StateSlots(slot if self.start else NO_SLOT, slot)
        if self.state.snapshot == NO_SLOT or self.start < self.state.snapshot_at <= self.stop:
            return self.state
        return StateSlots(self.state.source, self.state.target)

    def after(self, rows: int) -> "Chunk":
        """Return the chunk without its first `rows` tokens, which run before it. Its targets stay as they are."""
        state = self.state and self.state._replace(source=self.state.target)
        return replace(self, start=self.start + rows, tokens=self.tokens[rows:], state=state)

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
    entropies: np.ndarray  # float32 [rows 1] if a draw asks for them, and otherwise [rows 0]
    hidden: np.ndarray | None = None  # [rows, D] after the final norm, if asked for


class CacheSize(NamedTuple):
    """The size of one replica's KV cache."""

    pages: int
    longest: int  # tokens in the longest sequence
    sequences: int = 0  # the most that run at once. With 0, every other pool gets as many pages

    @property
    def tokens(self) -> int:
        return self.pages * KEY_BLOCK


class Pool(NamedTuple):
    """The memory that a runner has reserved for a kind of cache other than the pages for every token.

    Its pages are numbered apart, and need not hold a whole sequence. In a pool of states, a page is one slot.
    """

    pages: int
    reach: int  # the most tokens whose entries one token reads, its own included


class Runner(Protocol):
    """Runs the scheduler's steps through a model, and owns the memory of its cache."""

    other_pools: Mapping[CacheForm, Pool] = {}  # after `reserve`. Layers with no pool take a chunk's `pages`

    def step(self, chunks: Sequence[Chunk], *, keep_hidden: bool = False) -> StepOutput:
        """Run one step, and wait for its output."""

    def start(self, chunks: Sequence[Chunk]) -> Callable[[], StepOutput]:
        """Start a step, and return a function that waits for its output. The next may be started before that."""

    def reserve(self, size: CacheSize) -> int:
        """Grow the cache as far toward `size` as memory allows, keep what it holds, and return its number of pages."""

    def set_adapter(self, slot: int, adapter: Adapter | None) -> None:
        """Put an adapter into a slot from 1 to `max_loras`, in place of what it held. None empties the slot."""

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

    def set_adapter(self, slot: int, adapter: Adapter | None) -> None:
        raise NotImplementedError(f"{type(self).__name__} runs no adapters")

    def finish(self) -> None:
        pass


def pages_for(tokens: int) -> int:
    """Return the number of pages that hold so many tokens."""
    return ceil_div(tokens, KEY_BLOCK)
