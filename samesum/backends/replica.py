"""What runs on a rank for a backend: the state that it keeps, and the handler of the host's turns."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from samesum.core.diff.runners import ModelRunner
from samesum.core.interrupts import is_stop_requested
from samesum.core.scheduling.messages import Turn, TurnReport
from samesum.core.scheduling.scheduler import Scheduler
from samesum.core.training.learner import Learner

Around = Callable[[ModelRunner], AbstractContextManager[object]]  # gives a context for a rank's turn, like a profiler


@dataclass
class RankState:
    """What stays on a rank between two calls."""

    runner: ModelRunner
    scheduler: Scheduler
    learner: Learner | None = None
    on_any_rank: Callable[[bool], bool] = bool  # says whether a flag is set on any rank of this replica

    def is_interrupted(self) -> bool:
        """Say whether a signal asks any rank of this replica to return early. All its ranks call this together."""
        return self.on_any_rank(is_stop_requested())


def run_turn(state: RankState, *, turn: Turn, tp: int, around: Around) -> TurnReport | None:
    """Run a turn on one rank. Only the first of a replica's `tp` ranks tells news and returns a report."""
    runner = state.runner
    scheduler = state.scheduler
    is_first_rank = runner.rank % tp == 0
    runner.counts.clear()
    scheduler.counts.clear()
    with around(runner):
        finished = scheduler.run(turn, runner.replica, tells_news=is_first_rank, is_interrupted=state.is_interrupted)
    if not is_first_rank:
        return None
    return TurnReport(finished, scheduler.pages.idle, runner.counts + scheduler.counts)
