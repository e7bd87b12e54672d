"""What an `Engine` gives."""

from dataclasses import dataclass
from typing import cast

from samesum.core.serving.requests import Decode, Request, Result, text_after
from samesum.loaded import LoadedModel


@dataclass(frozen=True)
class Score:
    """`logprobs` and `best_token_ids`, the most likely tokens, have an entry for each token after the first."""

    token_ids: list[int]
    logprobs: list[float]
    best_token_ids: list[int]


@dataclass(frozen=True)
class Generation:
    """The new tokens. Their raw logprobs are those of `score`. With no tokenizer, `text` is None."""

    prompt_token_ids: list[int]
    token_ids: list[int]
    logprobs: list[float]
    text: str | None
    finish_reason: str  # "stop" or "length"
    stop_reason: int | str | None = None  # the one of `stop_token_ids` or of `stop` that ended it; not in `text`
    top_logprobs: list[dict[int, float]] | None = None  # for each new token, if `logprobs` asked for them


@dataclass(frozen=True)
class Stats:
    """Since the engine was made, summed over the DP replicas. The JAX backend counts only the cache's two."""

    steps: int
    graph_steps: int  # of decode, as are the `captures`
    split_steps: int
    captures: int
    tokens: int
    padded_rows: int
    cached_tokens: int = 0  # of prompts, that a shared prefix spared
    preemptions: int = 0
    mixed_graph_steps: int = 0  # with prompts
    mixed_captures: int = 0

    @property
    def padded_share(self) -> float:
        return self.padded_rows / max(self.tokens + self.padded_rows, 1)


def stats_of(model: LoadedModel) -> Stats:
    names = ("steps", "graphs", "splits", "captures", "tokens", "padding", "cached", "preemptions")
    return Stats(*(model.backend.counts[name] for name in (*names, "mixed_graphs", "mixed_captures")))


def generation_of(model: LoadedModel, request: Request, result: Result) -> Generation:
    tokens, reason = result.tokens, request.stop_reason(result.tokens, model.backend.decode)
    finish_reason, own_reason = "length" if reason is None else "stop", None if reason in request.end_tokens else reason
    in_text, decode = tokens[:-1] if isinstance(own_reason, int) else tokens, cast(Decode, model.tokenizer.decode)
    text = text_after(request.prompt, in_text, decode) if model.tokenizer.exists else None
    if text and isinstance(own_reason, str):
        text = text.partition(own_reason)[0]
    top = None if request.top_logprobs is None else result.top
    return Generation(list(request.prompt), tokens, result.logprobs, text, finish_reason, own_reason, top)


def score_of(request: Request, result: Result) -> Score:
    return Score(list(request.prompt), result.logprobs, result.best)
