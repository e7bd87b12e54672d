"""What ranks answer to a job, and which of their errors was the first cause."""

import sys
import traceback
from collections.abc import Mapping
from typing import Any, NamedTuple
from unittest import SkipTest

from samesum.core.errors import InputError, RankError
from samesum.torch_backend.ranks.shipping import pack, unpack


class Reply(NamedTuple):
    """What a rank sends back for a job."""

    result: Any = None
    error: BaseException | None = None
    trace: str = ""
    retired: str | None = None  # why the rank's group can no longer be used


class SurvivedFailure(Exception):
    """A job with `keep_alive` has failed, and all ranks still live. The next job must reconnect them."""

    def __init__(self, cause: BaseException) -> None:
        super().__init__(cause)
        self.cause = cause


def packed_failure(error: BaseException) -> bytes:
    """Pack the reply of a rank whose job has raised."""
    trace = "".join(traceback.format_exception(error))
    if "pytest" in sys.modules and isinstance(error, sys.modules["pytest"].skip.Exception):
        error = SkipTest(str(error))  # pytest's own class does not survive pickling
    try:
        packed = pack(Reply(error=error, trace=trace))
        unpack(packed)
    except Exception:  # not every exception survives pickling
        packed = pack(Reply(error=RuntimeError(f"{type(error).__name__}: {error}"), trace=trace))
    return packed


def is_own_fault(reply: Reply) -> bool:
    """Say whether a rank failed by itself. A `RankError` may only follow from a peer's failure."""
    return reply.error is not None and not isinstance(reply.error, RankError)


def _as_callers_error(rank: int, reply: Reply) -> BaseException:
    """Turn a rank's error into the one to raise. An unexpected one becomes a `RankError` with its trace."""
    if isinstance(reply.error, SkipTest) and "pytest" in sys.modules:
        return sys.modules["pytest"].skip.Exception(str(reply.error))
    if isinstance(reply.error, InputError | RankError | SkipTest):
        return reply.error
    error = RankError(f"rank {rank} raised {type(reply.error).__name__}: {reply.error}")
    error.add_note(reply.trace)
    error.__cause__ = reply.error
    return error


def first_cause(replies: Mapping[int, Reply]) -> BaseException | None:
    """Return the error for the caller to raise, from replies by rank in the order of their arrival."""
    failed = [rank for rank, reply in replies.items() if reply.error]
    at_fault = [rank for rank in failed if is_own_fault(replies[rank])]
    if not failed:
        return None
    first_rank = (at_fault or failed)[0]
    return _as_callers_error(first_rank, replies[first_rank])
