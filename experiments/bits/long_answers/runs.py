"""Runs GRPO on stories several times with one trainer and its sampler. As a program, it is a worker that does so."""

import statistics
import time
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from samesum.engine import Engine
from samesum.experiments.bits.long_answers.stories import HELD_OUT_NOUNS, TRAINING_NOUNS, prompt_of, reward, word_lists
from samesum.experiments.bits.on_policy import GAP, OURS, REWARD, checksum, logprob_gaps
from samesum.experiments.examples.sums import loss_weights
from samesum.experiments.harness import workers
from samesum.outputs import Generation

if TYPE_CHECKING:
    from samesum.experiments.bits.long_answers.trainers import Policy

HELD_OUT = "held-out reward"
ROUTES = "share of routes that differ"
SPREAD = "deviation of a sequence's log ratio"
LEARNING_RATE = 5e-6  # Granite is sensitive: a first update at 3e-5 can move its logprobs by about 1.
TEMPERATURE = 1.0
HELD_OUT_SEED = 0  # Every evaluation of every run has the same prompts and draws.
CACHED_TOKENS = 192  # for each sequence that is sampled at once


class Size(NamedTuple):
    """The size of a run. A step samples `group` answers of `tokens` tokens to each of `prompts` lists of `words`."""

    steps: int = 20
    shown_each: int = 5  # steps from one row to the next
    seeds: int = 3
    prompts: int = 8
    group: int = 8
    words: int = 8
    tokens: int = 64
    held_out_prompts: int = 128


QUICK = Size(steps=1, shown_each=1, seeds=1, prompts=1, group=2, words=1, tokens=2, held_out_prompts=1)


def _sample(
    sampler: Engine, lists: Sequence[Sequence[str]], *, group: int, tokens: int, seed: int
) -> tuple[list[Generation], list[float]]:
    """Sample `group` stories for each list of words, and return them with their rewards."""
    samples = sampler.generate(
        [prompt_of(sampler, words) for words in lists],
        n=group,
        max_tokens=tokens,
        ignore_eos=True,
        temperature=TEMPERATURE,
        seed=seed,
        logprobs_mode="processed_logprobs",
    )
    if sampler.tokenizer is None:  # Such a model writes no words, so any reward that varies must do.
        return samples, [statistics.fmean(sample.token_ids) % 10 / 10 for sample in samples]
    return samples, [reward(sample.text or "", lists[index // group]) for index, sample in enumerate(samples)]


def _held_out_reward(sampler: Engine, size: Size) -> float:
    """Return the mean reward of one story for each list of nouns that training never sees."""
    lists = word_lists(HELD_OUT_NOUNS, count=size.held_out_prompts, words=size.words, seed=HELD_OUT_SEED)
    _, rewards = _sample(sampler, lists, group=1, tokens=size.tokens, seed=HELD_OUT_SEED)
    return statistics.fmean(rewards)


def _differing_routes(policy: "Policy", sequences: list[list[int]], tokens: int) -> float:
    """Return the share of pairs of a layer and a row in which trainer and sampler choose different sets of experts.

    The rows are those that predict the last `tokens` of a sequence.
    """
    from samesum.experiments.bits.long_answers.routes import sampler_routes

    differs = (policy.routes(sequences) != sampler_routes(policy.sampler, sequences)).any(axis=-1)
    row_ends = np.cumsum([len(sequence) - 1 for sequence in sequences])
    return statistics.fmean(differs[:, end - tokens : end].mean() for end in row_ends)


def _step(policy: "Policy", size: Size, seed: int, *, compares_routes: bool) -> dict[str, float]:
    """Take one GRPO step, and return its figures. Routes are compared on the first half of the batch."""
    lists = word_lists(TRAINING_NOUNS, count=size.prompts, words=size.words, seed=seed)
    samples, rewards = _sample(policy.sampler, lists, group=size.group, tokens=size.tokens, seed=seed)
    sequences = [sample.prompt_token_ids + sample.token_ids for sample in samples]
    figures = {REWARD: statistics.fmean(rewards)}
    if compares_routes:
        figures[ROUTES] = _differing_routes(policy, sequences[: len(sequences) // 2], size.tokens)
    trainer_logprobs = policy.learn(sequences, loss_weights(samples, rewards, size.group))
    gaps = np.stack(logprob_gaps(samples, trainer_logprobs))
    return figures | {GAP: float(np.abs(gaps).mean()), SPREAD: float(gaps.sum(axis=1).std(ddof=1))}


def _run(policy: "Policy", size: Size, seed: int) -> dict[str, Any]:
    """Train from the checkpoint with one seed.

    The result has `steps`, with the figures of each from step 0 on, the last masters' `checksum`, and the `seconds`.
    """
    started = time.monotonic()
    policy.start_run()
    steps = [{HELD_OUT: _held_out_reward(policy.sampler, size)}]
    for step in range(1, size.steps + 1):
        is_shown = step % size.shown_each == 0
        figures = _step(policy, size, 1000 * seed + step, compares_routes=is_shown)
        if is_shown:
            figures[HELD_OUT] = _held_out_reward(policy.sampler, size)
        steps.append(figures)
    return {"steps": steps, "checksum": checksum(policy.masters()), "seconds": round(time.monotonic() - started, 1)}


def runs_of(
    *, trainer: str, options: Mapping[str, Any], seeds: Mapping[str, int], quick: bool
) -> Generator[workers.Result, None, None]:
    """Start a trainer whose engine has these `options`, and yield a run under each key of `seeds`."""
    from samesum.experiments.bits.long_answers.trainers import OurPolicy, TransformersPolicy

    size = QUICK if quick else Size()
    batch_sizes = sorted({size.prompts * size.group, size.held_out_prompts})
    policy: Policy = (OurPolicy if trainer == OURS else TransformersPolicy)(
        **options,
        lr=LEARNING_RATE,
        temperature=TEMPERATURE,
        kv_cache_tokens=CACHED_TOKENS * batch_sizes[-1],  # Other runs need the rest of the card.
        cudagraph_capture_sizes=batch_sizes,  # This and the next are what `sampler_routes` needs.
        enable_prefix_caching=False,
    )
    with closing(policy):
        for key, seed in seeds.items():
            yield key, _run(policy, size, seed)


if __name__ == "__main__":
    workers.serve(runs_of)
