"""Runs requests on the reference."""

from collections.abc import Callable

from samesum.backends.backend import Backend, Resident, Value
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.serving.scheduler import Scheduler
from samesum.core.serving.steps import CacheSize


class OnJax(Backend):
    """DP, graphs and overlap change no bit, so it has none of them."""

    _resident: Resident | None = None

    def on_residents(self, work: Callable[[Resident], Value], size: CacheSize) -> list[Value]:
        try:
            from samesum.jax_reference import Transformer
            from samesum.jax_reference.model.runner import ReferenceRunner

            if self._resident is None:
                runner = ReferenceRunner(Transformer(self.checkpoint, dtype=self.settings.dtype), self.settings)
                self._resident = Resident(runner, Scheduler(runner, self.settings))
            return [work(self._resident)]
        except BaseException:
            self.start_afresh()
            raise

    def load_weights(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.close()

    def close(self) -> None:
        self._resident = None
        self.start_afresh()
