"""Measures the trainer: a whole step against transformers, the wait for the next rollout, and its memory."""

import gc
import statistics
import time
from typing import Any

import numpy as np
import torch
from torch.nn.utils import parametrize

from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.family import read_spec
from samesum.core.model.names import ALL_EXPERTS
from samesum.core.numerics.orders import MIB
from samesum.core.scheduling.requests import Request
from samesum.core.scheduling.scheduler import serve
from samesum.core.scheduling.steps import CacheSize, pages_for
from samesum.core.settings.settings import Settings
from samesum.core.training.learner import MASTERS, PassInputs, learn
from samesum.core.training.packs import packs_of
from samesum.core.training.recipe import Progress, Recipe
from samesum.core.training.trainable import WHOLE_MODEL, Trainable
from samesum.experiments.benchmarks.limits import limit_row
from samesum.experiments.benchmarks.suite import Row, require_gpu
from samesum.experiments.benchmarks.training import head_loss
from samesum.experiments.harness.timing import comparison, time_on_host
from samesum.torch_backend import Group
from samesum.torch_backend.arrays import to_torch
from samesum.torch_backend.nn.weights.readers import CheckpointReader
from samesum.torch_backend.runtime.runner import TorchRunner
from samesum.torch_backend.training.learner import TorchLearner

RECIPE = Recipe(lr=1e-6)
TURNS = 5
SEQUENCES_PER_PACK = 8


def _checkpoint(config: dict[str, Any]) -> Checkpoint:
    """Make a checkpoint with dummy weights from the fields of a config, which by default is Qwen3's."""
    return Checkpoint("qwen3", read_spec({"model_type": "qwen3", "dtype": "bfloat16", **config}))


def random_sequences(checkpoint: Checkpoint, packs: int, length: int) -> np.ndarray:
    """Return random sequences [S length] that fill `packs` packs."""
    return np.random.default_rng(0).integers(checkpoint.spec.vocabulary, size=(packs * SEQUENCES_PER_PACK, length))


class OurTrainer:
    """Our runner and learner on one rank, without the host's side of `Trainer`.

    If `trainable` is an adapter, the checkpoint holds its matrices too.
    """

    def __init__(self, group: Group, checkpoint: Checkpoint, trainable: Trainable = WHOLE_MODEL) -> None:
        self.checkpoint = checkpoint
        self.settings = Settings(device=group.device.type)
        self.progress = Progress()
        self.runner = TorchRunner(self.checkpoint, self.settings, group, CacheSize(0, 0))
        self.learner = TorchLearner(self.runner, self.settings, trainable)
        self.learner.load(MASTERS, self.checkpoint)

    def step(self, tokens: np.ndarray) -> float:
        """Take one step on the mean of the tokens' losses, and return the gradient's norm."""
        weights = np.full(tokens[:, 1:].shape, 1 / tokens[:, 1:].size, np.float32)
        packs = packs_of([*tokens], [*weights], tokens[:SEQUENCES_PER_PACK].size)
        self.progress = self.progress.after_step(RECIPE)
        return learn(self.learner, PassInputs(packs), RECIPE, self.progress)


class _InBfloat16(torch.nn.Module):
    """Rounds a weight to bf16 as it is read."""

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.to(torch.bfloat16)


def baseline_model(checkpoint: Checkpoint, config: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """Return the model of transformers that has this config, with the checkpoint's bf16 values held in `dtype`.

    Its experts take `grouped_mm`, which is the fastest form with gradients that needs no kernels from the hub. Autocast
    does not reach that, and in fp32 it has no fused kernel. So their weights are rounded to bf16 as they are read.
    """
    import transformers

    options = {"experts_implementation": "grouped_mm"} if checkpoint.spec.has_experts else {}
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **options)
    reader = CheckpointReader(checkpoint)

    def read(name: str) -> torch.Tensor:
        return reader.read(name, (slice(None),) * len(reader.shapes[name]), torch.bfloat16, device)

    for name, parameter in list(model.named_parameters()):
        if name in reader.shapes:
            parameter.data.copy_(read(name))
            continue
        experts, _, stacked = name.rpartition(".")  # transformers holds all experts in one tensor
        for expert, rows in enumerate(parameter.data):
            rows.copy_(torch.cat([read(f"{experts}.{expert}.{part}.weight") for part in ALL_EXPERTS[stacked]]))
        parametrize.register_parametrization(model.get_submodule(experts), stacked, _InBfloat16(), unsafe=True)
    return model


class BaselineTrainer:
    """Trains those parameters of a model of transformers that require grad, which are fp32 masters under autocast.

    It has each layer compiled, fused AdamW, and a pack as the micro-batch.
    """

    def __init__(self, model: Any, device: torch.device) -> None:
        self._model = model.train()
        self._device = device
        for module in (*model.model.layers, model.model.norm):
            module.compile(dynamic=False, disable=device.type == "cpu")
        self._loss = torch.compile(head_loss, dynamic=False, disable=device.type == "cpu")
        self.trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self.optimizer = torch.optim.AdamW(self.trained.values(), RECIPE.lr, weight_decay=0, fused=True)

    def step(self, tokens: np.ndarray) -> float:
        """Take one step on the mean of the tokens' losses, and return the gradient's norm."""
        model = self._model
        batches = to_torch(tokens, self._device).split(SEQUENCES_PER_PACK)
        for ids in batches:
            with torch.autocast(self._device.type, torch.bfloat16):
                batch_loss = self._loss(model.model(ids, use_cache=False)[0], model.lm_head.weight, ids)
            (batch_loss / len(batches)).backward()
        norm = torch.nn.utils.clip_grad_norm_(self.trained.values(), 1)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm.item()


def free_memory(group: Group) -> None:
    """Free what an earlier trainer has left, and start a new peak. Two trainers do not fit a card together."""
    gc.collect()
    if group.device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def timed_steps(
    group: Group, side: str, trainer: OurTrainer | BaselineTrainer, tokens: np.ndarray
) -> tuple[list[float], Row]:
    """Return the times of some steps, and on a GPU the column of this side's peak memory since `free_memory`."""
    on_gpu = group.device.type == "cuda"
    times = time_on_host(group, {side: lambda _: trainer.step(tokens)}, TURNS if on_gpu else 1)[side]
    if not on_gpu:
        return times, {}
    return times, {f"{side}_peak_mib": round(torch.cuda.max_memory_allocated() / MIB)}


def require_like_norms(our_norm: float, their_norm: float) -> None:
    """Assert that the norms of two trainers' gradients agree within 5%."""
    assert abs(our_norm - their_norm) < 0.05 * their_norm, f"the gradients' norms are {our_norm} and {their_norm}"


def whole_step(group: Group, config: dict[str, Any], packs: int, length: int) -> Row:
    """Time a whole training step against transformers. Their first gradient norms must agree."""
    import transformers

    checkpoint = _checkpoint(config)
    tokens = random_sequences(checkpoint, packs, length)

    free_memory(group)
    ours = OurTrainer(group, checkpoint)
    our_norm = ours.step(tokens)
    our_times, our_peak = timed_steps(group, "ours", ours, tokens)
    del ours

    free_memory(group)
    their_config = transformers.AutoConfig.for_model(**{"model_type": "qwen3"} | config)
    model = baseline_model(checkpoint, their_config, torch.float32, group.device)
    theirs = BaselineTrainer(model, group.device)
    require_like_norms(our_norm, theirs.step(tokens))
    their_times, their_peak = timed_steps(group, "peer", theirs, tokens)
    return comparison(group, {"ours": our_times, "compiled transformers": their_times}) | our_peak | their_peak


def wait_for_rollout(group: Group, config: dict[str, Any], length: int, cached_tokens: int) -> Row:
    """Measure the time from a training step's end to the first token of a short prompt.

    It includes allocating the KV cache again, which had to give way to the step.
    """
    require_gpu(group)
    ours = OurTrainer(group, _checkpoint(config))
    waits = []
    for _ in range(1 + TURNS):
        ours.step(random_sequences(ours.checkpoint, 1, length))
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
    ours = OurTrainer(group, _checkpoint(config))
    peaks = []
    for count in (2, *[packs] * steps):
        torch.cuda.reset_peak_memory_stats()
        ours.step(random_sequences(ours.checkpoint, count, length))
        peaks.append(torch.cuda.max_memory_allocated())
    return limit_row(peaks[-1] / peaks[0], "times", at_most=1.01, samples={"bytes": [peaks[0], peaks[-1]]})
