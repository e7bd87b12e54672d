"""The kinds of cache that a model's layers need. Each is a class, which does the scheduler's bookkeeping for it."""

from collections.abc import Callable

from samesum.core.model.spec import CacheForm
from samesum.core.scheduling.kinds.kind import CacheKind
from samesum.core.scheduling.kinds.token_pages import TokenPages
from samesum.core.scheduling.kinds.window_pages import WindowPages
from samesum.core.scheduling.pages import Pages
from samesum.core.scheduling.steps import Pool, Runner

OTHER_KINDS: dict[CacheForm, Callable[[Pool], CacheKind]] = {CacheForm.WINDOW_PAGES: WindowPages}


def cache_kinds(runner: Runner, pages: Pages) -> list[CacheKind]:
    """Return the kinds of cache of a runner that has reserved its memory. The first one hands out `pages`."""
    return [TokenPages(pages), *(OTHER_KINDS[form](pool) for form, pool in runner.other_pools.items())]
