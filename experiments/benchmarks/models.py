"""Whole steps in `full` mode, against our `off` mode and compiled transformers. A time is the GPU's, in a graph."""

from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from unittest import SkipTest

import numpy as np
import torch

from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.numerics.constants import BEST_TOKEN, NO_TARGET
from samesum.core.numerics.tolerances import compare_errors
from samesum.core.scheduling.steps import CacheSize, Chunk, pages_for
from samesum.core.settings.settings import Settings
from samesum.experiments.benchmarks.float64_step import float64_hidden
from samesum.experiments.benchmarks.suite import Row
from samesum.experiments.benchmarks.transformers_peer import compiled_step
from samesum.experiments.harness.ranks import kept
from samesum.experiments.harness.timing import Candidates, comparison, time_in_graphs, time_on_host
from samesum.torch_backend import Group
from samesum.torch_backend.arrays import to_numpy
from samesum.torch_backend.runtime.runner import TorchRunner

CACHE = CacheSize(256, 8192)
DECODE_KEYS = 256
TURNS = 7
PEER_RATIO = 2.0  # of two errors: a peer rounds in other places than we do
Step = Callable[[], tuple[torch.Tensor, ...]]  # its last result is the hidden states


def _settings(group: Group, invariance: str) -> Settings:
    return Settings(device=group.device.type, invariance=invariance, max_num_batched_tokens=CACHE.longest)


def _runner(group: Group, model: str, invariance: str) -> TorchRunner:
    runner = TorchRunner(open_checkpoint(model), _settings(group, invariance), group, CACHE)
    for layer, cache in enumerate(runner.cache.layers):
        cache.normal_(generator=torch.Generator(group.device).manual_seed(layer))
    return runner


def runners(group: Group, model: str) -> list[TorchRunner]:
    """In `full` and `off` mode, with the same made-up keys and values in their caches."""
    return kept(model, lambda: [_runner(group, model, invariance) for invariance in ("full", "off")])


def last_tokens(sequences: int, tokens: int, keys: int) -> list[Chunk]:
    """Of sequences that have `keys` tokens each, on consecutive pages."""
    ids, each = np.random.default_rng(0).integers(1000, size=(sequences, tokens)).tolist(), pages_for(keys)
    targets = (NO_TARGET,) * (tokens - 1) + (BEST_TOKEN,)
    return [
        Chunk(keys - tokens, tuple(own), targets, tuple(range(i * each, (i + 1) * each))) for i, own in enumerate(ids)
    ]


def _inputs(runner: TorchRunner, chunks: list[Chunk]) -> tuple[list[torch.Tensor], torch.Tensor]:
    """The part of the caches that `last_tokens` fill, and their ids."""
    caches = [cache[: chunks[-1].pages[-1] + 1] for cache in runner.cache.layers]
    return caches, torch.tensor([chunk.tokens for chunk in chunks], device=caches[0].device)


def _checked(runner: TorchRunner, chunks: list[Chunk], steps: dict[str, Step]) -> Candidates:
    """The first step is ours. All must be about equally close to float64."""
    truth = to_numpy(float64_hidden(runner.model, *_inputs(runner, chunks), chunks[0].stop))
    ours, *others = (to_numpy(step()[-1]) for step in steps.values())
    for name, other in zip(list(steps)[1:], others, strict=True):
        for pair in ((other, ours), (ours, other)):
            difference = compare_errors(*pair, truth, PEER_RATIO)
            assert not difference.differing, f"{name}: {difference}"
    return {name: lambda _, step=step: step() for name, step in steps.items()}


def step_candidates(group: Group, model: str, sequences: int, tokens: int, keys: int) -> Candidates:
    if not find_spec("transformers"):
        raise SkipTest("the peer needs transformers")
    (ours, off), chunks = runners(group, model), last_tokens(sequences, tokens, keys)
    theirs = compiled_step(ours.model, *_inputs(ours, chunks))
    peers = {"our off mode": off.device_step(chunks), "compiled transformers": theirs}
    return _checked(ours, chunks, {"ours": ours.device_step(chunks), **peers})


def step(group: Group, model: str, sequences: int, tokens: int, keys: int) -> Row:
    candidates = step_candidates(group, model, sequences, tokens, keys)
    return comparison(group, time_in_graphs(group, candidates, 1, TURNS))


def graphs_against_eager(group: Group, model: str, steps: int, turns: int = 20) -> Row:
    """On the host's clock, at batch 1. Some steps are repeated eagerly, and must give the same bits."""
    graphed, pages = runners(group, model)[0], tuple(range(pages_for(steps)))
    eager = graphed.under(replace(_settings(group, "full"), enforce_eager=True))
    each, memory = steps // turns, []
    logprobs: dict[int, bytes] = {}

    def decode(runner: TorchRunner, position: int) -> None:
        logprob = runner.step([Chunk(position, (position,), (BEST_TOKEN,), pages)]).logprobs.tobytes()
        assert logprobs.setdefault(position, logprob) == logprob, position

    def in_graphs(turn: int) -> None:
        for position in range(turn * each, (turn + 1) * each):
            decode(graphed, position)
        memory.append(torch.cuda.memory_allocated())

    samples = time_on_host(
        group, {"ours": in_graphs, "eager": lambda turn: decode(eager, turn * each - bool(turn))}, turns - 1
    )
    samples["ours"] = [round(time / each, 2) for time in samples["ours"]]
    return comparison(group, samples) | {"memory_growth_bytes": max(memory) - memory[0]}
