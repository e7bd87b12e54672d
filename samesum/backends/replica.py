"""What a backend keeps on each rank between two messages."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from samesum.core.diff.runners import ModelRunner
from samesum.core.interrupts import is_stop_requested
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.scheduling.scheduler import Scheduler
from samesum.core.training.learner import Learner


@dataclass
class RankState:
    """A rank's model with its scheduler, and its learner once training has begun."""

    runner: ModelRunner
    scheduler: Scheduler
    new_learner: Callable[[], Learner]  # makes the backend's learner for the runner's model
    is_first_of_replica: bool = True
    on_any_rank: Callable[[bool], bool] = bool  # says whether a flag is set on any rank of this replica
    learner: Learner | None = None

    def is_interrupted(self) -> bool:
        """Say whether a signal asks any rank of this replica to return early. All its ranks call this together."""
        return self.on_any_rank(is_stop_requested())

    def started_learner(self, initial_states: Mapping[str, Checkpoint]) -> Learner:
        """Return the learner. If there is none yet, make one that starts from these states of the optimiser."""
        if self.learner is None:
            learner = self.new_learner()
            for state, source in initial_states.items():
                learner.load(state, source)
            self.learner = learner
        return self.learner
