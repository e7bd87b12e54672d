"""Decides how many pages each kind of cache should have. `Cache` holds their memory."""

from samesum.core.model.spec import CacheForm, ModelSpec
from samesum.core.scheduling.demand import CACHE_TOKENS
from samesum.core.scheduling.kinds.states import snapshot_slots
from samesum.core.scheduling.kinds.window_pages import pages_in_window
from samesum.core.scheduling.memory import most_states_on_cpu
from samesum.core.scheduling.steps import CacheSize, pages_for
from samesum.core.settings.settings import Settings


class PoolSize:
    """The size of one kind of cache. All layers of that kind have the same number of pages.

    Attributes:
        pages: The pages that have memory.
        asked_pages: The most that were asked for, which memory may not have allowed.
        page_bytes: The bytes of one page, over all the layers of this kind on this rank.
        reach: As in `Pool`.
    """

    def __init__(self, spec: ModelSpec, settings: Settings, page_bytes: int) -> None:
        self.pages = 0
        self.asked_pages = 0
        self.page_bytes = page_bytes
        self.reach = spec.context
        self._settings = settings

    def least_pages(self, token_pages: int) -> int:
        """Return the pages without which a sequence cannot run, if its tokens fill `token_pages`."""
        raise NotImplementedError

    def pages_to_ask_for(self, wanted: CacheSize) -> int:
        """Return the pages that go with a cache of the `wanted` size. They count only if above `asked_pages`."""
        raise NotImplementedError


class TokenPoolSize(PoolSize):
    """The size of the cache of layers that attend to every earlier token."""

    def least_pages(self, token_pages: int) -> int:
        return token_pages

    def pages_to_ask_for(self, wanted: CacheSize) -> int:
        if wanted.pages <= self.asked_pages:
            return wanted.pages
        least_growth = min(self.pages, pages_for(CACHE_TOKENS))
        return max(wanted.pages, self.pages + least_growth)


class WindowPoolSize(PoolSize):
    """The size of the cache of layers with a window. It holds a window for each sequence, and a step's tokens."""

    def __init__(self, spec: ModelSpec, settings: Settings, page_bytes: int) -> None:
        super().__init__(spec, settings, page_bytes)
        self.reach = spec.widest_window

    def least_pages(self, token_pages: int) -> int:
        return min(token_pages, pages_in_window(self.reach))

    def pages_to_ask_for(self, wanted: CacheSize) -> int:
        if not wanted.sequences:
            return wanted.pages
        step_pages = pages_for(self._settings.max_num_batched_tokens)
        return min(wanted.pages, wanted.sequences * pages_in_window(self.reach) + step_pages)


class StatePoolSize(PoolSize):
    """The number of slots for recurrent states: one for each sequence that may run, and the store of snapshots."""

    def __init__(self, spec: ModelSpec, settings: Settings, page_bytes: int) -> None:
        super().__init__(spec, settings, page_bytes)
        # The ranks' shards may differ in size, and their schedulers must agree.
        self._most_on_cpu = most_states_on_cpu(spec, settings.dtype)

    def least_pages(self, token_pages: int) -> int:
        return 1

    def pages_to_ask_for(self, wanted: CacheSize) -> int:
        if not wanted.sequences:
            return wanted.pages
        slots = wanted.sequences + snapshot_slots(wanted.sequences, self._settings)
        return slots if self._settings.device == "cuda" else min(slots, self._most_on_cpu)


POOL_SIZES: dict[CacheForm, type[PoolSize]] = {
    CacheForm.TOKEN_PAGES: TokenPoolSize,
    CacheForm.WINDOW_PAGES: WindowPoolSize,
    CacheForm.STATES: StatePoolSize,
}
