"""Runs requests on either backend. Each is loaded only when it is asked for."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from samesum.core.errors import require_choice
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.memory import model_bytes, require_host_memory
from samesum.core.progress import Progress
from samesum.core.serving.ranges import Passes
from samesum.core.serving.scheduler import Request, Result, cache_size, serve
from samesum.core.settings import Settings
from samesum.core.torchrun import is_first_process

BACKENDS = ("torch", "jax")
Work = Callable[[Any, Progress], Any]  # given a runner


def _on_jax(checkpoint: Checkpoint, settings: Settings, _: Sequence[Request], work: Work) -> list[Any]:
    from samesum.jax_reference import Transformer
    from samesum.jax_reference.model.runner import ReferenceRunner

    progress = Progress(f"JAX {settings.arithmetic}" if is_first_process() else None)
    return [work(ReferenceRunner(Transformer(checkpoint, dtype=settings.dtype), settings, progress), progress)]


def _on_torch(checkpoint: Checkpoint, settings: Settings, requests: Sequence[Request], work: Work) -> list[Any]:
    size = cache_size(requests, settings)
    if settings.device == "cpu":
        require_host_memory(model_bytes(checkpoint.config, settings.dtype, size.tokens))

    from samesum.torch_backend import Group, launch
    from samesum.torch_backend.model.runner import TorchRunner

    def job(group: Group) -> Any:
        return work(TorchRunner(checkpoint, settings, group, size), Progress(None if group.rank else checkpoint.name))

    return launch(job, settings.tp, device=settings.device, transport=settings.transport, timeout=settings.timeout)


def _by_rank(
    backend: str, checkpoint: Checkpoint, settings: Settings, requests: Sequence[Request], work: Work
) -> list[Any]:
    require_choice("backend", backend, BACKENDS)
    return (_on_torch if backend == "torch" else _on_jax)(checkpoint, settings, requests, work)


def run_requests(backend: str, checkpoint: Checkpoint, settings: Settings, requests: Sequence[Request]) -> list[Result]:
    def work(runner: Any, progress: Progress) -> list[Result]:
        return serve(runner, requests, settings, progress)

    return _by_rank(backend, checkpoint, settings, requests, work)[0]


def calibrate(
    backend: str, checkpoint: Checkpoint, settings: Settings, prompts: Sequence[tuple[int, ...]]
) -> Checkpoint:
    """Static scales from a run without FP8. That run's bits are promised like any other's, so the scales are too."""
    requests = [Request(prompt, max_tokens=1) for prompt in prompts]
    settings = replace(settings, passes=Passes().only_those_asked_for())

    def work(runner: Any, progress: Progress) -> dict[str, float]:
        largest = runner.watch_inputs()
        serve(runner, requests, settings, progress)
        return largest

    by_rank = _by_rank(backend, checkpoint.unquantized(), settings, requests, work)
    return checkpoint.calibrated({name: np.max([largest[name] for largest in by_rank]) for name in by_rank[0]})
