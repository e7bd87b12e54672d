"""Runs requests on the reference."""

from collections.abc import Callable

from samesum.backends.backend import Backend, Value
from samesum.core.diff.runners import ModelRunner
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.serving.steps import CacheSize


class OnJax(Backend):
    """DP, graphs and overlap change no bit, so it has none of them."""

    _runner: ModelRunner | None = None

    def by_rank(self, work: Callable[[ModelRunner], Value], size: CacheSize) -> list[Value]:
        from samesum.jax_reference import Transformer
        from samesum.jax_reference.model.runner import ReferenceRunner

        if self._runner is None:
            self._runner = ReferenceRunner(Transformer(self.checkpoint, dtype=self.settings.dtype), self.settings)
        return [work(self._runner)]

    def load_weights(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self._runner = checkpoint, None

    def close(self) -> None:
        self._runner = None
