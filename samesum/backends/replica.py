"""What a backend keeps on each rank between two messages."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from samesum.core.diff.runners import ModelRunner
from samesum.core.interrupts import is_stop_requested
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.scheduling.scheduler import Scheduler
from samesum.core.training.learner import Learner
from samesum.core.training.trainable import Trainable


class InitialStates(NamedTuple):
    """What a rank needs to make its learner."""

    trainable: Trainable
    by_state: Mapping[str, Checkpoint]  # the optimiser's states that do not start from zero


@dataclass
class RankState:
    """A rank's model with its scheduler, and its learner once training has begun."""

    runner: ModelRunner
    scheduler: Scheduler
    new_learner: Callable[[Trainable], Learner]  # makes the backend's learner for the runner's model
    is_first_of_replica: bool = True
    # Says whether a flag is set on any rank of this replica. The default serves a replica of one rank.
    on_any_rank: Callable[[bool], bool] = bool
    learner: Learner | None = None

    def is_interrupted(self) -> bool:
        """Say whether a signal asks any rank of this replica to return early. All its ranks call this together."""
        return self.on_any_rank(is_stop_requested())

    def started_learner(self, initial_states: InitialStates) -> Learner:
        """Return the learner. If there is none yet, make one that starts from these states of the optimiser."""
        if self.learner is None:
            learner = self.new_learner(initial_states.trainable)
            for state, source in initial_states.by_state.items():
                learner.load(state, source)
            self.learner = learner
        return self.learner
