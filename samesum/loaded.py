"""A model with its backend and tokenizer. `Engine`, the commands and the integrations all run on one."""

import math
from collections.abc import Iterator, Sequence, Sized
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice
from threading import RLock
from typing import Any, NamedTuple

from samesum.backends import calibrate, open_backend
from samesum.backends.backend import OnResult
from samesum.backends.on_ranks import OnRanks
from samesum.core.arrays import named_arrays
from samesum.core.diff.model_ops import recordable_tokens
from samesum.core.diff.recordings import Recording
from samesum.core.errors import InputError, placed, some_of, warn
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.generation import listed
from samesum.core.model.updates import named_tensors, updated
from samesum.core.scheduling.backlog import OnTokens
from samesum.core.scheduling.demand import cache_size, require_room
from samesum.core.scheduling.requests import Request, Result
from samesum.core.scheduling.sampling import Counted, SampleCounts, scoring_at
from samesum.core.scratch import ScratchFolder
from samesum.core.settings.sampling_params import MAX_SAMPLES_IN_A_CALL, SETTINGS, SamplingParams, changed
from samesum.core.text.prompts import Prompt, tokens_of
from samesum.core.text.tokenizer import Tokenizer
from samesum.options import Options


def is_finite(result: Result) -> bool:
    return all(map(math.isfinite, result.logprobs))


class Work(NamedTuple):
    prompts: list[Prompt]  # that of each request
    requests: list[Request]
    counted: Counted  # what it added to the counts of samples


class LoadedModel:
    """Threads take turns: the ranks run one call at a time."""

    def __init__(self, options: Options) -> None:
        if options.arithmetic and options.backend != "jax":
            raise InputError("--arithmetic says which card JAX predicts; add --backend jax, or drop it")
        self.options = options
        checkpoint, self.settings = options.resolve()
        self.tokenizer = Tokenizer(checkpoint)
        self.tokenizer.date = options.day()
        self.calibration = options.calibration(checkpoint, self.tokenizer)  # empty once it has run
        self.backend = open_backend(options.backend, checkpoint, self.settings)
        self.sample_counts = SampleCounts()
        self.lock = RLock()
        self._scratch: ScratchFolder | None = None
        self._warned: set[str] = set()
        self.closings = 0

    @property
    def checkpoint(self) -> Checkpoint:
        return self.backend.checkpoint

    def close(self) -> None:
        self.closings += 1  # before the lock, which a loop in another thread would keep taking
        with self.lock:
            self.backend.close()

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    def work_to_score(self, prompts: Sequence[Prompt], *, temperature: float = 1.0, last_is_free: bool = False) -> Work:
        """The last token is only a target, so with `last_is_free` it need not fit the context."""
        sampling = scoring_at(temperature)
        tokens = [tokens_of(prompt, self.tokenizer, self.checkpoint.spec, -last_is_free) for prompt in prompts]
        if idle := [name for name in SETTINGS if any(name in prompt.own for prompt in prompts)]:
            self.warn_once(f"these fields of the prompts have no effect on scores: {', '.join(idle)}")
        requests = [Request(each, sampling=sampling) for each in tokens]
        for prompt, request in zip(prompts, requests, strict=True):
            require_room(prompt.where, request, self.settings)
        return Work(list(prompts), requests, {})

    def _params_of(self, prompt: Prompt, given: SamplingParams) -> SamplingParams:
        """A prompt's own fields win."""
        with placed(prompt.where):
            own, vocabulary = changed(given, prompt.own), self.checkpoint.spec.vocabulary
            if (token := max(own.stop_token_ids or (0,))) >= vocabulary:
                raise InputError(f"stop token {token} is out of range; the vocabulary is 0 to {vocabulary - 1}")
            if own.stop and not self.backend.detokenizer:
                self.backend.detokenizer = self.tokenizer.detokenizer
        if not own.temperature and (own.n > 1 or own.top_k or own.top_p < 1 or own.min_p):
            self.warn_once("temperature 0 is greedy: n gives copies, and top-k, top-p and min-p have no effect")
        return own

    def work_to_continue(
        self, prompts: Sequence[Prompt], params: Sequence[SamplingParams], *, for_text: bool = True
    ) -> Work:
        """Make the requests, with a prompt's n copies after each other, and count those that are sampled with no seed.

        `for_text` says that someone will read the text, and may expect the checkpoint's own generation settings.
        """
        params = [self._params_of(prompt, shared) for prompt, shared in zip(prompts, params, strict=True)]
        if (total := sum(settings.n for settings in params)) > MAX_SAMPLES_IN_A_CALL:
            raise InputError(
                f"{total:,} samples are more than the limit of {MAX_SAMPLES_IN_A_CALL:,} in one call; "
                "lower n, or give fewer prompts at a time"
            )
        copies: list[tuple[Prompt, Request, SamplingParams]] = []
        for prompt, settings in zip(prompts, params, strict=True):
            request = Request(
                tokens_of(prompt, self.tokenizer, self.checkpoint.spec, settings.max_tokens),
                settings.max_tokens,
                () if settings.ignore_eos else self.checkpoint.generation.end_tokens,
                stop_tokens=tuple(settings.stop_token_ids or ()),
                stop_texts=tuple(settings.stop or ()),
                top_logprobs=settings.logprobs,
            )
            require_room(prompt.where, request, self.settings)
            copies += [(prompt, request, settings)] * settings.n
        if for_text:
            self.tokenizer.decode([])  # one that cannot be read must not show only after the work
            self._warn_of_generation_settings(params)
        samplings, counted = self.sample_counts.draw(
            [request.prompt for _, request, _ in copies], [settings for *_, settings in copies], self.options.seed
        )
        requests = [replace(request, sampling=x) for (_, request, _), x in zip(copies, samplings, strict=True)]
        return Work([prompt for prompt, *_ in copies], requests, counted)

    def _warn_of_generation_settings(self, params: Sequence[SamplingParams]) -> None:
        left_out: dict[str, Any] = {}
        for settings in dict.fromkeys(params):
            left_out |= self.checkpoint.generation.not_applied(settings)
        if left_out:
            self.warn_once(f"these generation settings of {self.checkpoint.name} are not applied: {listed(left_out)}")

    def _prepare(self) -> None:
        if self.options.dtype == "auto":
            self.checkpoint.default_dtype(self.warn_once)
        if self.calibration:
            self.backend.checkpoint = calibrate(self.options.backend, self.checkpoint, self.settings, self.calibration)
            self.calibration = []

    def load(self, requests: Sequence[Request]) -> None:
        """Now, and with a cache for these, where the first call would otherwise do it."""
        with self.lock:
            self._prepare()
            self.backend.by_rank(lambda _: None, cache_size(requests, self.settings))

    def serve(
        self, requests: Sequence[Request], on_result: OnResult | None = None, *, on_tokens: OnTokens | None = None
    ) -> list[Result]:
        """Run requests to their end, and return their results. `Backend.serve` describes the two listeners."""
        if not requests:
            return []
        with self.lock:
            self._prepare()
            return self.backend.serve(requests, on_result, on_tokens=on_tokens)

    def advance(self, closings: int) -> None:
        """Run a few steps of the backlog, unless a submitted request has ended and waits to be taken.

        `closings` is the count that the caller saw when it began. If `close` was called since, this raises InputError
        and does not start the ranks again.
        """
        with self.lock:
            if closings != self.closings:
                raise InputError("the engine was closed; call finished() again to start it and go on")
            backlog = self.backend.backlog
            if backlog.unfinished_count and backlog.first_ended_submitted() is None:
                self._prepare()
                self.backend.advance()

    def reset_prefix_cache(self) -> None:
        with self.lock:
            self.backend.start_afresh()

    def not_finite(self, prompts: Sequence[Prompt], results: Sequence[Result]) -> str | None:
        """The error to give, if some logprobs are not."""
        if not (places := [x.where for x, result in zip(prompts, results, strict=True) if not is_finite(result)]):
            return None
        return (
            f"{some_of(places)}: the logprobs are not finite; "
            f"check the weights, or whether activations overflow {self.settings.dtype}"
        )

    def record(self, prompts: Sequence[Prompt]) -> Recording:
        requests = self.work_to_score(prompts).requests
        inputs, most = sum(x.inputs for x in requests), recordable_tokens(self.checkpoint.spec, self.settings.tp)
        if not 0 < inputs <= most:
            raise InputError(
                f"the prompts have {inputs} tokens to score, and a recording of this model takes 1 to {most}"
            )
        with self.lock:
            self._prepare()
            recording = self.backend.record([request.prompt for request in requests])
        is_ours = self.options.backend != "transformers" and self.settings.invariance != "off"
        return replace(recording, bits_version=self.settings.bits_version if is_ours else None)

    @contextmanager
    def between_requests(self) -> Iterator[None]:
        """For a change of the weights."""
        with self.lock:
            if count := self.backend.backlog.unfinished_count:
                raise InputError(f"{count} requests are unfinished on the old weights; let them finish, or abort them")
            self._prepare()
            yield

    def updated(self, checkpoint: Checkpoint, weights: Any) -> Checkpoint:
        """Return the checkpoint with these weights in place of its own. They are kept in a temporary file."""
        self._scratch = self._scratch or ScratchFolder("samesum-weights-")
        return updated(checkpoint, named_arrays(weights), self._scratch.path)

    def load_weights(self, weights: Any) -> None:
        with self.between_requests():
            pairs = named_tensors(weights)
            first = list(islice(pairs, 1))
            pairs = chain(first, pairs)
            if first and isinstance(self.backend, OnRanks) and self.backend.takes_directly(first[0][1]):
                return self.backend.hand_over(
                    pairs, lasting=isinstance(weights, Sized) or hasattr(weights, "state_dict")
                )
            self.backend.load_weights(self.updated(self.checkpoint, pairs if first else ()))
