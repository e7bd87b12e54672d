"""Measures the trainer: a whole step against transformers, the wait for the next rollout, and its memory."""

import gc
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.family import read_spec
from samesum.core.numerics.orders import MIB
from samesum.core.scheduling.requests import Request
from samesum.core.scheduling.scheduler import serve
from samesum.core.scheduling.steps import CacheSize, pages_for
from samesum.core.settings.settings import Settings
from samesum.core.training.learner import MASTERS, PassInputs, learn
from samesum.core.training.packs import packs_of
from samesum.core.training.recipe import Progress, Recipe
from samesum.experiments.benchmarks.limits import limit_row
from samesum.experiments.benchmarks.suite import Row, require_gpu
from samesum.experiments.benchmarks.training import head_loss
from samesum.experiments.harness.timing import comparison, time_on_host
from samesum.torch_backend import Group
from samesum.torch_backend.arrays import to_torch
from samesum.torch_backend.runtime.runner import TorchRunner
from samesum.torch_backend.training.learner import TorchLearner

RECIPE = Recipe(lr=1e-6)
TURNS = 5
SEQUENCES_PER_PACK = 8


def _checkpoint(config: dict[str, Any]) -> Checkpoint:
    """Make a Qwen3 checkpoint with dummy weights from the fields of a config."""
    return Checkpoint("qwen3", read_spec({"model_type": "qwen3", "dtype": "bfloat16", **config}))


def _tokens(checkpoint: Checkpoint, packs: int, length: int) -> np.ndarray:
    """Return random sequences [S length] that fill `packs` packs."""
    return np.random.default_rng(0).integers(checkpoint.spec.vocabulary, size=(packs * SEQUENCES_PER_PACK, length))


class _OurTrainer:
    """Our runner and learner on one rank, without the host's side of `Trainer`."""

    def __init__(self, group: Group, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.settings = Settings(device=group.device.type)
        self.progress = Progress()
        self.runner = TorchRunner(self.checkpoint, self.settings, group, CacheSize(0, 0))
        self.learner = TorchLearner(self.runner, self.settings)
        self.learner.load(MASTERS, self.checkpoint)

    def step(self, tokens: np.ndarray) -> float:
        """Take one step on the mean of the tokens' losses, and return the gradient's norm."""
        weights = np.full(tokens[:, 1:].shape, 1 / tokens[:, 1:].size, np.float32)
        packs = packs_of([*tokens], [*weights], tokens[:SEQUENCES_PER_PACK].size)
        self.progress = self.progress.after_step(RECIPE)
        return learn(self.learner, PassInputs(packs), RECIPE, self.progress)


def _baseline_step(
    checkpoint: Checkpoint, config: dict[str, Any], tokens: np.ndarray, device: torch.device
) -> Callable[[], float]:
    """Return a function that takes one training step in transformers, and gives the gradient's norm.

    It has fp32 masters under autocast, each layer compiled, fused AdamW, and a pack as the micro-batch.
    """
    import transformers

    with device:
        model = transformers.AutoModelForCausalLM.from_config(transformers.Qwen3Config(**config), dtype=torch.float32)
    for name, parameter in model.named_parameters():
        parameter.data.copy_(to_torch(checkpoint.read(name, "bfloat16")))
    for module in (*model.model.layers, model.model.norm):
        module.compile(dynamic=False, disable=device.type == "cpu")
    compiled_loss = torch.compile(head_loss, dynamic=False, disable=device.type == "cpu")
    batches = to_torch(tokens, device).split(SEQUENCES_PER_PACK)
    optimizer = torch.optim.AdamW(model.train().parameters(), RECIPE.lr, weight_decay=0, fused=True)

    def step() -> float:
        for ids in batches:
            with torch.autocast(device.type, torch.bfloat16):
                batch_loss = compiled_loss(model.model(ids, use_cache=False)[0], model.lm_head.weight, ids)
            (batch_loss / len(batches)).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        return norm.item()

    return step


def _timed(group: Group, side: str, make: Callable[[], Callable[[], float]]) -> tuple[float, list[float], Row]:
    """Build one side's step with `make`, and return its first gradient norm, its times and its peak memory.

    The two sides do not fit a card together, so each lives only within this call.
    """
    gc.collect()
    on_gpu = group.device.type == "cuda"
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    step = make()
    norm = step()
    times = time_on_host(group, {side: lambda _: step()}, TURNS)[side]
    peak = {f"{side}_peak_mib": round(torch.cuda.max_memory_allocated() / MIB)} if on_gpu else {}
    return norm, times, peak


def whole_step(group: Group, config: dict[str, Any], packs: int, length: int) -> Row:
    """Time a whole training step against transformers. Their first gradient norms must agree within 5%."""
    checkpoint = _checkpoint(config)
    tokens = _tokens(checkpoint, packs, length)

    def ours() -> Callable[[], float]:
        trainer = _OurTrainer(group, checkpoint)
        return lambda: trainer.step(tokens)

    norm, times, peak = _timed(group, "ours", ours)
    baseline = partial(_baseline_step, checkpoint, config, tokens, group.device)
    their_norm, their_times, their_peak = _timed(group, "peer", baseline)
    assert abs(norm - their_norm) < 0.05 * their_norm, f"the gradients' norms are {norm} and {their_norm}"
    return comparison(group, {"ours": times, "compiled transformers": their_times}) | peak | their_peak


def wait_for_rollout(group: Group, config: dict[str, Any], length: int, cached_tokens: int) -> Row:
    """Measure the time from a training step's end to the first token of a short prompt.

    It includes allocating the KV cache again, which had to give way to the step.
    """
    require_gpu(group)
    ours = _OurTrainer(group, _checkpoint(config))
    waits = []
    for _ in range(1 + TURNS):
        ours.step(_tokens(ours.checkpoint, 1, length))
        group.synchronize()
        started = time.perf_counter()
        ours.runner.reserve(CacheSize(pages_for(cached_tokens), length))
        serve(ours.runner, [Request((1, 2, 3), max_tokens=1)], ours.settings)
        waits.append(1e3 * (time.perf_counter() - started))
    return limit_row(statistics.median(waits[1:]), "ms", at_most=50, samples={"ms": waits[1:]})


def memory_growth(group: Group, config: dict[str, Any], length: int, packs: int, steps: int) -> Row:
    """Measure the peak memory of the last of `steps` steps of `packs` packs, over that of a step of two packs."""
    require_gpu(group)
    gc.collect()  # Otherwise an earlier case's weights would count in the first peak.
    ours = _OurTrainer(group, _checkpoint(config))
    peaks = []
    for count in (2, *[packs] * steps):
        torch.cuda.reset_peak_memory_stats()
        ours.step(_tokens(ours.checkpoint, count, length))
        peaks.append(torch.cuda.max_memory_allocated())
    return limit_row(peaks[-1] / peaks[0], "times", at_most=1.01, samples={"bytes": [peaks[0], peaks[-1]]})
