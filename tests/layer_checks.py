"""Comparisons with JAX that each new kind of layer must pass."""

import numpy as np

from samesum import testing
from samesum.core.diff.model_ops import in_sequence
from samesum.core.diff.runners import RecordingRunner
from samesum.core.scheduling.requests import Request
from samesum.core.scheduling.scheduler import serve
from samesum.core.scheduling.steps import Chunk
from samesum.core.settings.settings import Settings
from samesum.jax_reference import Transformer
from samesum.jax_reference.model.runner import ReferenceRunner
from samesum.testing import assert_same_bits
from samesum.torch_backend.runtime.runner import TorchRunner


def assert_adapted_rows_are_predicted(ranks, model, adapter, prompt, cache, layouts, *, device, arithmetic):
    """Run a prompt with the adapter and without it in one step, on each layout."""
    chunks = [Chunk(0, prompt[:-1], prompt[1:], (slot,), adapter=slot) for slot in (0, 1)]

    def hidden(runner):
        runner.set_adapter(1, adapter)
        return runner.step(chunks, keep_hidden=True).hidden

    expected = hidden(ReferenceRunner(Transformer(model), Settings(predicted=arithmetic)))
    assert not np.array_equal(*np.split(expected, 2))
    for options in layouts:
        settings = Settings(device=device, **options)

        def job(group, settings=settings):
            return hidden(TorchRunner(model, settings, group, cache))

        for actual in ranks.run(job, world_size=settings.ranks):
            assert_same_bits(actual, expected, what=str(options))


def assert_recordings_agree(ranks, model, prompt, cache, settings, ops):
    """Record a prompt in both backends. Both must have these ops, and `diff` must find no difference."""

    def recorded(runner):
        recorder = RecordingRunner(runner, [prompt], [0])
        serve(recorder, [Request(prompt)], settings)
        return recorder.activations

    by_rank = ranks.run(lambda group: recorded(TorchRunner(model, settings, group, cache)), world_size=settings.ranks)
    recordings = [
        in_sequence([activation for activations in by_rank for activation in activations], [prompt]),
        in_sequence(recorded(ReferenceRunner(Transformer(model), settings)), [prompt]),
    ]
    assert testing.diff(*recordings).first is None
    for recording in recordings:
        assert {activation.op for activation in recording.activations} >= ops
