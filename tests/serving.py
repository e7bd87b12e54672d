"""Runs requests on ranks that are already up, or on JAX."""

from samesum.core.model.checkpoint import Checkpoint, open_checkpoint
from samesum.core.progress import Progress
from samesum.core.serving.scheduler import cache_size, serve
from samesum.core.settings import Settings
from samesum.jax_reference import Transformer
from samesum.jax_reference.model.runner import ReferenceRunner
from samesum.torch_backend.model.runner import TorchRunner


def on_torch(ranks, model, requests, quantization=None, **options):
    checkpoint = model if isinstance(model, Checkpoint) else open_checkpoint(model, quantization=quantization)
    settings = Settings(**options)

    def job(group):
        runner = TorchRunner(checkpoint, settings, group, cache_size(requests, settings))
        return serve(runner, requests, settings, Progress(None))

    first, *others = ranks.run(job, world_size=settings.tp)
    assert all(other == first for other in others)
    return first


def on_jax(model, requests, quantization=None, **options):
    settings = Settings(**options)
    return serve(
        ReferenceRunner(Transformer(model, dtype=settings.dtype, quantization=quantization), settings),
        requests,
        settings,
        Progress(None),
    )
