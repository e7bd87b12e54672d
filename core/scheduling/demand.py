"""Works out how large a KV cache the requests need."""

from collections.abc import Iterable

from samesum.core.errors import InputError
from samesum.core.numerics.constants import KEY_BLOCK
from samesum.core.scheduling.requests import Request
from samesum.core.scheduling.steps import CacheSize, pages_for
from samesum.core.settings.settings import Settings

CACHE_TOKENS = 1 << 16  # the most on a CPU, unless one request needs more. On a GPU, its memory is the limit


def require_room(where: str, request: Request, settings: Settings) -> None:
    """Raise InputError if the cache has a fixed size that this request does not fit. `where` names the request."""
    if settings.kv_cache_tokens and request.inputs > (room := pages_for(settings.kv_cache_tokens) * KEY_BLOCK):
        raise InputError(
            f"{where}: it needs {request.inputs} tokens of the KV cache, which holds {room}; raise --kv-cache-tokens"
        )


def room_for_new_tokens(prompt_length: int, context: int, settings: Settings) -> int:
    """Return the most tokens that can follow a prompt: in the model's context, and in a cache of a fixed size."""
    longest = context
    if settings.kv_cache_tokens:
        longest = min(context, pages_for(settings.kv_cache_tokens) * KEY_BLOCK + 1)  # the last token is never cached
    return longest - prompt_length


class Demand:
    """The cache that one replica's unfinished requests need, kept up to date as they come and go."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._requests = 0
        self._pages = 0  # for all of them at their full lengths
        self._longest = 0  # tokens of any request since there was last none
        self._peak_pages = pages_for(CACHE_TOKENS)

    def add(self, request: Request) -> None:
        self._requests += 1
        self._pages += pages_for(request.inputs)
        self._longest = max(self._longest, request.inputs)

    def remove(self, request: Request) -> None:
        self._requests -= 1
        self._pages -= pages_for(request.inputs)
        if not self._pages:
            self._longest = 0

    def size(self, idle: int = 0) -> CacheSize:
        """Return a size with room for all the requests that may run at once.

        It also keeps the `idle` pages, which hold earlier requests' prefixes, up to the largest demand so far.
        """
        settings = self._settings
        sequences = min(max(self._requests, 1), settings.max_num_seqs)
        if settings.kv_cache_tokens:
            return CacheSize(pages_for(settings.kv_cache_tokens), self._longest, sequences)
        pages_of_longest = pages_for(self._longest)
        at_once = min(self._pages, settings.max_num_seqs * pages_of_longest)
        self._peak_pages = max(self._peak_pages, at_once)
        pages = at_once + min(idle, self._peak_pages)
        if settings.device != "cuda":
            pages = max(min(pages, pages_for(CACHE_TOKENS)), pages_of_longest)
        return CacheSize(pages, self._longest, sequences)


def cache_size(requests: Iterable[Request], settings: Settings) -> CacheSize:
    """Return the size of the cache that one replica needs for these requests."""
    demand = Demand(settings)
    for request in requests:
        demand.add(request)
    return demand.size()
