"""Trains on random trees of shared prompts, so that the stress run can compare layouts on them."""

from dataclasses import replace

import numpy as np

from samesum.core.model.checkpoint import Checkpoint
from samesum.core.numerics.compare import compare_bits
from samesum.core.numerics.constants import KEY_BLOCK
from samesum.core.scheduling.steps import CacheSize
from samesum.core.settings.pass_ranges import NO_PASSES
from samesum.core.settings.settings import Settings
from samesum.core.training.learner import MASTERS, OutputsByPack, PassInputs, norm_and_update
from samesum.core.training.packs import packs_of
from samesum.core.training.recipe import Progress, Recipe
from samesum.torch_backend import Group
from samesum.torch_backend.runtime.runner import TorchRunner
from samesum.torch_backend.training.learner import TorchLearner

RECIPE = Recipe(lr=1e-3, pack_tokens=5 * KEY_BLOCK, share_prefixes=True)
SEQUENCES = 12  # of a step
STEPS_FOR_AN_UPDATE = 50  # of the stress run, whose other configurations take far smaller steps

# Each pack's logprobs, and the exact sum of the gradient's squares.
TrainedStep = tuple[OutputsByPack, int | None]


def random_tree(random: np.random.Generator) -> list[list[int]]:
    """Draw sequences that each keep a part of the one before, often up to a block's border or next to one."""
    sequences = [random.integers(1000, size=2 * KEY_BLOCK + 9).tolist()]
    for _ in range(SEQUENCES - 1):
        kept = max(KEY_BLOCK * random.integers(4) + random.choice([-1, 0, 0, 1, 30]), 2)
        added = random.choice([0, 1, int(random.integers(2 * KEY_BLOCK))])
        sequences.append(sequences[-1][:kept] + random.integers(1000, size=added).tolist())
    return sequences


def _train(
    group: Group, checkpoint: Checkpoint, settings: Settings, steps: int, *, recompute: bool
) -> tuple[list[TrainedStep], dict[str, int]]:
    """Make an update for each `STEPS_FOR_AN_UPDATE` steps, and return what each gave, and the counts of what ran."""
    runner = TorchRunner(checkpoint, replace(settings, max_num_batched_tokens=1), group, CacheSize(0, 0))
    learner = TorchLearner(runner, settings)
    learner.load(MASTERS, checkpoint)
    random = np.random.default_rng(0)
    progress = Progress()
    trained = []
    shared_rows = 0
    for _ in range(0, steps, STEPS_FOR_AN_UPDATE):
        sequences = random_tree(random)
        # The first block has no weight, as a prompt has none.
        weights = [random.normal(size=len(x) - 1) * (np.arange(len(x) - 1) >= KEY_BLOCK - 1) for x in sequences]
        packs = packs_of(sequences, weights, RECIPE.pack_tokens, share_prefixes=True)
        shared_rows += sum(map(len, weights)) - sum(len(pack.tokens) for pack in packs)
        outputs = learner.accumulate(PassInputs(packs, recompute=recompute))
        squares = learner.finish_sum()
        progress = progress.after_step(RECIPE)
        _, update = norm_and_update(squares, RECIPE, progress)
        learner.apply(update)
        trained.append((outputs, squares))
    return trained, {**runner.counts, "shared_rows": shared_rows}


def plain_training(group: Group, checkpoint: Checkpoint, steps: int) -> list[TrainedStep]:
    """Return what each update gives on a single rank, with no pass."""
    settings = Settings(device=group.device.type, enforce_eager=True, passes=NO_PASSES)
    trained, _ = _train(group, checkpoint, settings, steps, recompute=False)
    return trained


def stressed_training(
    group: Group, checkpoint: Checkpoint, settings: Settings, steps: int, expected: list[TrainedStep]
) -> dict[str, int]:
    """Train under `settings` with recomputation, and count the logprobs and sums of squares that are not `expected`."""
    trained, counts = _train(group, checkpoint, settings, steps, recompute=True)
    compared = 0
    differing = 0
    for (outputs, squares), (plain_outputs, plain_squares) in zip(trained, expected, strict=True):
        compared += 1
        differing += squares is None or squares != plain_squares
        for index, pack_outputs in outputs.items():
            difference = compare_bits(pack_outputs.logprobs, plain_outputs[index].logprobs)
            compared += difference.compared
            differing += difference.differing
    return {"compared": compared, "differing": differing, **counts}
