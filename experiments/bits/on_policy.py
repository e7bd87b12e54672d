"""GRPO on sums, with our trainer and with transformers' beside our sampler, each on two layouts."""

import statistics
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from samesum.core.arrays import as_numpy
from samesum.core.training.recipe import Recipe
from samesum.engine import Engine
from samesum.experiments import Context, Experiment, Plot, main
from samesum.experiments.examples.sums import LEARNING_RATE, SMOLLM2, TEMPERATURE, advantages, problems, reward
from samesum.experiments.harness.runner import Case
from samesum.trainer import Trainer

RECIPE = Recipe(lr=LEARNING_RATE, pack_tokens=512)
REWARD, GAP, PARTED = "reward", "mean gap in logprobs", "share of seeds whose weights have parted"
OURS, THEIRS = "samesum", "transformers"
# Our sampler has one set of bits, so only the trainer's layout can matter.
LAYOUTS = {OURS: {"TP 1": (1, 1), "TP 2, DP 2": (2, 2)}, THEIRS: {"DP 1": (1, 1), "DP 2": (1, 2)}}

Run = list[dict[str, float]]  # by step
Learn = Callable[[list[list[int]], list[np.ndarray]], Sequence[Sequence[float]]]  # -> the trainer's logprobs


class Size(NamedTuple):
    steps: int = 20
    shown_each: int = 2
    seeds: int = 3
    prompts: int = 16
    group: int = 8
    tokens: int = 4


QUICK = Size(steps=2, shown_each=1, seeds=1, prompts=2, group=2, tokens=2)


class Setup(NamedTuple):
    sampler: Engine
    learn: Learn
    masters: Callable[[], Mapping[str, Any]]


@contextmanager
def _ours(options: dict[str, Any], tp: int, dp: int) -> Iterator[Setup]:
    with Trainer(**options, tp=tp, dp=dp, lr=RECIPE.lr, pack_tokens=RECIPE.pack_tokens) as trainer:
        yield Setup(
            trainer,
            lambda *batch: trainer.step(*batch, temperature=TEMPERATURE).logprobs,
            partial(trainer.state_dict, "masters"),
        )


@contextmanager
def _theirs(options: dict[str, Any], _: int, dp: int) -> Iterator[Setup]:
    """fp32 masters under autocast. Each replica's share runs in turn, and their gradients are added, as DDP's are."""
    import torch
    from torch.nn.utils.rnn import pad_sequence

    from samesum.backends.transformers_model import load_model
    from samesum.core.model.checkpoint import open_checkpoint

    model = load_model(open_checkpoint(options["model"], layers=options["layers"]), "float32").to(
        device := options["device"]
    )
    optimizer = torch.optim.AdamW(model.requires_grad_().parameters(), RECIPE.lr, weight_decay=0)

    def of_share(sequences: list[list[int]], weights: list[np.ndarray]) -> list[list[float]]:
        ids, factors = (
            pad_sequence(list(map(torch.tensor, x)), batch_first=True).to(device) for x in (sequences, weights)
        )
        with torch.autocast(device, torch.bfloat16):
            logits = model(ids[:, :-1], use_cache=False).logits
        found = (logits.float() / TEMPERATURE).log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
        (-found * factors).sum().backward()
        return [row[: len(own)] for row, own in zip(found.tolist(), weights, strict=True)]

    def learn(sequences: list[list[int]], weights: list[np.ndarray]) -> list[list[float]]:
        each = len(sequences) // dp
        shares = [slice(first, first + each) for first in range(0, len(sequences), each)]
        found = [row for share in shares for row in of_share(sequences[share], weights[share])]
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        engine.load_weights(model)
        return found

    with Engine(**options) as engine:
        yield Setup(engine, learn, model.state_dict)


def _step(setup: Setup, size: Size, seed: int) -> dict[str, float]:
    """On-policy, GRPO's gradient is that of the logprobs, weighted by the advantages."""
    texts, answers = problems(size.prompts, seed)
    options: dict[str, Any] = {"temperature": TEMPERATURE, "seed": seed, "logprobs_mode": "processed_logprobs"}
    samples = setup.sampler.generate(texts, n=size.group, max_tokens=size.tokens, **options)
    rewards = [reward(x.text or str(x.token_ids), answers[index // size.group]) for index, x in enumerate(samples)]
    shares = advantages(rewards, size.group) / sum(len(x.token_ids) for x in samples)
    weights = [
        np.repeat([0, share], [len(x.prompt_token_ids) - 1, len(x.token_ids)]).astype("f4")
        for x, share in zip(samples, shares, strict=True)
    ]
    found = setup.learn([x.prompt_token_ids + x.token_ids for x in samples], weights)
    gaps = np.concatenate(
        [np.subtract(own[-len(x.logprobs) :], x.logprobs) for x, own in zip(samples, found, strict=True)]
    )
    return {REWARD: statistics.fmean(rewards), GAP: float(np.abs(gaps).mean())}


def _checksum(tensors: Mapping[str, Any]) -> int:
    return zlib.crc32(np.array([zlib.crc32(as_numpy(x).data) for x in tensors.values()], np.uint32).data)


def _run(context: Context, trainer: str, layout: str, seed: int) -> Run:
    size, model = QUICK if context.quick else Size(), context.model or ("tiny" if context.quick else SMOLLM2)
    options = {"model": model, "layers": 1 if context.quick else None, "device": context.device, "dtype": "bfloat16"}
    with (_ours if trainer == OURS else _theirs)(options, *LAYOUTS[trainer][layout]) as setup:
        return [
            _step(setup, size, 1000 * (context.seed + seed) + step)
            | ({"checksum": _checksum(setup.masters())} if step in _shown(size) or step < size.shown_each else {})
            for step in range(1, size.steps + 1)
        ]


def _shown(size: Size) -> range:
    return range(size.shown_each, size.steps + 1, size.shown_each)


def _parted_at(run: Run, other: Run) -> int | None:
    differ = (a.get("checksum") != b.get("checksum") for a, b in zip(run, other, strict=True))
    return next((step for step, differs in enumerate(differ, 1) if differs), None)


def row(context: Context, case: Case) -> dict[str, Any]:
    """The value is a mean over the seeds, and for a reward or a gap, over the steps since the last row."""
    size, trainer = QUICK if context.quick else Size(), case["trainer"]

    def runs(layout: str) -> list[Run]:
        made = {
            f"{trainer}, {layout}, {seed}": partial(_run, context, trainer, layout, seed) for seed in range(size.seeds)
        }
        return [context.once(*each)[: case["step"]] for each in made.items()]

    if case["figure"] == PARTED:
        steps = list(map(_parted_at, *map(runs, LAYOUTS[trainer])))
        return {"value": statistics.fmean(step is not None for step in steps), "by_seed": steps}
    means = [statistics.fmean(x[case["figure"]] for x in run[-size.shown_each :]) for run in runs(case["layout"])]
    return {"value": statistics.fmean(means), "by_seed": means}


def cases(context: Context) -> list[Case]:
    """A trainer's second layout is compared with its first."""
    return [
        {"figure": figure, "trainer": trainer, "layout": layout, "step": step}
        for figure in (REWARD, GAP, PARTED)
        for trainer, layouts in LAYOUTS.items()
        for layout in list(layouts)[figure == PARTED :]
        for step in _shown(QUICK if context.quick else Size())
    ]


EXPERIMENT = Experiment(
    name="on_policy",
    question="Does a trainer that has the sampler's logprobs learn differently, and do two layouts' weights part?",
    cases=cases,
    row=row,
    plot=Plot(x="step", y="value", lines=["trainer", "layout"], panels="figure"),
    takes_model=True,
)

if __name__ == "__main__":
    main(EXPERIMENT)
