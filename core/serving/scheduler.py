"""Batches requests into steps: first come, first served, with long prompts cut into chunks."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from samesum.core.errors import InputError
from samesum.core.numerics.constants import BEST_TOKEN, KEY_BLOCK, NO_TARGET
from samesum.core.serving.sampling import Sampling
from samesum.core.serving.settings import Settings
from samesum.core.serving.steps import CacheSize, Chunk, Runner, pages_for

CACHE_TOKENS = 1 << 16  # requests wait once this many tokens are held, unless one alone needs more or the size is set


@dataclass(frozen=True)
class Request:
    """Scores the prompt if `max_tokens` is 0, and otherwise continues it: greedily, unless it has `sampling`."""

    prompt: tuple[int, ...]
    max_tokens: int = 0
    end_tokens: tuple[int, ...] = ()
    sampling: Sampling | None = None
    stops: Callable[[Sequence[int]], bool] | None = None  # whether to end after these new tokens

    @property
    def inputs(self) -> int:
        """The most tokens that go through the model. The last token is only ever a target."""
        return len(self.prompt) + self.max_tokens - 1


@dataclass
class Result:
    """The tokens after the first when scoring, or the new tokens, with their logprobs."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    best: list[int] = field(default_factory=list, compare=False)  # the most likely token in each place
    seconds: list[float] = field(default_factory=list, compare=False)  # until each step that gave tokens


class StepNews(NamedTuple):
    tokens: int  # of the requests' `inputs`, those that the step ran or made needless
    finished: dict[int, Result]  # by the request's index


@dataclass
class _Running:
    index: int
    request: Request
    result: Result
    pages: tuple[int, ...]
    cached: int = 0

    def next_chunk(self, budget: int) -> Chunk:
        prompt, start = self.request.prompt, self.cached
        if not self.request.max_tokens:
            stop = min(start + budget, len(prompt) - 1)
            return Chunk(start, prompt[start:stop], prompt[start + 1 : stop + 1], self.pages)
        tokens = prompt[start : start + budget] or (self.result.tokens[-1],)
        last = BEST_TOKEN if start + len(tokens) >= len(prompt) else NO_TARGET
        sampling = self.request.sampling
        draw = sampling.draw(start + len(tokens)) if sampling and last == BEST_TOKEN else None
        return Chunk(start, tokens, (NO_TARGET,) * (len(tokens) - 1) + (last,), self.pages, draw)

    def is_finished(self) -> bool:
        request, tokens = self.request, self.result.tokens
        if self.cached == request.inputs:
            return True
        return bool(tokens) and (tokens[-1] in request.end_tokens or bool(request.stops and request.stops(tokens)))


def require_room(where: str, request: Request, settings: Settings) -> None:
    if settings.kv_cache_tokens and request.inputs > (room := pages_for(settings.kv_cache_tokens) * KEY_BLOCK):
        raise InputError(
            f"{where}: it needs {request.inputs} tokens of the KV cache, which holds {room}; raise --kv-cache-tokens"
        )


def deal(requests: Sequence[Request], replicas: int) -> list[list[int]]:
    """For each DP replica, the indices of its requests. Each goes to the one with the fewest tokens so far."""
    shares: list[list[int]] = [[] for _ in range(replicas)]
    tokens = [0] * replicas
    for index, request in enumerate(requests):
        shares[least := tokens.index(min(tokens))].append(index)
        tokens[least] += request.inputs
    return shares


def cache_size(requests: Sequence[Request], settings: Settings) -> CacheSize:
    longest = max((request.inputs for request in requests), default=0)
    if settings.kv_cache_tokens:
        return CacheSize(pages_for(settings.kv_cache_tokens), longest)
    at_once = sorted(pages_for(request.inputs) for request in requests)[-settings.max_num_seqs :]
    return CacheSize(max(min(sum(at_once), pages_for(CACHE_TOKENS)), pages_for(longest)), longest)


def serve(
    runner: Runner,
    requests: Sequence[Request],
    settings: Settings,
    after_step: Callable[[StepNews], object] | None = None,
) -> list[Result]:
    """Runs all requests on a runner whose cache has at least `cache_size(requests, settings)`.

    A request waits until there are pages for all of its tokens, so one that has started never has to give way.
    """
    started = time.perf_counter()
    results = [Result() for _ in requests]
    waiting = deque(index for index, request in enumerate(requests) if request.inputs)
    free = deque(range(cache_size(requests, settings).pages))
    running: list[_Running] = []
    while waiting or running:
        chunks: list[Chunk] = []
        budget = settings.max_num_batched_tokens
        while budget and len(chunks) < settings.max_num_seqs:
            if len(chunks) == len(running):
                if not waiting or (needed := pages_for(requests[waiting[0]].inputs)) > len(free):
                    break
                index, pages = waiting.popleft(), tuple(free.popleft() for _ in range(needed))
                running.append(_Running(index, requests[index], results[index], pages))
            chunks.append(running[len(chunks)].next_chunk(budget))
            budget -= len(chunks[-1].tokens)

        output = runner.step(chunks)
        tokens, logprobs, best = (values.tolist() for values in (output.tokens, output.logprobs, output.best))
        seconds, first, done, finished = time.perf_counter() - started, 0, 0, {}
        for sequence, chunk in zip(running, chunks, strict=False):
            stop = first + len(chunk.targets) - chunk.targets.count(NO_TARGET)
            sequence.result.tokens += tokens[first:stop]
            sequence.result.logprobs += logprobs[first:stop]
            sequence.result.best += best[first:stop]
            sequence.result.seconds += [seconds] * (stop > first)
            sequence.cached, first = chunk.stop, stop
            done += len(chunk.tokens)
            if sequence.is_finished():
                finished[sequence.index] = sequence.result
                free.extend(sequence.pages)
                done += sequence.request.inputs - sequence.cached
        running = [sequence for sequence in running if sequence.index not in finished]
        if after_step:
            after_step(StepNews(done, finished))
    runner.finish()
    return results
