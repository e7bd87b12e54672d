"""Runs requests on the JAX reference."""

from collections.abc import Callable
from typing import Any

from samesum.backends.backend import Backend, Call, Value
from samesum.backends.replica import RankState
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.scheduling.scheduler import Scheduler
from samesum.core.scheduling.steps import CacheSize
from samesum.core.settings.settings import Settings
from samesum.core.training.learner import Learner


class OnJax(Backend):
    """Runs the reference model in this process. DP, graphs and overlap change no bit, so it has none of them."""

    _state: RankState | None = None

    @property
    def is_loaded(self) -> bool:
        return self._state is not None

    def on_residents(
        self, work: Callable[[RankState], Value], size: CacheSize, call: Call = Call.ORDINARY
    ) -> list[Value]:
        try:
            from samesum.jax_reference import Transformer
            from samesum.jax_reference.model.runner import ReferenceRunner

            if self._state is None:
                self.require_reloadable()
                runner = ReferenceRunner(Transformer(self.checkpoint, dtype=self.settings.dtype), self.settings)
                self._state = RankState(runner, Scheduler(runner, self.settings))
            return [work(self._state)]
        except BaseException:
            if call is Call.CHANGES_WEIGHTS:
                self.close()
            self.start_afresh()
            raise

    @staticmethod
    def new_learner(runner: Any, settings: Settings) -> Learner:
        from samesum.jax_reference.model.learner import ReferenceLearner

        return ReferenceLearner(runner.model, settings)

    def load_weights(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.close()

    def close(self) -> None:
        self._state = None
        self.start_afresh()
