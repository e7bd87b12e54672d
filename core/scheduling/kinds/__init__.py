"""The kinds of cache that a model's layers need. Each is a class, which does the scheduler's bookkeeping for it."""

from collections.abc import Callable

from samesum.core.model.spec import CacheForm
from samesum.core.scheduling.kinds.kind import CacheKind
from samesum.core.scheduling.kinds.states import States
from samesum.core.scheduling.kinds.token_pages import TokenPages
from samesum.core.scheduling.kinds.window_pages import WindowPages
from samesum.core.scheduling.pages import Pages
from samesum.core.scheduling.steps import Pool, Runner
from samesum.core.settings.settings import Settings

# The states come last, as they must know where a chunk ends.
OTHER_KINDS: dict[CacheForm, Callable[[Pool, Pages, Settings], CacheKind]] = {
    CacheForm.WINDOW_PAGES: lambda pool, token_pages, settings: WindowPages(pool),
    CacheForm.STATES: lambda pool, token_pages, settings: States(token_pages, settings),
}


def cache_kinds(runner: Runner, pages: Pages, settings: Settings) -> list[CacheKind]:
    """Return the kinds of cache of a runner that has reserved its memory. The first one hands out `pages`."""
    pools = runner.other_pools
    return [
        TokenPages(pages),
        *(make(pools[form], pages, settings) for form, make in OTHER_KINDS.items() if form in pools),
    ]
