"""The messages between the host, which takes requests in, and the loop on each replica, which runs them."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from samesum.core.scheduling.requests import Request, Result
from samesum.core.scheduling.steps import CacheSize
from samesum.core.text.decoding import Detokenizer

STEPS_IN_A_TURN = 8  # after which the ranks hear of new requests, and replicas hand in their results


class SchedulerUpdate(NamedTuple):
    """What the replicas' schedulers have not heard of yet."""

    afresh: bool  # they must first forget their requests and their cached prefixes
    size: CacheSize  # that the cache should grow to
    added: list[dict[int, Request]]  # for each replica, its new requests by id
    aborted: Collection[int] = ()
    streamed: Collection[int] = ()  # the added requests whose every new token the host wants to hear of
    earlier: Mapping[int, Result] | None = None  # what added requests have generated before, and now go on from


class Turn(NamedTuple):
    """Asks the replicas to take in an update, and then to run steps until the `awaited` requests have ended.

    If none is awaited or the turn `is_short`, they run `most_steps` steps, and a replica that is the only one stops
    when any request ends.
    """

    update: SchedulerUpdate
    awaited: Collection[int] = ()
    tell_progress: bool = False  # after every step
    tell_results: bool = False  # of the awaited requests, as each ends, with the progress and the occupancy
    detokenizer: Detokenizer | None = None  # if the ranks need it, and lack it
    steps_between_looks: int | None = None  # how often the ranks look whether a signal asks them to return early
    is_short: bool = False  # the host holds requests back until an adapter's slot comes free
    most_steps: int = STEPS_IN_A_TURN


class NewTokens(NamedTuple):
    """What was added to a request's result since it was last told of."""

    start: int  # the index of the first of these in the result
    tokens: list[int]
    logprobs: list[float]
    top: Sequence[dict[int, float]] = ()  # if the request asked for the likeliest tokens
    result: Result | None = None  # the whole, if the request has ended

    @classmethod
    def after(cls, start: int, result: Result, *, has_ended: bool = False) -> "NewTokens":
        """Return what a result holds after its first `start` tokens."""
        whole = result if has_ended else None
        return cls(start, result.tokens[start:], result.logprobs[start:], result.top[start:], whole)


class Occupancy(NamedTuple):
    """How busy a replica is, or all replicas together."""

    running: int = 0  # requests that hold pages
    waiting: int = 0  # the other unfinished requests
    pages_in_use: int = 0  # of the cache for every token. A page that only keeps a prefix for later is not in use
    pages: int = 0  # that this cache has now


class StepNews(NamedTuple):
    """What a step has done. A replica sends it during a turn only if the host has asked for some of it."""

    tokens: int  # of the requests' `inputs`, those that were run for the first time, or made needless
    finished: dict[int, Result]  # by id
    new_tokens: dict[int, NewTokens]  # by the id of a streamed request, or as a turn ends, of any unfinished one
    occupancies: Mapping[int, Occupancy] | None = None  # of the replica that tells this, by its number


class TurnReport(NamedTuple):
    """A replica's answer to a `Turn`."""

    finished: dict[int, Result]  # by id
    idle_pages: int  # that hold a prefix, and have no user
    counts: Counter[str]  # of what ran in this turn
    new_tokens: Mapping[int, NewTokens] | None = None  # of unfinished requests by id, unless the news had them
    occupancy: Occupancy = Occupancy()
