"""Batches requests into steps: first come, first served, with long prompts cut into chunks."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from samesum.core.errors import InputError
from samesum.core.numerics.constants import BEST_TOKEN, KEY_BLOCK, NO_TARGET
from samesum.core.progress import Progress
from samesum.core.serving.sampling import Sampling
from samesum.core.serving.steps import CacheSize, Chunk, Runner, pages_for
from samesum.core.settings import Settings

CACHE_TOKENS = 1 << 16  # requests wait once this many tokens are held, unless one alone needs more or the size is set


@dataclass(frozen=True)
class Request:
    """Scores the prompt if `max_tokens` is 0, and otherwise continues it: greedily, unless it has `sampling`."""

    prompt: tuple[int, ...]
    max_tokens: int = 0
    end_tokens: tuple[int, ...] = ()
    sampling: Sampling | None = None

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


@dataclass
class _Running:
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

    @property
    def finished(self) -> bool:
        ended = any(token in self.request.end_tokens for token in self.result.tokens[-1:])
        return ended or self.cached == self.request.inputs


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


def serve(runner: Runner, requests: Sequence[Request], settings: Settings, progress: Progress) -> list[Result]:
    """Runs all requests on a runner whose cache has at least `cache_size(requests, settings)`.

    A request waits until there are pages for all of its tokens, so one that has started never has to give way.
    """
    started = time.perf_counter()
    results = [Result() for _ in requests]
    waiting = deque((request, result) for request, result in zip(requests, results, strict=True) if request.inputs)
    free = deque(range(cache_size(requests, settings).pages))
    running: list[_Running] = []
    done, total = 0, sum(request.inputs for request in requests)
    while waiting or running:
        chunks: list[Chunk] = []
        budget = settings.max_num_batched_tokens
        while budget and len(chunks) < settings.max_num_seqs:
            if len(chunks) == len(running):
                if not waiting or (needed := pages_for(waiting[0][0].inputs)) > len(free):
                    break
                running.append(_Running(*waiting.popleft(), tuple(free.popleft() for _ in range(needed))))
            chunks.append(running[len(chunks)].next_chunk(budget))
            budget -= len(chunks[-1].tokens)

        output = runner.step(chunks)
        tokens, logprobs, best = (values.tolist() for values in (output.tokens, output.logprobs, output.best))
        seconds, first = time.perf_counter() - started, 0
        for sequence, chunk in zip(running, chunks, strict=False):
            stop = first + len(chunk.targets) - chunk.targets.count(NO_TARGET)
            sequence.result.tokens += tokens[first:stop]
            sequence.result.logprobs += logprobs[first:stop]
            sequence.result.best += best[first:stop]
            sequence.result.seconds += [seconds] * (stop > first)
            sequence.cached, first = chunk.stop, stop
            done += len(chunk.tokens)
            if sequence.finished:
                free.extend(sequence.pages)
                done += sequence.request.inputs - sequence.cached
        running = [sequence for sequence in running if not sequence.finished]
        progress.update(done, total, "tokens")
    runner.finish()
    return results
