"""Runs requests on the JAX reference."""

from dataclasses import replace
from functools import partial
from typing import NoReturn

import psutil

from samesum.backends.backend import NO_CACHE, Backend
from samesum.backends.messages import Message, Reply
from samesum.backends.replica import RankState
from samesum.core.errors import InputError, warn
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.scheduling.memory import model_bytes
from samesum.core.scheduling.scheduler import Scheduler
from samesum.core.scheduling.steps import CacheSize

MOST_MEMORY_FOR_WEIGHTS = 0.8  # of what is available. Beyond that, too little would be left for a step.
MOST_DUMMY_BYTES = 1 << 38  # for layer by layer. No file bounds dummy weights, and each step draws them again.
TOKENS_LAYER_BY_LAYER = 1024  # in a step. They take far longer than reading the weights, and little memory.


def _refuse_training(*_: object, **__: object) -> NoReturn:
    raise InputError("too little memory to train: the weights alone nearly fill it; use fewer --layers")


class OnJax(Backend):
    """Runs the reference model in this process. DP, graphs and overlap change no bit, so it has none of them."""

    _state: RankState | None = None

    @property
    def is_loaded(self) -> bool:
        return self._state is not None

    def _state_layer_by_layer(self) -> RankState:
        """Open the model so that it holds one block's weights at a time."""
        from samesum.jax_reference.model.layer_by_layer import LayerByLayer
        from samesum.jax_reference.model.runner import ReferenceRunner

        settings = self.settings
        if settings.ignores_the_batch:
            step_tokens = min(settings.max_num_batched_tokens, TOKENS_LAYER_BY_LAYER)
            settings = replace(settings, max_num_batched_tokens=step_tokens)
        runner = ReferenceRunner(LayerByLayer(self.checkpoint, settings.dtype), settings)
        warn("too little memory for all the weights, so each step reads them one layer at a time; decoding is slow")
        return RankState(runner, Scheduler(runner, settings), new_learner=_refuse_training)

    def _new_state(self) -> RankState:
        """Load the model."""
        from samesum.jax_reference import Transformer
        from samesum.jax_reference.model.learner import ReferenceLearner
        from samesum.jax_reference.model.runner import ReferenceRunner

        self.require_reloadable()
        self.holds_gradients = False
        settings = self.settings
        weight_bytes = model_bytes(self.checkpoint.spec, settings.dtype, 0)
        may_read_layers = bool(self.checkpoint.files) or weight_bytes <= MOST_DUMMY_BYTES
        if may_read_layers and weight_bytes > MOST_MEMORY_FOR_WEIGHTS * psutil.virtual_memory().available:
            return self._state_layer_by_layer()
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
