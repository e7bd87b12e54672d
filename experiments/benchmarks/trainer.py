"""The trainer's whole step: against transformers with fused AdamW, the wait for the next rollout, and its memory."""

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
from samesum.core.training.learner import MASTERS, Outcome, StepInputs, learn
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

RECIPE, TURNS = Recipe(lr=1e-6), 5
IN_A_PACK = 8  # sequences


def _checkpoint(config: dict[str, Any]) -> Checkpoint:
    return Checkpoint("qwen3", read_spec({"model_type": "qwen3", "dtype": "bfloat16", **config}))


def _tokens(checkpoint: Checkpoint, packs: int, length: int) -> np.ndarray:
    return np.random.default_rng(0).integers(checkpoint.spec.vocabulary, size=(packs * IN_A_PACK, length))


class _Ours:
    def __init__(self, group: Group, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.settings, self.progress = Settings(device=group.device.type), Progress()
        self.runner = TorchRunner(self.checkpoint, self.settings, group, CacheSize(0, 0))
        self.learner = TorchLearner(self.runner, self.settings)
        self.learner.load(MASTERS, self.checkpoint)

    def step(self, tokens: np.ndarray) -> Outcome:
        """On the mean of the tokens' losses."""
        weights = np.full(tokens[:, 1:].shape, 1 / tokens[:, 1:].size, np.float32)
        packs, self.progress = (
            packs_of([*tokens], [*weights], tokens[:IN_A_PACK].size),
            self.progress.after_step(RECIPE),
        )
        return learn(self.learner, StepInputs(packs, 1.0, RECIPE, self.progress, recompute=False))


def _theirs(
    checkpoint: Checkpoint, config: dict[str, Any], tokens: np.ndarray, device: torch.device
) -> Callable[[], float]:
    """fp32 masters under autocast, each layer compiled, and a pack as the micro-batch -> the gradient's norm"""
    import transformers

    with device:
        model = transformers.AutoModelForCausalLM.from_config(transformers.Qwen3Config(**config), dtype=torch.float32)
    for name, parameter in model.named_parameters():
        parameter.data.copy_(to_torch(checkpoint.read(name, "bfloat16")))
    for module in (*model.model.layers, model.model.norm):
        module.compile(dynamic=False, disable=device.type == "cpu")
    loss, batches = (
        torch.compile(head_loss, dynamic=False, disable=device.type == "cpu"),
        to_torch(tokens, device).split(IN_A_PACK),
    )
    optimizer = torch.optim.AdamW(model.train().parameters(), RECIPE.lr, weight_decay=0, fused=True)

    def step() -> float:
        for ids in batches:
            with torch.autocast(device.type, torch.bfloat16):
                own = loss(model.model(ids, use_cache=False)[0], model.lm_head.weight, ids)
            (own / len(batches)).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        return norm.item()

    return step


def _timed(group: Group, side: str, make: Callable[[], Callable[[], float]]) -> tuple[float, list[float], Row]:
    """The first step's norm, the times and the peak. The two sides do not fit a card together."""
    gc.collect()
    if on_gpu := group.device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    norm = (step := make())()
    times = time_on_host(group, {side: lambda _: step()}, TURNS)[side]
    return norm, times, {f"{side}_peak_mib": round(torch.cuda.max_memory_allocated() / MIB)} if on_gpu else {}


def whole_step(group: Group, config: dict[str, Any], packs: int, length: int) -> Row:
    tokens = _tokens(checkpoint := _checkpoint(config), packs, length)

    def ours() -> Callable[[], float]:
        trainer = _Ours(group, checkpoint)
        return lambda: trainer.step(tokens).grad_norm

    norm, times, peak = _timed(group, "ours", ours)
    their_norm, their_times, their_peak = _timed(
        group, "peer", partial(_theirs, checkpoint, config, tokens, group.device)
    )
    assert abs(norm - their_norm) < 0.05 * their_norm, f"the gradients' norms are {norm} and {their_norm}"
    return comparison(group, {"ours": times, "compiled transformers": their_times}) | peak | their_peak


def wait_for_rollout(group: Group, config: dict[str, Any], length: int, cached_tokens: int) -> Row:
    """From a step's end to the first token of a short prompt, with a KV cache that has had to give way."""
    require_gpu(group)
    ours, waits = _Ours(group, _checkpoint(config)), []
    for _ in range(1 + TURNS):
        ours.step(_tokens(ours.checkpoint, 1, length))
        group.synchronize()
        started = time.perf_counter()
        ours.runner.reserve(CacheSize(pages_for(cached_tokens), length))
        serve(ours.runner, [Request((1, 2, 3), max_tokens=1)], ours.settings)
        waits.append(1e3 * (time.perf_counter() - started))
    return limit_row(statistics.median(waits[1:]), "ms", at_most=50, samples={"ms": waits[1:]})


def memory_growth(group: Group, config: dict[str, Any], length: int, packs: int, steps: int) -> Row:
    """The peak of the last of these steps, over that of one step with two packs."""
    require_gpu(group)
    gc.collect()  # or an earlier case's weights would count in the first peak
    ours, peaks = _Ours(group, _checkpoint(config)), []
    for count in (2, *[packs] * steps):
        torch.cuda.reset_peak_memory_stats()
        ours.step(_tokens(ours.checkpoint, count, length))
        peaks.append(torch.cuda.max_memory_allocated())
    return limit_row(peaks[-1] / peaks[0], "times", at_most=1.01, samples={"bytes": [peaks[0], peaks[-1]]})
