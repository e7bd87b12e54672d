"""How large a KV cache requests ask for."""

from collections.abc import Iterable

from samesum.core.errors import InputError
from samesum.core.numerics.constants import KEY_BLOCK
from samesum.core.scheduling.requests import Request
from samesum.core.scheduling.steps import CacheSize, pages_for
from samesum.core.settings.settings import Settings

CACHE_TOKENS = 1 << 16  # the most on a CPU, unless one request needs more. On a GPU, its memory is the limit


def require_room(where: str, request: Request, settings: Settings) -> None:
    if settings.kv_cache_tokens and request.inputs > (room := pages_for(settings.kv_cache_tokens) * KEY_BLOCK):
        raise InputError(
            f"{where}: it needs {request.inputs} tokens of the KV cache, which holds {room}; raise --kv-cache-tokens"
        )


class Demand:
    """That of one replica's unfinished requests, kept up as they come and go."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._pages, self._longest, self._requests, self._peak = 0, 0, 0, pages_for(CACHE_TOKENS)

    def add(self, request: Request) -> None:
        self._pages, self._longest = self._pages + pages_for(request.inputs), max(self._longest, request.inputs)
        self._requests += 1

    def remove(self, request: Request) -> None:
        self._pages, self._requests = self._pages - pages_for(request.inputs), self._requests - 1
        if not self._pages:
            self._longest = 0

    def size(self, idle: int = 0) -> CacheSize:
        """Room for all that may run at once, and for the `idle` pages of earlier requests, up to the largest demand."""
        settings, alone = self._settings, pages_for(self._longest)
        others = self._longest, min(max(self._requests, 1), settings.max_num_seqs)
        if settings.kv_cache_tokens:
            return CacheSize(pages_for(settings.kv_cache_tokens), *others)
        at_once = min(self._pages, settings.max_num_seqs * alone)
        self._peak = max(self._peak, at_once)
        pages = at_once + min(idle, self._peak)
        return CacheSize(
            pages if settings.device == "cuda" else max(min(pages, pages_for(CACHE_TOKENS)), alone), *others
        )


def cache_size(requests: Iterable[Request], settings: Settings) -> CacheSize:
    demand = Demand(settings)
    for request in requests:
        demand.add(request)
    return demand.size()
