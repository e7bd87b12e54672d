"""Runs GRPO on sums with our trainer and with transformers', each beside our sampler and on two layouts."""

import multiprocessing
import statistics
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from samesum.core.arrays import as_numpy
from samesum.core.training.recipe import Recipe
from samesum.engine import Engine
from samesum.experiments import Context, Experiment, Plot, main
from samesum.experiments.examples.sums import LEARNING_RATE, SMOLLM2, TEMPERATURE, loss_weights, problems, reward
from samesum.experiments.harness.runner import Case
from samesum.outputs import Generation
from samesum.trainer import Trainer

RECIPE = Recipe(lr=LEARNING_RATE, pack_tokens=512)
REWARD = "reward"
GAP = "mean gap in logprobs"
DIVERGED = "share of seeds whose weights have diverged"
OURS, THEIRS = "samesum", "transformers"
# A layout is a TP size and a DP size. Our sampler has one set of bits, so only the trainer's layout can matter.
LAYOUTS = {OURS: {"TP 1": (1, 1), "TP 2, DP 2": (2, 2)}, THEIRS: {"DP 1": (1, 1), "DP 2": (1, 2)}}
RUNS_AT_ONCE = {OURS: 6, THEIRS: 3}  # All twelve would not fit on a GPU of 80 GB.

Run = list[dict[str, float]]  # the figures of each step
# It takes a step on sequences and their tokens' weights in the loss, and returns the trainer's logprobs.
Learn = Callable[[list[list[int]], list[np.ndarray]], Sequence[Sequence[float]]]


class Size(NamedTuple):
    """The size of the experiment. A step samples `group` answers of up to `tokens` tokens to each of `prompts` sums."""

    steps: int = 20
    shown_each: int = 2  # steps from one row to the next
    seeds: int = 3
    prompts: int = 16
    group: int = 8
    tokens: int = 4


QUICK = Size(steps=2, shown_each=1, seeds=1, prompts=2, group=2, tokens=2)


class Setup(NamedTuple):
    """A sampler, a trainer's step, and a function that returns the trainer's master weights."""

    sampler: Engine
    learn: Learn
    masters: Callable[[], Mapping[str, Any]]


@contextmanager
def _ours(options: dict[str, Any], tp: int, dp: int) -> Iterator[Setup]:
    """Start our trainer, which is its own sampler."""
    with Trainer(**options, tp=tp, dp=dp, lr=RECIPE.lr, pack_tokens=RECIPE.pack_tokens) as trainer:
        yield Setup(
            trainer,
            lambda *batch: trainer.step(*batch, temperature=TEMPERATURE).logprobs,
            partial(trainer.state_dict, "masters"),
        )


def transformers_step(
    model: Any,
    optimizer: Any,
    sequences: list[list[int]],
    weights: list[np.ndarray],
    *,
    shares: int,
    temperature: float = TEMPERATURE,
) -> list[list[float]]:
    """Take a clipped step with a model of transformers under autocast, and return its logprobs of the sequences.

    The batch runs in equal `shares`, in turn, and their gradients are added, as DDP's are.
    """
    import torch
    from torch.nn.utils.rnn import pad_sequence

    device = model.device

    def backward_share(sequences: list[list[int]], weights: list[np.ndarray]) -> list[list[float]]:
        ids = pad_sequence(list(map(torch.tensor, sequences)), batch_first=True).to(device)
        padded_weights = pad_sequence(list(map(torch.tensor, weights)), batch_first=True).to(device)
        with torch.autocast(device.type, torch.bfloat16):
            logits = model(ids[:, :-1], use_cache=False).logits
        logprobs = (logits.float() / temperature).log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
        (-logprobs * padded_weights).sum().backward()
        return [row[: len(sequence_weights)] for row, sequence_weights in zip(logprobs.tolist(), weights, strict=True)]

    share_size = len(sequences) // shares
    parts = [slice(first, first + share_size) for first in range(0, len(sequences), share_size)]
    logprobs = [row for part in parts for row in backward_share(sequences[part], weights[part])]
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    optimizer.zero_grad()
    return logprobs


@contextmanager
def _theirs(options: dict[str, Any], _: int, dp: int) -> Iterator[Setup]:
    """Start transformers' trainer, with fp32 masters and a share for each replica, beside our engine as the sampler."""
    import torch

    from samesum.backends.transformers_model import load_model
    from samesum.core.model.checkpoint import open_checkpoint

    model = load_model(open_checkpoint(options["model"], layers=options["layers"]), "float32").to(options["device"])
    optimizer = torch.optim.AdamW(model.requires_grad_().parameters(), RECIPE.lr, weight_decay=0)

    def learn(sequences: list[list[int]], weights: list[np.ndarray]) -> list[list[float]]:
        logprobs = transformers_step(model, optimizer, sequences, weights, shares=dp)
        engine.load_weights(model)
        return logprobs

    with Engine(**options) as engine:
        yield Setup(engine, learn, model.state_dict)


def logprob_gaps(samples: Sequence[Generation], trainer_logprobs: Sequence[Sequence[float]]) -> list[np.ndarray]:
    """Return, for each sample, the trainer's logprob of each of its new tokens less the sampler's."""
    return [
        np.subtract(logprobs[-len(sample.logprobs) :], sample.logprobs)
        for sample, logprobs in zip(samples, trainer_logprobs, strict=True)
    ]


def _step(setup: Setup, size: Size, seed: int) -> dict[str, float]:
    """Take one GRPO step, and return its mean reward and the mean gap between the trainer's and sampler's logprobs."""
    texts, answers = problems(size.prompts, seed)
    options: dict[str, Any] = {"temperature": TEMPERATURE, "seed": seed, "logprobs_mode": "processed_logprobs"}
    samples = setup.sampler.generate(texts, n=size.group, max_tokens=size.tokens, **options)
    rewards = [
        reward(sample.text or str(sample.token_ids), answers[index // size.group])
        for index, sample in enumerate(samples)
    ]
    weights = loss_weights(samples, rewards, size.group)
    trainer_logprobs = setup.learn([sample.prompt_token_ids + sample.token_ids for sample in samples], weights)
    gaps = logprob_gaps(samples, trainer_logprobs)
    return {REWARD: statistics.fmean(rewards), GAP: float(np.abs(np.concatenate(gaps)).mean())}


def checksum(tensors: Mapping[str, Any]) -> int:
    """Return a checksum of the tensors' bits, in their order."""
    checksums = [zlib.crc32(as_numpy(tensor).data) for tensor in tensors.values()]
    return zlib.crc32(np.array(checksums, np.uint32).data)


def _size(context: Context) -> Size:
    return QUICK if context.quick else Size()


def _run(context: Context, trainer: str, layout: str, seed: int) -> Run:
    """Train from the start with one seed. The first steps, and those that get a row, note the weights' checksum."""
    size = _size(context)
    model = context.model or ("tiny" if context.quick else SMOLLM2)
    options = {"model": model, "layers": 1 if context.quick else None, "device": context.device, "dtype": "bfloat16"}
    start = _ours if trainer == OURS else _theirs
    run = []
    with start(options, *LAYOUTS[trainer][layout]) as setup:
        for step in range(1, size.steps + 1):
            figures = _step(setup, size, 1000 * (context.seed + seed) + step)
            if step in _shown(size) or step < size.shown_each:
                figures["checksum"] = checksum(setup.masters())
            run.append(figures)
    return run


def _all_runs(context: Context) -> dict[str, dict[str, list[Run]]]:
    """Return each seed's run, by trainer and layout.

    One run leaves a GPU nearly idle, so there they go side by side, in processes of their own.
    """
    seeds = range(_size(context).seeds)
    with ExitStack() as stack:
        started = {}
        for trainer, layouts in LAYOUTS.items():
            map_seeds: Any = map
            if context.device == "cuda":
                pool = ProcessPoolExecutor(RUNS_AT_ONCE[trainer], mp_context=multiprocessing.get_context("spawn"))
                map_seeds = stack.enter_context(pool).map
            started[trainer] = {layout: map_seeds(partial(_run, context, trainer, layout), seeds) for layout in layouts}
        return {
            trainer: {layout: list(runs) for layout, runs in by_layout.items()}
            for trainer, by_layout in started.items()
        }


def _shown(size: Size) -> range:
    """Return the steps that get a row."""
    return range(size.shown_each, size.steps + 1, size.shown_each)


def _diverged_at(run: Run, other: Run) -> int | None:
    """Return the first step at which two runs' checksums differ, or None."""
    for step, (figures, other_figures) in enumerate(zip(run, other, strict=True), 1):
        if figures.get("checksum") != other_figures.get("checksum"):
            return step
    return None


def row(context: Context, case: Case) -> dict[str, Any]:
    """Return a figure's mean over the seeds. A reward or a gap is also a mean over the steps since the last row."""
    size = _size(context)
    trainer = case["trainer"]

    def runs(layout: str) -> list[Run]:
        """Return each seed's run up to this case's step."""
        whole_runs = context.once("runs", partial(_all_runs, context))[trainer][layout]
        return [run[: case["step"]] for run in whole_runs]

    if case["figure"] == DIVERGED:
        first_layout, second_layout = LAYOUTS[trainer]
        steps = list(map(_diverged_at, runs(first_layout), runs(second_layout)))
        return {"value": statistics.fmean(step is not None for step in steps), "by_seed": steps}
    means = []
    for run in runs(case["layout"]):
        means.append(statistics.fmean(figures[case["figure"]] for figures in run[-size.shown_each :]))
    return {"value": statistics.fmean(means), "by_seed": means}


def cases(context: Context) -> list[Case]:
    """List each figure by trainer, layout and step. Divergence has only the second layout, against the first."""
    return [
        {"figure": figure, "trainer": trainer, "layout": layout, "step": step}
        for figure in (REWARD, GAP, DIVERGED)
        for trainer, layouts in LAYOUTS.items()
        for layout in list(layouts)[1 if figure == DIVERGED else 0 :]
        for step in _shown(_size(context))
    ]


EXPERIMENT = Experiment(
    name="on_policy",
    question="Does a trainer that has the sampler's logprobs learn differently, and do two layouts' weights diverge?",
    cases=cases,
    row=row,
    plot=Plot(x="step", y="value", lines=["trainer", "layout"], panels="figure"),
    takes_model=True,
)

if __name__ == "__main__":
    main(EXPERIMENT)
