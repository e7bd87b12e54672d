"""Runs requests on ranks that are already up, or on JAX."""

import numpy as np

from samesum.core.model.checkpoint import Checkpoint, open_checkpoint
from samesum.core.numerics.tolerances import compare_errors
from samesum.core.scheduling.dealing import deal
from samesum.core.scheduling.demand import cache_size
from samesum.core.scheduling.scheduler import serve
from samesum.core.settings.settings import Settings
from samesum.jax_reference import Transformer
from samesum.jax_reference.model.float64 import float64_scores
from samesum.jax_reference.model.runner import ReferenceRunner
from samesum.torch_backend.runtime.runner import TorchRunner


def on_torch(ranks, model, requests, quantization=None, **options):
    checkpoint = model if isinstance(model, Checkpoint) else open_checkpoint(model, quantization=quantization)
    settings = Settings(**options)

    def job(group):
        runner = TorchRunner(checkpoint, settings, group, cache_size(requests, settings))
        return serve(runner, [requests[index] for index in shares[runner.replica]], settings)

    shares, by_index = deal(requests, settings.dp), {}
    for rank, results in enumerate(ranks.run(job, world_size=settings.ranks, replicas=settings.dp)):
        for index, result in zip(shares[rank // settings.tp], results, strict=True):
            assert by_index.setdefault(index, result) == result
    return [by_index[index] for index in range(len(requests))]


def on_jax(model, requests, quantization=None, **options):
    settings = Settings(**options)
    return serve(
        ReferenceRunner(Transformer(model, dtype=settings.dtype, quantization=quantization), settings),
        requests,
        settings,
    )


def assert_errs_like(actual, reference, model, prompts, quantization=None):
    """For the logprobs of the prompts' tokens, prompt after prompt."""
    truth = float64_scores(Transformer(model, quantization=quantization), prompts)[1]
    difference = compare_errors(np.hstack(actual), np.hstack(reference), truth)
    assert not difference.differing, difference
