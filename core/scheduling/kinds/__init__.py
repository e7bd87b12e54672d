"""The kinds of cache that a model's layers need. Each is a class, which does the scheduler's bookkeeping for it."""

from samesum.core.scheduling.kinds.kind import CacheKind
from samesum.core.scheduling.kinds.token_pages import TokenPages
from samesum.core.scheduling.kinds.window_pages import WindowPages
from samesum.core.scheduling.pages import Pages
from samesum.core.scheduling.steps import Runner


def cache_kinds(runner: Runner, pages: Pages) -> list[CacheKind]:
    """Return the kinds of cache of a runner that has reserved its memory. The first one hands out `pages`."""
    kinds: list[CacheKind] = [TokenPages(pages)]
    if runner.window_cache:
        kinds.append(WindowPages(runner.window_cache))
    return kinds
