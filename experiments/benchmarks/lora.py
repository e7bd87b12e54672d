"""Measures training with LoRA: a step against transformers with PEFT, and the memory of rollouts with a step."""

from dataclasses import replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from unittest import SkipTest

import numpy as np
import torch

from samesum.backends.messages import CallFunction, torch_runner
from samesum.backends.replica import RankState
from samesum.core.adapters.dummy import dummy_adapter
from samesum.core.adapters.lora import LoRA
from samesum.core.adapters.names import LORA_A, LORA_B
from samesum.core.cost.plan import training_memory
from samesum.core.errors import InputError
from samesum.core.model.checkpoint import Checkpoint, open_checkpoint
from samesum.core.model.storage import Stored
from samesum.core.numerics.orders import MIB
from samesum.core.training.learner import assembled
from samesum.core.training.trainable import Trainable
from samesum.engine import loaded_model
from samesum.experiments.benchmarks.limits import limit_row
from samesum.experiments.benchmarks.suite import Row
from samesum.experiments.benchmarks.trainer import (
    SEQUENCES_PER_PACK,
    BaselineTrainer,
    OurTrainer,
    baseline_model,
    free_memory,
    random_sequences,
    require_like_norms,
    timed_steps,
)
from samesum.experiments.harness.ranks import STANDING
from samesum.experiments.harness.timing import comparison
from samesum.torch_backend import Group
from samesum.torch_backend.arrays import to_numpy, to_torch
from samesum.trainer import Trainer

# Two gradients may differ by this share of their norm, because a baseline rounds in other places than we do.
GRADIENT_ERROR = 0.2
TRAINED_PACKS = 2  # of the rollouts. More would take more time, and no more memory.


def _with_random_adapter(checkpoint: Checkpoint, trainable: Trainable) -> Checkpoint:
    """Return the checkpoint with an adapter's matrices in its `updates`. B is not zero, so A has a gradient too."""
    updates = {}
    for name, term in dummy_adapter(checkpoint.spec, trainable.adapted, checkpoint.seed).items():
        for suffix, matrix in ((LORA_A, term.a), (LORA_B, term.b)):
            updates[name + suffix] = Stored(Path(), 0, "F32", matrix.shape, expanded=matrix.copy)
    return replace(checkpoint, updates=updates)


def _our_name(parameter_name: str) -> str:
    """Return our name for one of PEFT's matrices, whose own has the adapter's name in it."""
    return parameter_name.replace(".default.", ".")


def _peft_trainer(checkpoint: Checkpoint, lora: LoRA, device: torch.device) -> BaselineTrainer:
    """Return a trainer of transformers' model in bf16, with the checkpoint's adapter as PEFT's layers in fp32."""
    import peft

    from samesum.backends.transformers_model import preset_config

    model = baseline_model(checkpoint, preset_config(checkpoint.spec), torch.bfloat16, device)
    config = peft.LoraConfig(r=lora.r, lora_alpha=int(lora.alpha), target_modules="all-linear")
    peft.get_peft_model(model, config)  # This changes `model` in place.
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.cast_input_dtype_enabled = False  # Autocast would only round the fp32 copy of x back again.
    model.enable_input_require_grads()  # Otherwise the first layer would be compiled apart from the others.
    trainer = BaselineTrainer(model, device)
    for name, parameter in trainer.trained.items():
        parameter.data.copy_(to_torch(checkpoint.read(_our_name(name), "float32")))
    return trainer


def _gradient_error(our_moments: dict[str, np.ndarray], theirs: BaselineTrainer) -> float:
    """Return the norm of the difference of two trainers' first moments, over the norm of the baseline's.

    After one step, those are the clipped gradients times a constant.
    """
    their_moments = {
        _our_name(name): to_numpy(theirs.optimizer.state[parameter]["exp_avg"])
        for name, parameter in theirs.trained.items()
    }
    assert our_moments.keys() == their_moments.keys(), "the two sides train different matrices"
    errors = [np.linalg.norm(our_moments[name] - moment) for name, moment in their_moments.items()]
    norms = [np.linalg.norm(moment) for moment in their_moments.values()]
    return float(np.linalg.norm(errors) / np.linalg.norm(norms))


def whole_step(group: Group, model: str, lora: LoRA, packs: int, length: int) -> Row:
    """Time a step of an adapter on all linear layers of a dense preset, against transformers with PEFT.

    Both start from the same values, and their first gradients must agree.
    """
    if not find_spec("peft"):
        raise SkipTest("the peer needs peft")
    base = open_checkpoint(model)
    trainable = Trainable.of(base.spec, lora=lora)
    checkpoint = _with_random_adapter(base, trainable)
    tokens = random_sequences(checkpoint, packs, length)

    free_memory(group)
    ours = OurTrainer(group, checkpoint, trainable)
    our_norm = ours.step(tokens)
    our_moments = assembled(ours.learner.pieces("first_moments", checkpoint.updates), base.spec, trainable)
    our_times, our_peak = timed_steps(group, "ours", ours, tokens)
    del ours

    free_memory(group)
    theirs = _peft_trainer(checkpoint, lora, group.device)
    require_like_norms(our_norm, theirs.step(tokens))
    error = _gradient_error(our_moments, theirs)
    assert error < GRADIENT_ERROR, f"the gradients differ by {error} of their norm"
    their_times, their_peak = timed_steps(group, "peer", theirs, tokens)
    samples = {"ours": our_times, f"compiled transformers with PEFT {version('peft')}": their_times}
    return comparison(group, samples) | our_peak | their_peak | {"gradient_error": round(error, 4)}


class Rollouts(NamedTuple):
    """The size of one call of `generate`, which samples `group` answers to each of `prompts` random prompts."""

    prompts: int = 32
    group: int = 8
    prompt_tokens: int = 768
    new_tokens: int = 256

    @property
    def length(self) -> int:
        """The tokens of a prompt with its answer."""
        return self.prompt_tokens + self.new_tokens

    @property
    def pack_tokens(self) -> int:
        """The tokens of a pack, which such sequences fill."""
        return SEQUENCES_PER_PACK * self.length


SMALL_ROLLOUTS = Rollouts(prompts=1, group=2, prompt_tokens=2, new_tokens=2)


class Peak(NamedTuple):
    """The bytes that a rank took on its GPU during one call."""

    tensors: int  # the most that PyTorch had allocated, which leaves out the KV cache
    cache: int  # the KV cache, at the call's end
    card: int  # all that was in use at the call's end, with CUDA's context and PyTorch's spare memory


def _take_peak(state: RankState) -> Peak | None:
    """On a rank, return the peak since the last time that this was called, or None on a CPU."""
    runner = torch_runner(state.runner)
    if runner.group.device.type != "cuda":
        return None
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    peak = Peak(torch.cuda.max_memory_allocated(), runner.cache.mapped_bytes, card=total_bytes - free_bytes)
    torch.cuda.reset_peak_memory_stats()
    return peak


def _peaks(trainer: Trainer, size: Rollouts) -> list[Peak | None]:
    """Sample, take a step on the first samples, and sample again. Return the peak of each of these three calls."""
    model = loaded_model(trainer)
    random = np.random.default_rng(0)
    peaks: list[Peak | None] = []

    def note_peak() -> None:
        peaks.extend(model.backend.send(CallFunction(_take_peak)))

    def sample() -> list[list[int]]:
        prompts = random.integers(model.checkpoint.spec.vocabulary, size=(size.prompts, size.prompt_tokens)).tolist()
        samples = trainer.generate(prompts, n=size.group, max_tokens=size.new_tokens, temperature=1.0, ignore_eos=True)
        note_peak()
        return [sample.prompt_token_ids + sample.token_ids for sample in samples]

    sequences = sample()[: TRAINED_PACKS * SEQUENCES_PER_PACK]
    weights = [0.0] * (size.prompt_tokens - 1) + [1 / size.new_tokens] * size.new_tokens
    trainer.step(sequences, [weights] * len(sequences))
    note_peak()
    sample()
    return peaks


def memory_row(planned_bytes: int, before: Peak, step: Peak, after: Peak) -> Row:
    """Make the row for a step's peak and those of the rollouts around it. Its value is plan over peak."""
    rollouts_bytes = max(peak.tensors + peak.cache for peak in (before, after))
    return limit_row(
        planned_bytes / step.tensors,
        "times the step's peak",
        at_least=0.9,
        at_most=1.1,
        step_peak_mib=round(step.tensors / MIB),
        rollouts_peak_mib=round(rollouts_bytes / MIB),
        card_mib=round(max(before.card, step.card, after.card) / MIB),
    )


def memory(model: str, lora: LoRA, *, recompute: bool, device: str, size: Rollouts) -> Row:
    """Measure the memory of a `Trainer` that samples and takes a LoRA step, beside what `plan --train` predicts.

    A run that does not fit gives a row that says so.
    """
    STANDING.close()  # The trainer starts a rank of its own, which needs the whole card.
    options: dict[str, Any] = {"pack_tokens": size.pack_tokens, "recompute": recompute, "device": device}
    with Trainer(model, lora=lora, save_on_error=False, **options) as trainer:
        loaded = loaded_model(trainer)
        spec = loaded.checkpoint.spec
        trainable = Trainable.of(spec, lora=lora)
        [plan] = training_memory(spec, loaded.settings, size.pack_tokens, recompute=recompute, trainable=trainable)
        planned = {"plan_mib": round(plan["total_bytes"] / MIB)}
        try:
            before, step, after = _peaks(trainer, size)
        except InputError as error:
            if "too little memory" not in str(error):
                raise
            return planned | {"fits": False, "note": str(error)}
    if not (before and step and after):
        return planned | {"fits": True, "note": "a CPU gives no peak"}
    return planned | {"fits": True} | memory_row(plan["total_bytes"], before, step, after)
