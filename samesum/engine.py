"""A model that stays loaded, for scripts."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from samesum.core.errors import InputError, NotFiniteError, whole_number
from samesum.core.numerics.orders import Order
from samesum.core.progress import showing_progress
from samesum.core.serving.prompts import Prompt, as_prompts
from samesum.core.serving.sampling import SamplingParams
from samesum.core.serving.scheduler import Request, Result
from samesum.loaded import LoadedModel, is_finite
from samesum.options import Options

if TYPE_CHECKING:
    import numpy as np
    import torch

Prompts = str | Mapping[str, Any] | Iterable[str | Sequence[int] | Mapping[str, Any] | Prompt]
Output = TypeVar("Output")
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


def stats_of(model: LoadedModel) -> Stats:
    names = ("steps", "graphs", "splits", "captures", "tokens", "padding")
    return Stats(*(model.backend.counts[name] for name in names))


def generation_of(model: LoadedModel, request: Request, result: Result) -> Generation:
    reason = "stop" if result.tokens[-1] in request.end_tokens else "length"
    text = model.tokenizer.decode(result.tokens)
    return Generation(list(request.prompt), result.tokens, result.logprobs, text, reason)


def _score_of(request: Request, result: Result) -> Score:
    return Score(list(request.prompt), result.logprobs, result.best)


class Engine:
    """`Engine(model, tp=4, enable_dbo=True, ...)` takes the command line's flags as keywords, and vLLM's names for
    `tp` and `dp` too.

    A prompt is a text, a list of tokens, or a mapping like a line of a prompt file. The first call starts the ranks and
    loads the model, and `close`, or the end of a `with` block, ends them. Threads may share it, and take turns.
    """

    def __init__(
        self,
        model: str | Path = Options.model,
        *,
        revision: str | None = Options.revision,
        layers: int | None = Options.layers,
        load_format: str = Options.load_format,
        dtype: "str | torch.dtype | np.dtype" = Options.dtype,
        quantization: str | None = Options.quantization,
        calibration_prompts: str | Path | Prompts | None = Options.calibration_prompts,
        max_model_len: int | None = Options.max_model_len,
        seed: int = Options.seed,
        backend: str = Options.backend,
        device: str | None = Options.device,
        arithmetic: str | None = Options.arithmetic,
        tp: int = Options.tp,
        dp: int = Options.dp,
        enable_expert_parallel: bool = Options.enable_expert_parallel,
        transport: str | None = Options.transport,
        timeout: float = Options.timeout,
        invariance: str = Options.invariance,
        order: str | Order | None = Options.order,
        size_limit: int | None = Options.size_limit,
        order_above: str | None = Options.order_above,
        enable_sp: bool | None = Options.enable_sp,
        sp_min_token_num: int | None = Options.sp_min_token_num,
        fuse_gemm_comms: bool | None = Options.fuse_gemm_comms,
        fuse_allreduce_rms: bool | None = Options.fuse_allreduce_rms,
        fusion_max_token_num: int | None = Options.fusion_max_token_num,
        thresholds: str | Path | None = Options.thresholds,
        prefer: str = Options.prefer,
        fused_ops: str = Options.fused_ops,
        enforce_eager: bool = Options.enforce_eager,
        cudagraph_capture_sizes: Sequence[int | str] | None = Options.cudagraph_capture_sizes,
        enable_dbo: bool = Options.enable_dbo,
        dbo_decode_token_threshold: int = Options.dbo_decode_token_threshold,
        dbo_prefill_token_threshold: int = Options.dbo_prefill_token_threshold,
        max_num_batched_tokens: int = Options.max_num_batched_tokens,
        max_num_seqs: int = Options.max_num_seqs,
        kv_cache_tokens: int | None = Options.kv_cache_tokens,
        **others: Any,
    ) -> None:
        options = {name: value for name, value in locals().items() if name not in ("self", "others")}
        options |= {_VLLM_NAMES.get(name, name): value for name, value in others.items()}
        if unknown := options.keys() - {option.name for option in fields(Options)}:
            raise InputError(f"there is no option {min(unknown)}; `samesum generate --help` lists them")
        self._model = LoadedModel(Options(**options))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._model.close()

    @property
    def stats(self) -> Stats:
        return stats_of(self._model)

    def encode(self, text: str) -> list[int]:
        """Of any length."""
        if not isinstance(text, str):
            raise InputError(f"the text is a {type(text).__name__}; give one string")
        return self._model.tokenizer.encode(text)

    def _serve(
        self, prompts: list[Prompt], requests: list[Request], output: Callable[[Request, Result], Output], shown: bool
    ) -> list[Output]:
        with showing_progress(as_bar=True) if shown else nullcontext():
            results = self._model.serve(requests)
        pairs = list(zip(requests, results, strict=True))
        if error := self._model.not_finite(prompts, results):
            raise NotFiniteError(error, [output(*pair) if is_finite(pair[1]) else None for pair in pairs])
        return [output(*pair) for pair in pairs]

    def score(self, prompts: Prompts, *, use_tqdm: bool = False) -> list[Score]:
        given = as_prompts(prompts)
        return self._serve(given, self._model.requests_to_score(given), _score_of, use_tqdm)

    def generate(
        self,
        prompts: Prompts,
        *,
        max_tokens: int = 16,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | Sequence[int] | None = None,
        ignore_eos: bool = False,
        use_tqdm: bool = False,
    ) -> list[Generation]:
        """Greedy at temperature 0. `seed` is one for all prompts or one for each, and defaults to the engine's.

        A sample depends on its seed and its prompt, and on no other prompt. Copies of a prompt in one call get
        different samples.
        """
        given, model = as_prompts(prompts), self._model
        shared = SamplingParams(max_tokens=max_tokens, temperature=temperature, top_p=top_p, ignore_eos=ignore_eos)
        seeds: Any = model.options.seed if seed is None else seed
        if isinstance(seeds, Iterable) and not isinstance(seeds, str) and whole_number(seeds) is None:
            params = [replace(shared, seed=each) for each in seeds]
        else:
            params = [replace(shared, seed=seeds)] * len(given)
        if len(params) != len(given):
            raise InputError(f"there are {len(params)} seeds for {len(given)} prompts; give one, or one for each")
        return self._serve(given, model.requests_for_text(given, params), partial(generation_of, model), use_tqdm)

    def load_weights(self, state_dict: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        """Replaces some or all tensors, by transformers' names, with torch, JAX or NumPy arrays.

        It takes a mapping, or pairs as `named_parameters()` gives them. A DTensor is gathered, so every process of its
        mesh must make this call. No graph is captured again. Under FP8 the weights are quantised, and static activation
        scales stay. If a tensor is refused, none is replaced.
        """
        self._model.load_weights(state_dict)


def loaded_model(engine: Engine) -> LoadedModel:
    """For the package's own integrations."""
    return engine._model
