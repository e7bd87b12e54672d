"""Times whole steps in `full` mode against our `off` mode and compiled transformers, in CUDA graphs."""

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
from samesum.experiments.benchmarks.transformers_baseline import compiled_step
from samesum.experiments.harness.ranks import kept
from samesum.experiments.harness.timing import Candidates, comparison, time_in_graphs, time_on_host
from samesum.torch_backend import Group
from samesum.torch_backend.arrays import to_numpy
from samesum.torch_backend.runtime.runner import TorchRunner

CACHE = CacheSize(256, 8192)
DECODE_KEYS = 256
TURNS = 7
# One side's error may be this many times the other's, because a baseline rounds in other places than we do.
ERROR_RATIO = 2.0
Step = Callable[[], tuple[torch.Tensor, ...]]  # its last result is the hidden states


def _settings(group: Group, invariance: str) -> Settings:
    return Settings(device=group.device.type, invariance=invariance, max_num_batched_tokens=CACHE.longest)


def _runner(group: Group, model: str, invariance: str) -> TorchRunner:
    """Make a runner whose caches hold Gaussian keys and values."""
    runner = TorchRunner(open_checkpoint(model), _settings(group, invariance), group, CACHE)
    for layer, cache in enumerate(runner.cache.layers):
        cache.normal_(generator=torch.Generator(group.device).manual_seed(layer))
    return runner


def runners(group: Group, model: str) -> list[TorchRunner]:
    """Return a runner in `full` mode and one in `off` mode, with the same made-up keys and values in their caches."""
    return kept(model, lambda: [_runner(group, model, invariance) for invariance in ("full", "off")])


def last_tokens(sequences: int, tokens: int, keys: int) -> list[Chunk]:
    """Make up a step of the last `tokens` tokens of sequences that have `keys` tokens each, on consecutive pages."""
    ids = np.random.default_rng(0).integers(1000, size=(sequences, tokens)).tolist()
    page_count = pages_for(keys)
    targets = (NO_TARGET,) * (tokens - 1) + (BEST_TOKEN,)
    chunks = []
    for index, sequence_ids in enumerate(ids):
        pages = tuple(range(index * page_count, (index + 1) * page_count))
        chunks.append(Chunk(keys - tokens, tuple(sequence_ids), targets, pages))
    return chunks


def _inputs(runner: TorchRunner, chunks: list[Chunk]) -> tuple[list[torch.Tensor], torch.Tensor]:
    """Return the part of the caches that the chunks of `last_tokens` fill, and their token ids [S T]."""
    caches = [cache[: chunks[-1].pages[-1] + 1] for cache in runner.cache.layers]
    return caches, torch.tensor([chunk.tokens for chunk in chunks], device=caches[0].device)


def _checked(runner: TorchRunner, chunks: list[Chunk], steps: dict[str, Step]) -> Candidates:
    """Assert that each baseline is about as close to float64 as our step, the first, and return all as candidates."""
    truth = to_numpy(float64_hidden(runner.model, *_inputs(runner, chunks), chunks[0].stop))
    ours, *others = (to_numpy(step()[-1]) for step in steps.values())
    for name, other in zip(list(steps)[1:], others, strict=True):
        for pair in ((other, ours), (ours, other)):
            difference = compare_errors(*pair, truth, ERROR_RATIO)
            assert not difference.differing, f"{name}: {difference}"
    return {name: lambda _, step=step: step() for name, step in steps.items()}


def step_candidates(group: Group, model: str, sequences: int, tokens: int, keys: int) -> Candidates:
    """Return one step in `full` mode, in `off` mode and in compiled transformers, all checked against float64."""
    if not find_spec("transformers"):
        raise SkipTest("the baseline needs transformers")
    ours, off = runners(group, model)
    chunks = last_tokens(sequences, tokens, keys)
    theirs = compiled_step(ours.model, *_inputs(ours, chunks))
    baselines = {"our off mode": off.device_step(chunks), "compiled transformers": theirs}
    return _checked(ours, chunks, {"ours": ours.device_step(chunks), **baselines})


def step(group: Group, model: str, sequences: int, tokens: int, keys: int) -> Row:
    """Time one whole step against the faster of the two baselines."""
    candidates = step_candidates(group, model, sequences, tokens, keys)
    return comparison(group, time_in_graphs(group, candidates, 1, TURNS))


def graphs_against_eager(group: Group, model: str, steps: int, turns: int = 20) -> Row:
    """Time decode at batch 1 with and without CUDA graphs, on the host's clock.

    Each turn takes many steps in graphs and one step eagerly. A position that is decoded both ways must give the same
    bits.
    """
    graphed = runners(group, model)[0]
    eager = graphed.under(replace(_settings(group, "full"), enforce_eager=True))
    pages = tuple(range(pages_for(steps)))
    steps_per_turn = steps // turns
    allocated_bytes = []
    logprobs: dict[int, bytes] = {}

    def decode(runner: TorchRunner, position: int) -> None:
        logprob = runner.step([Chunk(position, (position,), (BEST_TOKEN,), pages)]).logprobs.tobytes()
        assert logprobs.setdefault(position, logprob) == logprob, position

    def in_graphs(turn: int) -> None:
        for position in range(turn * steps_per_turn, (turn + 1) * steps_per_turn):
            decode(graphed, position)
        allocated_bytes.append(torch.cuda.memory_allocated())

    def eagerly(turn: int) -> None:
        # This repeats the last step of the turn before, or in turn 0 the very first step.
        decode(eager, turn * steps_per_turn - 1 if turn else 0)

    samples = time_on_host(group, {"ours": in_graphs, "eager": eagerly}, turns - 1)
    samples["ours"] = [round(time / steps_per_turn, 2) for time in samples["ours"]]
    return comparison(group, samples) | {"memory_growth_bytes": max(allocated_bytes) - allocated_bytes[0]}
