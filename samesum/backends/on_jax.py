"""Runs requests on the JAX reference."""

from functools import partial

from samesum.backends.backend import NO_CACHE, Backend
from samesum.backends.messages import Message, Reply
from samesum.backends.replica import RankState
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.scheduling.scheduler import Scheduler
from samesum.core.scheduling.steps import CacheSize


class OnJax(Backend):
    """Runs the reference model in this process. DP, graphs and overlap change no bit, so it has none of them."""

    _state: RankState | None = None

    @property
    def is_loaded(self) -> bool:
        return self._state is not None

    def _new_state(self) -> RankState:
        """Load the model."""
        from samesum.jax_reference import Transformer
        from samesum.jax_reference.model.learner import ReferenceLearner
        from samesum.jax_reference.model.runner import ReferenceRunner

        self.require_reloadable()
        self.holds_gradients = False
        settings = self.settings
        model = Transformer(self.checkpoint, dtype=settings.dtype)
        runner = ReferenceRunner(model, settings)
        return RankState(runner, Scheduler(runner, settings), new_learner=partial(ReferenceLearner, runner, settings))

    def send(self, message: Message[Reply], size: CacheSize = NO_CACHE) -> list[Reply]:
        try:
            self._state = self._state or self._new_state()
            return [message.handle(self._state)]
        except BaseException:
            if message.changes_weights:
                self.close()
            self.start_afresh()
            raise

    def load_weights(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.close()

    def close(self) -> None:
        self._state = None
        self.start_afresh()
