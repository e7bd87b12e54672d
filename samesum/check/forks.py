"""Decodes a check's prompts beside other sequences that share their pages, so that attention reads those once."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from samesum.check.schedules import Outcome, Prompts, joined
from samesum.core.numerics.constants import KEY_BLOCK
from samesum.core.scheduling.steps import CacheSize, Chunk, StateSlots, pages_for
from samesum.torch_backend.runtime.runner import TorchRunner

# For each fork, how many of the prompt's full pages it does not share. So the prefixes nest, and end within a segment.
UNSHARED_PAGES = (0, 1, 0)
FORK_PAGES = sum(unshared + 1 for unshared in UNSHARED_PAGES)


def has_forks(prompt: tuple[int, ...]) -> bool:
    """Say whether the prompt has a full page to share, and a token to decode after it."""
    return len(prompt) - 1 > KEY_BLOCK


def _chunk(tokens: tuple[int, ...], pages: tuple[int, ...], start: int, stop: int) -> Chunk:
    return Chunk(start, tokens[start:stop], tokens[start + 1 : stop + 1], pages)


def _fork_chunk(tokens: tuple[int, ...], pages: tuple[int, ...], start: int, stop: int) -> Chunk:
    """Return a chunk of a fork. Nobody reads its results, so it keeps no recurrent state, and spares the prompt's."""
    return replace(_chunk(tokens, pages, start, stop), state=StateSlots())


def _run_with_forks(runner: TorchRunner, prompt: tuple[int, ...], free_pages: Iterator[int]) -> Outcome:
    """Prefill a prompt's full pages, and decode its other tokens in the same steps as its forks'."""
    inputs = len(prompt) - 1
    full_pages = (inputs - 1) // KEY_BLOCK
    prefilled = full_pages * KEY_BLOCK
    pages = tuple(itertools.islice(free_pages, full_pages + 1))
    forks = []
    prefill = [_chunk(prompt, pages, 0, prefilled)]
    for fork, unshared in enumerate(UNSHARED_PAGES, 1):
        shared = (full_pages - unshared) * KEY_BLOCK
        fork_tokens = prompt[:shared] + prompt[shared - fork : -fork] if shared else prompt[::-1]
        fork_pages = pages[: full_pages - unshared] + tuple(itertools.islice(free_pages, unshared + 1))
        forks.append((fork_tokens, fork_pages))
        if unshared:
            prefill.append(_fork_chunk(fork_tokens, fork_pages, shared, prefilled))

    output = runner.step(prefill, keep_hidden=True)
    assert output.hidden is not None
    outcomes = [Outcome(output.hidden, output.logprobs).rows(slice(prefilled))]
    for position in range(prefilled, inputs):
        chunks = [_fork_chunk(*fork, position, position + 1) for fork in forks]
        row = position % (len(chunks) + 1)  # the prompt takes each place in the batch in turn
        chunks.insert(row, _chunk(prompt, pages, position, position + 1))
        output = runner.step(chunks, keep_hidden=True)
        assert output.hidden is not None
        outcomes.append(Outcome(output.hidden, output.logprobs).rows(slice(row, row + 1)))
    return joined(outcomes)


def run_forked(runner: TorchRunner, prompts: Prompts) -> Outcome:
    """Score the prompts. Those that `has_forks` must come last, and the others are prefilled together."""
    started = time.perf_counter()
    prompt_pages = sum(pages_for(len(prompt)) for prompt in prompts)
    forked = list(filter(has_forks, prompts))
    size = CacheSize(prompt_pages + FORK_PAGES * len(forked), max(map(len, prompts)))
    pages = min(runner.reserve(size), size.pages)  # only the pool for every token may have grown beyond that
    free_pages = iter(np.random.default_rng(0).permutation(pages).tolist())
    short_prompts = prompts[: len(prompts) - len(forked)]
    chunks = [_chunk(prompt, (next(free_pages),), 0, len(prompt) - 1) for prompt in short_prompts]
    output = runner.step(chunks, keep_hidden=True)
    assert output.hidden is not None
    runner.planner.plans_always = True  # so few sequences would not get a plan on a GPU
    outcomes = [Outcome(output.hidden, output.logprobs), *(_run_with_forks(runner, x, free_pages) for x in forked)]
    runner.finish()
    return joined(outcomes)._replace(seconds=time.perf_counter() - started)
