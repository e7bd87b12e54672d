"""A model that stays loaded, for scripts."""

import math
import operator
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from samesum.backends import calibrate, open_backend
from samesum.core.diff.model_ops import recordable_tokens
from samesum.core.diff.recordings import Recording
from samesum.core.errors import InputError, require_positive
from samesum.core.model.updates import updated
from samesum.core.serving.prompts import Prompt, Tokenizer, as_prompts
from samesum.core.serving.sampling import check_sampling, samplings
from samesum.core.serving.scheduler import Request, Result, require_room
from samesum.options import Options
from samesum.testing.asserts import as_numpy

Prompts = str | Iterable[str | Sequence[int] | Prompt]
_VLLM_NAMES = {"tensor_parallel_size": "tp", "data_parallel_size": "dp"}


@dataclass(frozen=True)
class Score:
    """`logprobs` and `best_token_ids`, the most likely tokens, have an entry for each token after the first."""

    token_ids: list[int]
    logprobs: list[float]
    best_token_ids: list[int]


@dataclass(frozen=True)
class Generation:
    """The new tokens, with the logprobs of `score` at any temperature. With no tokenizer, `text` is None."""

    prompt_token_ids: list[int]
    token_ids: list[int]
    logprobs: list[float]
    text: str | None
    finish_reason: str  # "stop" or "length"


@dataclass(frozen=True)
class Stats:
    """Since the engine was made, summed over the DP replicas. The JAX backend counts nothing."""

    steps: int
    graph_steps: int
    split_steps: int
    captures: int
    tokens: int
    padded_rows: int

    @property
    def padded_share(self) -> float:
        return self.padded_rows / max(self.tokens + self.padded_rows, 1)


class Engine:
    """`Engine(model, tp=4, enable_dbo=True, ...)` takes the command line's flags as keywords.

    A prompt is a text or a list of tokens. The first call starts the ranks and loads the model, and `close`, or the
    end of a `with` block, ends them.
    """

    def __init__(self, model: str | Path = Options.model, **options: Any) -> None:
        options = {_VLLM_NAMES.get(name, name): value for name, value in options.items()}
        if unknown := options.keys() - {option.name for option in fields(Options)}:
            raise InputError(f"there is no option {min(unknown)}; `samesum generate --help` lists them")
        self._options = Options(model=model, **options)  # type: ignore[arg-type]
        checkpoint, self._settings = self._options.resolve()
        self._calibration = self._options.calibration(checkpoint)
        self._backend = open_backend(self._options.backend, checkpoint, self._settings)
        self._tokenizer, self._folder = Tokenizer(checkpoint), ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._backend.close()

    @property
    def stats(self) -> Stats:
        names = ("steps", "graphs", "splits", "captures", "tokens", "padding")
        return Stats(*(self._backend.counts[name] for name in names))

    def encode(self, text: str) -> list[int]:
        return list(next(self._tokenizer.encode([Prompt("the text", text)])))

    def _calibrate(self) -> None:
        if self._calibration:
            backend = self._backend
            backend.checkpoint = calibrate(self._options.backend, backend.checkpoint, self._settings, self._calibration)
            self._calibration = []

    def _serve(self, prompts: Sequence[Prompt], requests: Sequence[Request], *, quiet: bool = False) -> list[Result]:
        for prompt, request in zip(prompts, requests, strict=True):
            require_room(prompt.where, request, self._settings)
        if not requests:
            return []
        self._calibrate()
        results = self._backend.serve(requests, quiet=quiet)
        for prompt, result in zip(prompts, results, strict=True):
            if not all(map(math.isfinite, result.logprobs)):
                raise InputError(
                    f"{prompt.where}: the logprobs are not finite; "
                    f"check the weights, or whether activations overflow {self._settings.dtype}"
                )
        return results

    def score(self, prompts: Prompts) -> list[Score]:
        given = as_prompts(prompts)
        requests = [Request(tokens) for tokens in self._tokenizer.encode(given)]
        pairs = zip(requests, self._serve(given, requests), strict=True)
        return [Score(list(request.prompt), result.logprobs, result.best) for request, result in pairs]

    def _record(self, prompts: Prompts) -> Recording:
        given = as_prompts(prompts)
        tokens, config = list(self._tokenizer.encode(given)), self._backend.checkpoint.config
        for prompt, own in zip(given, tokens, strict=True):
            require_room(prompt.where, Request(own), self._settings)
        if (
            not 0
            < (inputs := sum(len(own) - 1 for own in tokens))
            <= (most := recordable_tokens(config, self._settings.tp))
        ):
            raise InputError(
                f"the prompts have {inputs} tokens to score, and a recording of this model takes 1 to {most}"
            )
        self._calibrate()
        return self._backend.record(tokens)

    def _requests(
        self, prompts: Sequence[Prompt], max_tokens: int, temperature: float, top_p: float, seed: Any, ignore_eos: bool
    ) -> list[Request]:
        require_positive("max_tokens", max_tokens)
        check_sampling(temperature, top_p)
        seeds = [operator.index(each) for each in (seed if isinstance(seed, Iterable) else [seed] * len(prompts))]
        if len(seeds) != len(prompts):
            raise InputError(f"there are {len(seeds)} seeds for {len(prompts)} prompts; give one, or one for each")
        tokens, ends = (
            list(self._tokenizer.encode(prompts, max_tokens)),
            () if ignore_eos else self._backend.checkpoint.end_tokens,
        )
        pairs = zip(tokens, samplings(tokens, seeds, temperature, top_p), strict=True)
        return [Request(prompt, max_tokens, ends, sampling) for prompt, sampling in pairs]

    def generate(
        self,
        prompts: Prompts,
        *,
        max_tokens: int = 16,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | Sequence[int] | None = None,
        ignore_eos: bool = False,
    ) -> list[Generation]:
        """Greedy at temperature 0. `seed` is one for all prompts or one for each, and defaults to the engine's.

        A sample depends on its seed and its prompt, and on no other prompt. Copies of a prompt in one call get
        different samples.
        """
        given, seed = as_prompts(prompts), self._options.seed if seed is None else seed
        requests = self._requests(given, max_tokens, temperature, top_p, seed, ignore_eos)
        return [
            Generation(
                list(request.prompt),
                result.tokens,
                result.logprobs,
                self._tokenizer.decode(result.tokens),
                "stop" if result.tokens[-1] in request.end_tokens else "length",
            )
            for request, result in zip(requests, self._serve(given, requests), strict=True)
        ]

    def load_weights(self, state_dict: Mapping[str, Any]) -> None:
        """Replaces some or all tensors, by transformers' names, with torch, JAX or NumPy arrays.

        No graph is captured again. Under FP8 the weights are quantised, and static activation scales stay. If a tensor
        is refused, none is replaced.
        """
        self._calibrate()
        if not self._folder:
            self._folder = tempfile.mkdtemp(prefix="samesum-weights-")
            weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        tensors = ((name, as_numpy(tensor)) for name, tensor in state_dict.items())
        self._backend.load_weights(updated(self._backend.checkpoint, tensors, Path(self._folder)))
