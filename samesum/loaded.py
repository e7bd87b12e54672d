"""A model with its backend and tokenizer. `Engine`, the commands and the integrations all run on one."""

import math
import time
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from threading import Lock, RLock
from typing import Any

from samesum.adapters import NamedAdapters, named_sources
from samesum.backends import calibrate, open_backend
from samesum.backends.backend import OnResult
from samesum.backends.on_ranks import OnRanks
from samesum.core.adapters.versions import LEARNED, AdapterVersion
from samesum.core.arrays import named_arrays
from samesum.core.diff.model_ops import recordable_tokens
from samesum.core.diff.recordings import Recording
from samesum.core.errors import InputError, placed, require_choice, some_of, warn
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.updates import named_tensors, updated
from samesum.core.scheduling.backlog import OnTokens
from samesum.core.scheduling.demand import cache_size
from samesum.core.scheduling.requests import Request, Result
from samesum.core.scheduling.sampling import SampleCounts
from samesum.core.scheduling.shared_scores import SharedScores
from samesum.core.scratch import ScratchFolder
from samesum.core.text.prompts import Prompt
from samesum.opening import OpenedModel, open_model
from samesum.options import Options
from samesum.origins import Origins

_GIVE_WAY_SECONDS = 0.001  # in which a thread that waits for the lock wakes up
_QUICKLY_HASHED = 1 << 28  # elements, for which a launcher's processes stay well within their timeout


def recomputes(in_flight: object) -> bool:
    """Check a call's `in_flight`, and say whether unfinished requests go on under the new weights."""
    if in_flight is not None:
        require_choice("in_flight", in_flight, ("recompute",))
    return in_flight is not None


def is_finite(result: Result) -> bool:
    """Say whether all of a result's logprobs are finite."""
    return all(map(math.isfinite, result.logprobs))


class LoadedModel:
    """Runs requests on a backend, and keeps track of its weights and adapters. `work` makes the requests.

    The ranks run one call at a time, so threads take turns by `lock`. `opened` is the options' model, if the caller
    has opened it already. With `learns_adapter`, the default adapter is the one that the ranks' learners hold.

    `weight_version` rises by one with each change of the weights, and with each adapter that replaces another.
    """

    def __init__(self, options: Options, opened: OpenedModel | None = None, *, learns_adapter: bool = False) -> None:
        if options.arithmetic and options.backend != "jax":
            raise InputError("--arithmetic says which card JAX predicts; add --backend jax, or drop it")
        self.options = options
        opened = opened or open_model(options)
        checkpoint = opened.checkpoint
        self.settings = opened.settings
        self.tokenizer = opened.tokenizer()
        self.tokenizer.date = options.day()
        self.weight_version = 0
        self._version_lock = Lock()
        self.adapters = NamedAdapters(
            checkpoint.spec,
            self.settings,
            self.tokenizer,
            is_cut=opened.layers is not None,
            next_weight_version=self._next_weight_version,
        )
        if learns_adapter:
            self.adapters.default = LEARNED
        elif opened.adapter:
            with placed(str(options.model)):
                self.adapters.default = self.adapters.version_of(opened.adapter.terms)
        for name, source in named_sources(options.lora_modules).items():
            self.adapters.load(name, source)
        self.calibration = options.calibration(checkpoint, self.tokenizer)  # empty once it has run
        self.backend = open_backend(options.backend, checkpoint, self.settings)
        if learns_adapter:
            self.backend.backlog.keep_learned_slot()
        self.origins = Origins(options, self.backend, self.calibration)
        self.sample_counts = SampleCounts()
        self.lock = RLock()
        self._waiters: set[object] = set()  # a mark for each thread that waits in `exclusively`
        self.end_turn: Callable[[], object] = lambda: None  # a loop of long turns sets this, to hear of such threads
        self._scratch: ScratchFolder | None = None
        self._warned: set[str] = set()
        self.closings = 0  # the calls of `close` so far

    @property
    def checkpoint(self) -> Checkpoint:
        return self.backend.checkpoint

    @contextmanager
    def exclusively(self) -> Iterator[None]:
        """Hold `lock`. A loop of turns in another thread gives way to this, and would otherwise keep the lock."""
        mark = object()
        try:
            self._waiters.add(mark)
            self.end_turn()
            with self.lock:
                self._waiters.discard(mark)
                yield
        finally:
            self._waiters.discard(mark)

    @property
    def has_waiters(self) -> bool:
        """Say whether any thread waits in `exclusively`."""
        return bool(self._waiters)

    def give_way(self) -> None:
        """Let a thread that waits in `exclusively` have the lock. A loop calls this before each turn."""
        if self._waiters:
            time.sleep(_GIVE_WAY_SECONDS)

    def close(self) -> None:
        """End the ranks, once the call that is running has returned."""
        self.closings += 1  # before the lock, which a loop in another thread would keep taking
        with self.exclusively():
            self.backend.close()

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    def _prepare(self) -> None:
        """Do what comes before any work: warn about the default dtype, hash the weights, and calibrate FP8 once."""
        if not self.origins.has_read_weights:
            self.origins.read_weights()
            if sum(stored.span for stored in self.checkpoint.files.values()) > _QUICKLY_HASHED:
                self.backend.processes_where(False, "the digest of the weights")  # waits for a launcher's slower ones
        if self.options.dtype == "auto" and self.settings.dtype == self.checkpoint.spec.dtype:
            self.checkpoint.default_dtype(self.warn_once)
        if self.calibration:
            self.backend.checkpoint = calibrate(self.options.backend, self.checkpoint, self.settings, self.calibration)
            self.calibration = []

    def load(self, requests: Sequence[Request]) -> None:
        """Load the model now and not in the first call, with a cache that is large enough for these requests."""
        with self.lock:
            self._prepare()
            self.backend.load(cache_size(requests, self.settings))

    def serve(
        self, requests: Sequence[Request], on_result: OnResult | None = None, *, on_tokens: OnTokens | None = None
    ) -> list[Result]:
        """Run requests to their end, and return their results. `Backend.serve` describes the two listeners.

        With prefix caching, the blocks that scored prompts have in common are computed once.
        """
        if not requests:
            return []
        with self.exclusively():
            self._prepare()
            shared = SharedScores(requests if self.settings.shares_prefixes and not on_tokens else ())
            if not shared.shortens_any:
                return self.backend.serve(requests, on_result, on_tokens=on_tokens)

            def on_shortened_result(ended: dict[int, Result]) -> None:
                if on_result and (whole := shared.complete(ended)):
                    on_result(whole)

            return shared.all_results(self.backend.serve(shared.requests, on_shortened_result if on_result else None))

    def advance(self, closings: int) -> None:
        """Run a few steps of the backlog, unless a submitted request has ended and waits to be taken.

        `closings` is the count that the caller saw when it began. If `close` was called since, this raises InputError
        and does not start the ranks again.
        """
        self.give_way()
        with self.lock:
            if closings != self.closings:
                raise InputError("the engine was closed; call finished() again to start it and go on")
            backlog = self.backend.backlog
            if backlog.unfinished_count and backlog.first_ended_submitted() is None:
                self.run_turn()

    def run_turn(self, **options: Any) -> None:
        """Run one turn of the backlog, with the options of `Backend.advance`. The caller holds `lock`."""
        self._prepare()
        self.backend.advance(**options)

    def reset_prefix_cache(self) -> None:
        """Empty the cache. Unfinished requests are computed again, and go on from their tokens."""
        with self.exclusively():
            self.backend.start_afresh()

    def not_finite(self, prompts: Sequence[Prompt], results: Sequence[Result]) -> str | None:
        """Return an error message that names the prompts whose logprobs are not finite, or None if there are none."""
        places = [prompt.where for prompt, result in zip(prompts, results, strict=True) if not is_finite(result)]
        if not places:
            return None
        return (
            f"{some_of(places)}: the logprobs are not finite; "
            f"check the weights, or whether activations overflow {self.settings.dtype}"
        )

    def record(self, requests: Sequence[Request]) -> Recording:
        """Run these requests to score, and keep every op's result, for `samesum diff`."""
        if len({request.adapter for request in requests}) > 1:
            raise InputError("the prompts of a recording must all have the same adapter; record each group by itself")
        inputs = sum(request.inputs for request in requests)
        most = recordable_tokens(self.checkpoint.spec, self.settings.tp)
        if not 0 < inputs <= most:
            raise InputError(
                f"the prompts have {inputs} tokens to score, and a recording of this model takes 1 to {most}"
            )
        with self.lock:
            self._prepare()
            recording = self.backend.record([request.prompt for request in requests], requests[0].adapter)
        has_promised_bits = self.options.backend != "transformers" and self.settings.invariance != "off"
        return replace(recording, bits_version=self.settings.bits_version if has_promised_bits else None)

    @contextmanager
    def changing_weights(self, in_flight: str | None) -> Iterator[None]:
        """Hold the lock for a change of the weights. Unless `in_flight` allows one, a request raises InputError."""
        allows_requests = recomputes(in_flight)
        with self.exclusively():
            if (count := self.backend.backlog.unfinished_count) and not allows_requests:
                raise InputError(
                    f"{count} requests are unfinished on the old weights; "
                    'let them finish, abort them, or give in_flight="recompute"'
                )
            self._prepare()
            yield

    def _next_weight_version(self) -> int:
        with self._version_lock:
            self.weight_version += 1
            return self.weight_version

    def note_new_weights(self, version: int | None = None) -> None:
        """Give the model's weights the next version, or this one. The caller holds `lock`."""
        if version is not None:
            self.weight_version = version
        self.backend.backlog.weight_version = self._next_weight_version() if version is None else version

    def switch_requests_to(self, adapter: AdapterVersion) -> None:
        """Have the unfinished requests for an adapter's name go on with this version of it."""
        with self.exclusively():
            if self.backend.backlog.replace_adapter(adapter):
                self.backend.start_afresh()

    def updated(self, checkpoint: Checkpoint, weights: Any) -> Checkpoint:
        """Return the checkpoint with these weights in place of its own. They are kept in a temporary file."""
        self._scratch = self._scratch or ScratchFolder("samesum-weights-")
        return updated(checkpoint, named_arrays(weights), self._scratch.path)

    def load_weights(self, weights: Any, in_flight: str | None = None) -> None:
        """Replace some or all tensors: directly if the first one is on a GPU, and otherwise through a file."""
        with self.changing_weights(in_flight):
            pairs = named_tensors(weights)
            first_pair = next(pairs, None)
            if first_pair is None:
                self.backend.load_weights(self.updated(self.checkpoint, ()))
                return
            _, first_tensor = first_pair
            pairs = chain([first_pair], pairs)
            if isinstance(self.backend, OnRanks) and self.backend.takes_directly(first_tensor):
                lasting = isinstance(weights, Sized) or hasattr(weights, "state_dict")
                self.backend.hand_over(pairs, lasting=lasting)
                self.note_new_weights()
                self.origins.note_unread(self.backend.backlog.weight_version)
            else:
                checkpoint = self.updated(self.checkpoint, pairs)
                self.note_new_weights()  # first, because if a rank fails now, the next ones start with these weights
                self.origins.note_update(self.backend.backlog.weight_version, self.checkpoint, checkpoint)
                self.backend.load_weights(checkpoint)
