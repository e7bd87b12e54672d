"""A model with its backend and tokenizer. `Engine`, the commands and the integrations all run on one."""

import math
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from threading import RLock
from typing import Any

from samesum.backends import calibrate, open_backend
from samesum.backends.backend import OnResult
from samesum.core.arrays import named_arrays
from samesum.core.diff.model_ops import recordable_tokens
from samesum.core.diff.recordings import Recording
from samesum.core.errors import InputError, placed, some_of, warn
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.generation import listed
from samesum.core.model.tokenizer import Tokenizer
from samesum.core.model.updates import updated
from samesum.core.serving.prompts import Prompt, tokens_of
from samesum.core.serving.sampling import SETTINGS, SamplingParams, samplings
from samesum.core.serving.scheduler import Request, Result, require_room
from samesum.options import Options


def is_finite(result: Result) -> bool:
    return all(map(math.isfinite, result.logprobs))


class LoadedModel:
    """Threads take turns: the ranks run one call at a time."""

    def __init__(self, options: Options) -> None:
        if options.arithmetic and options.backend != "jax":
            raise InputError("--arithmetic says which card JAX predicts; add --backend jax, or drop it")
        self.options = options
        checkpoint, self.settings = options.resolve()
        self.tokenizer = Tokenizer(checkpoint)
        self.calibration = options.calibration(checkpoint, self.tokenizer)  # empty once it has run
        self.backend = open_backend(options.backend, checkpoint, self.settings)
        self._lock, self._folder, self._warned = RLock(), "", set[str]()

    @property
    def checkpoint(self) -> Checkpoint:
        return self.backend.checkpoint

    def close(self) -> None:
        with self._lock:
            self.backend.close()

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    def _with_room(self, prompts: Sequence[Prompt], requests: list[Request]) -> list[Request]:
        for prompt, request in zip(prompts, requests, strict=True):
            require_room(prompt.where, request, self.settings)
        return requests

    def requests_to_score(self, prompts: Sequence[Prompt], *, last_is_free: bool = False) -> list[Request]:
        """The last token is only a target, so with `last_is_free` it need not fit the context."""
        tokens = [tokens_of(prompt, self.tokenizer, self.checkpoint.spec, -last_is_free) for prompt in prompts]
        if idle := [name for name in SETTINGS if any(name in prompt.own for prompt in prompts)]:
            self.warn_once(f"these fields of the prompts have no effect on scores: {', '.join(idle)}")
        return self._with_room(prompts, list(map(Request, tokens)))

    def requests_to_continue(self, prompts: Sequence[Prompt], params: Sequence[SamplingParams]) -> list[Request]:
        """A prompt's own fields win against its `params`."""
        tokens, chosen, ends = [], [], self.checkpoint.generation.end_tokens
        for prompt, given in zip(prompts, params, strict=True):
            with placed(prompt.where):
                chosen.append(given.changed(prompt.own))
            tokens.append(tokens_of(prompt, self.tokenizer, self.checkpoint.spec, chosen[-1].max_tokens))
        requests = [
            Request(prompt, own.max_tokens, () if own.ignore_eos else ends, sampling)
            for prompt, own, sampling in zip(tokens, chosen, samplings(tokens, chosen), strict=True)
        ]
        return self._with_room(prompts, requests)

    def requests_for_text(self, prompts: Sequence[Prompt], params: Sequence[SamplingParams]) -> list[Request]:
        """As `requests_to_continue`, for a caller who reads the text, and may expect the checkpoint's settings."""
        requests = self.requests_to_continue(prompts, params)
        self.tokenizer.decode([])  # one that cannot be read must not show only after the work
        defaults, left_out = self.checkpoint.generation, dict[str, Any]()
        for temperature, top_p in {(s.temperature, s.top_p) if (s := x.sampling) else (0.0, 1.0) for x in requests}:
            left_out |= defaults.not_applied(temperature, top_p)
        if left_out:
            self.warn_once(f"these generation settings of {self.checkpoint.name} are not applied: {listed(left_out)}")
        return requests

    def _prepare(self) -> None:
        if self.options.dtype == "auto":
            self.checkpoint.default_dtype(self.warn_once)
        if self.calibration:
            self.backend.checkpoint = calibrate(self.options.backend, self.checkpoint, self.settings, self.calibration)
            self.calibration = []

    def serve(self, requests: Sequence[Request], on_result: OnResult | None = None) -> list[Result]:
        if not requests:
            return []
        with self._lock:
            self._prepare()
            return self.backend.serve(requests, on_result)

    def not_finite(self, prompts: Sequence[Prompt], results: Sequence[Result]) -> str | None:
        """The error to give, if some logprobs are not."""
        if not (places := [x.where for x, result in zip(prompts, results, strict=True) if not is_finite(result)]):
            return None
        return (
            f"{some_of(places)}: the logprobs are not finite; "
            f"check the weights, or whether activations overflow {self.settings.dtype}"
        )

    def record(self, prompts: Sequence[Prompt]) -> Recording:
        requests = self.requests_to_score(prompts)
        inputs, most = sum(x.inputs for x in requests), recordable_tokens(self.checkpoint.spec, self.settings.tp)
        if not 0 < inputs <= most:
            raise InputError(
                f"the prompts have {inputs} tokens to score, and a recording of this model takes 1 to {most}"
            )
        with self._lock:
            self._prepare()
            return self.backend.record([request.prompt for request in requests])

    def load_weights(self, weights: Any) -> None:
        with self._lock:
            self._prepare()
            if not self._folder:
                self._folder = tempfile.mkdtemp(prefix="samesum-weights-")
                weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
            self.backend.load_weights(updated(self.checkpoint, named_arrays(weights), Path(self._folder)))
