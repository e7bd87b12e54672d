"""Batches requests into steps: first come, first served, with long prompts cut into chunks."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from samesum.core.numerics.constants import BEST_TOKEN, NO_TARGET
from samesum.core.progress import Progress
from samesum.core.serving.steps import CacheSize, Chunk, Runner, pages_for
from samesum.core.settings import Settings

CACHE_TOKENS = 1 << 16  # requests wait once this many tokens are held, unless one alone needs more


@dataclass(frozen=True)
class Request:
    """Scores the prompt if `max_tokens` is 0, and otherwise continues it greedily."""

    prompt: tuple[int, ...]
    max_tokens: int = 0
    end_tokens: tuple[int, ...] = ()

    @property
    def inputs(self) -> int:
        """The most tokens that go through the model. The last token is only ever a target."""
        return len(self.prompt) + self.max_tokens - 1


@dataclass
class Result:
    """The tokens after the first when scoring, or the new tokens, with their logprobs."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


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
        return Chunk(start, tokens, (NO_TARGET,) * (len(tokens) - 1) + (last,), self.pages)

    @property
    def finished(self) -> bool:
        ended = any(token in self.request.end_tokens for token in self.result.tokens[-1:])
        return ended or self.cached == self.request.inputs


def cache_size(requests: Sequence[Request], settings: Settings) -> CacheSize:
    longest = max((request.inputs for request in requests), default=0)
    at_once = sorted(pages_for(request.inputs) for request in requests)[-settings.max_num_seqs :]
    return CacheSize(max(min(sum(at_once), pages_for(CACHE_TOKENS)), pages_for(longest)), longest)


def serve(runner: Runner, requests: Sequence[Request], settings: Settings, progress: Progress) -> list[Result]:
    """Runs all requests on a runner whose cache has `cache_size(requests, settings)`."""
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
        tokens, logprobs, first = output.tokens.tolist(), output.logprobs.tolist(), 0
        for sequence, chunk in zip(running, chunks, strict=False):
            stop = first + len(chunk.targets) - chunk.targets.count(NO_TARGET)
            sequence.result.tokens += tokens[first:stop]
            sequence.result.logprobs += logprobs[first:stop]
            sequence.cached, first = chunk.stop, stop
            done += len(chunk.tokens)
            if sequence.finished:
                free.extend(sequence.pages)
                done += sequence.request.inputs - sequence.cached
        running = [sequence for sequence in running if not sequence.finished]
        progress.update(done, total, "tokens")
    return results
