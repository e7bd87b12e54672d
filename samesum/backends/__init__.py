"""Runs requests on a backend. Its framework is loaded only when it is asked for."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from samesum.backends.backend import Backend, token_progress
from samesum.backends.on_jax import OnJax
from samesum.backends.on_ranks import OnRanks
from samesum.backends.on_transformers import OnTransformers
from samesum.core.diff.runners import ModelRunner
from samesum.core.errors import require_choice
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.scheduling.demand import cache_size
from samesum.core.scheduling.requests import Request
from samesum.core.scheduling.scheduler import serve
from samesum.core.settings.pass_ranges import NO_PASSES
from samesum.core.settings.settings import Settings

BACKENDS: dict[str, type[Backend]] = {"torch": OnRanks, "jax": OnJax, "transformers": OnTransformers}


def open_backend(name: str, checkpoint: Checkpoint, settings: Settings) -> Backend:
    """Make the backend of this name, which loads nothing yet. An unknown name raises InputError."""
    require_choice("backend", name, BACKENDS)
    return BACKENDS[name](checkpoint, settings)


def calibrate(
    backend: str, checkpoint: Checkpoint, settings: Settings, prompts: Sequence[tuple[int, ...]]
) -> Checkpoint:
    """Return the checkpoint with static FP8 activation scales, taken from a run of these prompts without FP8.

    That run's bits are promised like any other's, so the scales are too.
    """
    requests = [Request(prompt, max_tokens=1) for prompt in prompts]
    settings = replace(settings.plain(), passes=NO_PASSES, kv_cache_tokens=None)

    def largest_inputs(runner: ModelRunner) -> dict[str, float]:
        largest = runner.watch_inputs()
        serve(runner, requests, settings, tell_progress=runner.rank == 0)
        return largest

    unquantized = open_backend(backend, checkpoint.unquantized(), settings)
    with closing(unquantized), token_progress("calibration", requests):
        by_rank = unquantized.by_rank(largest_inputs, cache_size(requests, settings))
    over_all_ranks = {name: np.max([largest[name] for largest in by_rank]) for name in by_rank[0]}
    return checkpoint.calibrated(over_all_ranks)
