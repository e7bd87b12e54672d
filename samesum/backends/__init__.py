"""Runs requests on a backend. Its framework is loaded only when it is asked for."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from samesum.backends.backend import Backend, shown, tell_tokens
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
    require_choice("backend", name, BACKENDS)
    return BACKENDS[name](checkpoint, settings)


def calibrate(
    backend: str, checkpoint: Checkpoint, settings: Settings, prompts: Sequence[tuple[int, ...]]
) -> Checkpoint:
    """Static scales from a run without FP8. That run's bits are promised like any other's, so the scales are too."""
    requests = [Request(prompt, max_tokens=1) for prompt in prompts]
    settings = replace(settings.plain(), passes=NO_PASSES, kv_cache_tokens=None)

    def work(runner: ModelRunner) -> dict[str, float]:
        largest = runner.watch_inputs()
        serve(runner, requests, settings, None if runner.rank else tell_tokens)
        return largest

    with closing(open_backend(backend, checkpoint.unquantized(), settings)) as opened, shown("calibration", requests):
        by_rank = opened.by_rank(work, cache_size(requests, settings))
    return checkpoint.calibrated({name: np.max([largest[name] for largest in by_rank]) for name in by_rank[0]})
