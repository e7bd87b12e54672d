"""Checks training: after two steps of three packs on each layout, the master weights must equal JAX's."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from samesum.check.adapters import LARGEST_RANK, LORAS
from samesum.check.jobs import LATENT_STAND_IN, MAIN_RANKS, with_passes
from samesum.check.rows import Row
from samesum.core.errors import InputError
from samesum.core.model.checkpoint import Checkpoint, open_checkpoint
from samesum.core.model.tensors import parameter_count
from samesum.core.numerics.compare import compare_bits
from samesum.core.numerics.constants import KEY_BLOCK
from samesum.core.numerics.fp8 import BLOCKWISE
from samesum.core.scheduling.steps import CacheSize
from samesum.core.settings.pass_ranges import ASYNC_TP, NO_PASSES, SP
from samesum.core.settings.settings import Settings
from samesum.core.training.learner import MASTERS, Learner, PassInputs, Piece, assembled, learn
from samesum.core.training.packs import packs_of
from samesum.core.training.recipe import Progress, Recipe, require_trainable
from samesum.core.training.trainable import Trainable
from samesum.torch_backend import Group, Ranks
from samesum.torch_backend.runtime.runner import TorchRunner
from samesum.torch_backend.training.learner import TorchLearner

STAND_IN = "tiny"
WITH_EXPERTS = "tiny-moe"  # is trained with expert parallelism
MOST_PARAMETERS = 5e6  # that JAX trains; a larger model gives way to the stand-in
LENGTHS = (101, 41)  # of a pack's sequences, which fill more than one block of a sum over rows
SHARING_LENGTHS = (101, 84, 85)  # the same, if all begin with one block. They fill a pack of the same size.
PACKS = 3
STEPS = 2
RECIPE = Recipe(lr=1e-3, weight_decay=0.1, pack_tokens=sum(LENGTHS))


class Layout(NamedTuple):
    """One way to spread training over ranks, with the passes that must run in it."""

    settings: Settings
    passes: Sequence[str] = ()
    recompute: bool = False
    lora: bool = False  # whether an adapter is trained, and not the whole model
    share_prefixes: bool = False
    model: str = ""  # a preset whose first layer is trained, in place of the model that is checked
    quantization: str | None = None  # the FP8 scheme of that preset

    @property
    def result_key(self) -> tuple[object, ...]:
        """What decides the weights in `full` mode. Layouts with the same key share one prediction."""
        return self.model, self.quantization, self.lora, self.share_prefixes


def why_no_training(checkpoint: Checkpoint, settings: Settings) -> str:
    """Return why training cannot be checked with these settings, or "" if it can."""
    if settings.dtype != "bfloat16" or not settings.in_leaves or checkpoint.spec.quantization:
        return "Training, in FP8 too, is checked only in bfloat16 and full mode, with no --quantization and no --order."
    return ""


def model_to_train(checkpoint: Checkpoint, settings: Settings) -> Checkpoint:
    """Return the checkpoint, or a preset's first layer if it is too large for JAX or cannot be trained."""
    with suppress(InputError):
        require_trainable(checkpoint.spec, settings.plain())
        if parameter_count(checkpoint.spec) <= MOST_PARAMETERS and checkpoint.spec.context >= max(LENGTHS):
            return checkpoint
    return open_checkpoint(STAND_IN, layers=1, seed=checkpoint.seed)


def layouts(settings: Settings, sizes: Sequence[int]) -> Iterator[Layout]:
    """Yield the layouts to train on. The last sums its gradients as DDP does, and is expected to differ."""
    plain = replace(settings.plain(), passes=NO_PASSES)
    yield from (Layout(replace(plain, tp=tp)) for tp in sizes)
    yield Layout(replace(plain, tp=1, dp=3))
    for tp, passes in ((MAIN_RANKS, (SP,)), (2, (SP, ASYNC_TP))):
        at_size = replace(plain, tp=tp, dp=MAIN_RANKS // tp)
        layout = Layout(with_passes(at_size, passes, 1, 1), passes, recompute=ASYNC_TP in passes)
        yield layout
        if ASYNC_TP not in passes:  # which does not fuse a training step's FP8 matmuls
            yield layout._replace(model=STAND_IN, quantization=BLOCKWISE)
    yield Layout(replace(plain, tp=1), lora=True)
    yield layout._replace(lora=True)
    yield Layout(replace(plain, tp=1), share_prefixes=True)
    yield layout._replace(share_prefixes=True)
    yield layout._replace(settings=replace(layout.settings, enable_expert_parallel=True), model=WITH_EXPERTS)
    yield layout._replace(model=LATENT_STAND_IN)
    yield Layout(replace(plain, tp=1, dp=2, invariance="batch"))


def _trainable(model: Checkpoint, lora: bool) -> Trainable:
    """Return what a row trains: an adapter on every projection, or the whole model."""
    return Trainable.of(model.spec, lora=LORAS[1] if lora else None)


def _sequences_of_a_step(random: np.random.Generator, vocabulary: int, share_prefixes: bool) -> list[list[int]]:
    """Draw the sequences of `PACKS` packs. With `share_prefixes`, those of a pack diverge after their first block."""
    if not share_prefixes:
        return [random.integers(vocabulary, size=length).tolist() for length in LENGTHS * PACKS]
    prompts = random.integers(vocabulary, size=(PACKS, KEY_BLOCK)).tolist()
    return [
        prompt + random.integers(vocabulary, size=length - KEY_BLOCK).tolist()
        for prompt in prompts
        for length in SHARING_LENGTHS
    ]


def _train(
    learner: Learner, model: Checkpoint, trainable: Trainable, *, recompute: bool, share_prefixes: bool
) -> list[Piece]:
    """Train on random sequences for `STEPS` steps, and return this learner's pieces of the master weights."""
    random = np.random.default_rng(model.seed)
    progress = Progress()
    learner.load(MASTERS, trainable.with_new_adapter(model, model.seed))
    for _ in range(STEPS):
        sequences = _sequences_of_a_step(random, model.spec.vocabulary, share_prefixes)
        token_weights = [random.normal(size=len(sequence) - 1).astype("f4") for sequence in sequences]
        packs = packs_of(sequences, token_weights, sum(LENGTHS), share_prefixes=share_prefixes)
        progress = progress.after_step(RECIPE)
        learn(learner, PassInputs(packs, recompute=recompute), RECIPE, progress)
    return learner.pieces(MASTERS, trainable.shapes(model.spec))


def _flat(pieces: Sequence[Piece], model: Checkpoint, trainable: Trainable) -> np.ndarray:
    """Assemble the pieces, and concatenate all tensors by name into one vector."""
    return np.concatenate([x.ravel() for _, x in sorted(assembled(pieces, model.spec, trainable).items())])


def predicted_masters(model: Checkpoint, settings: Settings, lora: bool, share_prefixes: bool = False) -> np.ndarray:
    """Train the model or an adapter in JAX, and return the master weights as one vector."""
    from samesum.jax_reference import Transformer
    from samesum.jax_reference.model.learner import ReferenceLearner
    from samesum.jax_reference.model.runner import ReferenceRunner

    trainable = _trainable(model, lora)
    runner = ReferenceRunner(Transformer(model, dtype=settings.dtype), settings)
    learner = ReferenceLearner(runner, settings, trainable)
    pieces = _train(learner, model, trainable, recompute=False, share_prefixes=share_prefixes)
    return _flat(pieces, model, trainable)


def _on_ranks(ranks: Ranks, model: Checkpoint, layout: Layout, row: Row) -> np.ndarray:
    """Train on the ranks, record in `row` what ran and for how long, and return the master weights as one vector."""
    settings = replace(layout.settings, max_lora_rank=LARGEST_RANK)
    trainable = _trainable(model, layout.lora)
    started = time.perf_counter()

    def work(group: Group) -> tuple[list[Piece], str, dict[str, int]]:
        runner = TorchRunner(model, replace(settings, max_num_batched_tokens=1), group, CacheSize(0, 0))
        learner = TorchLearner(runner, settings, trainable)
        pieces = _train(learner, model, trainable, recompute=layout.recompute, share_prefixes=layout.share_prefixes)
        return pieces, group.transport, runner.counts

    by_rank = ranks.run(work, world_size=settings.ranks, transport=settings.transport, replicas=settings.dp)
    _, transport, counts = by_rank[0]
    row.transport = transport
    row.seconds = row.seconds + time.perf_counter() - started
    row.note_what_ran(counts, layout.passes)
    features = {"recompute": layout.recompute, "lora": layout.lora, "sharing": layout.share_prefixes}
    features["dispatch"] = settings.enable_expert_parallel
    features["fp8"] = bool(layout.quantization)
    row.features = "+".join(name for name, is_on in features.items() if is_on)
    return _flat([piece for pieces, *_ in by_rank for piece in pieces], model, trainable)


def trained_row(ranks: Ranks, model: Checkpoint, layout: Layout) -> tuple[Row, np.ndarray | None]:
    """Train on one layout. Return its row, and the master weights if they are to be compared with JAX's."""
    settings = layout.settings
    row = Row(settings.tp, "packs", "train", "", str(settings.reduction.name), "bits", settings.dp)
    row.expected_to_differ = not settings.in_leaves
    if settings.ranks > ranks.world_size:
        row.status = "skipped"
        row.reason = f"needs {settings.ranks} ranks"
        return row, None
    masters = _on_ranks(ranks, model, layout, row)
    if settings.in_leaves:
        return row, masters
    difference = compare_bits(masters, _on_ranks(ranks, model, Layout(replace(settings, dp=1)), row))
    row.order = "all-reduce"
    row.changed_with_dp = difference.differing
    if not difference.differing:
        row.fail("the weights were expected to change with the DP size, and did not")
    return row, None
