"""The results that an `Engine` returns, and how they are made from the scheduler's."""

from dataclasses import dataclass, field

from samesum.core.origins import Origin
from samesum.core.scheduling.requests import Request, Result
from samesum.core.text.decoding import text_after
from samesum.core.text.stops import StopMatch
from samesum.loaded import LoadedModel


@dataclass(frozen=True)
class Score:
    """A scored prompt.

    `token_ids` are its tokens. `logprobs` and `best_token_ids`, the most likely tokens, have an entry for each token
    after the first. So have `top_logprobs` and `entropies`, which are None unless `score` was asked for them.

    `origin` says what made it. Two scores are compared without that.
    """

    token_ids: list[int]
    logprobs: list[float]
    best_token_ids: list[int]
    top_logprobs: list[dict[int, float]] | None = None  # the likeliest tokens, and the prompt's own
    entropies: list[float] | None = None  # in nats
    origin: Origin | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Generation:
    """One continuation of a prompt.

    `token_ids`, `logprobs` and `text` cover only the new tokens, whose raw logprobs are those that `score` gives. With
    no tokenizer, `text` is None.

    `weight_versions` has, for each new token, the `Engine.weight_version` of the weights that made its logits. Two
    generations are compared without it, since engines with the same weights may number them differently. Nor does
    `origin` count, which says what made it.
    """

    prompt_token_ids: list[int]
    token_ids: list[int]
    logprobs: list[float]
    text: str | None
    finish_reason: str  # "stop", "length", "abort", or "error" if its grammar could not go on
    stop_reason: int | str | None = None  # the one of `stop_token_ids` or of `stop` that ended it; not in `text`
    top_logprobs: list[dict[int, float]] | None = None  # for each new token, if `logprobs` asked for them
    weight_versions: list[int] = field(default_factory=list, compare=False)
    error: str | None = None  # why its grammar could not go on
    origin: Origin | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Stats:
    """Counts of what an engine has run since it was made, summed over the DP replicas.

    The JAX backend counts only `cached_tokens` and `preemptions`.
    """

    steps: int
    graph_steps: int  # decode steps that ran as a graph
    split_steps: int  # that ran in two halves, for dual-batch overlap
    captures: int  # of graphs for decode steps
    tokens: int
    padded_rows: int
    cached_tokens: int = 0  # of prompts, that a shared prefix spared
    preemptions: int = 0
    mixed_graph_steps: int = 0  # steps with prompts that ran as a graph
    mixed_captures: int = 0  # of graphs for those

    @property
    def padded_share(self) -> float:
        """Return the share of all rows that were padding."""
        return self.padded_rows / max(self.tokens + self.padded_rows, 1)


def stats_of(model: LoadedModel) -> Stats:
    """Read the backend's counts."""
    counts = model.backend.counts
    return Stats(
        steps=counts["steps"],
        graph_steps=counts["graphs"],
        split_steps=counts["splits"],
        captures=counts["captures"],
        tokens=counts["tokens"],
        padded_rows=counts["padding"],
        cached_tokens=counts["cached"],
        preemptions=counts["preemptions"],
        mixed_graph_steps=counts["mixed_graphs"],
        mixed_captures=counts["mixed_captures"],
    )


def _stop_match(model: LoadedModel, request: Request, tokens: list[int]) -> StopMatch | None:
    """Repeat the ranks' search for the stop texts."""
    if not request.stop_texts:
        return None
    finder = request.stop_finder(model.tokenizer.detokenizer)
    return next(filter(None, map(finder.add, tokens)), None)


def generation_of(model: LoadedModel, request: Request, result: Result) -> Generation:
    """Decode a result. The token or the text that stopped it is left out of its `text`."""
    tokens = result.tokens
    stopped_by_token = not result.is_aborted and request.stops_at(tokens[-1])
    text_tokens = tokens[:-1] if stopped_by_token else tokens
    text = text_after(request.prompt, text_tokens, model.tokenizer.detokenizer) if model.tokenizer.exists else None
    finish_reason = "length"
    stop_reason: int | str | None = None
    if result.is_aborted:
        finish_reason = "abort"
    elif stopped_by_token:
        finish_reason = "stop"
        stop_reason = None if tokens[-1] in request.end_tokens else tokens[-1]
    elif match := _stop_match(model, request, tokens):
        finish_reason = "stop"
        stop_reason = match.stop
        text = text and text[: match.text_length]
    elif result.completes_grammar:
        finish_reason = "stop"
    elif result.error:
        finish_reason = "error"
        model.warn_once('a grammar could not go on, so its generation has finish_reason "error" and an unfinished text')
    top_logprobs = None if request.top_logprobs is None else result.top
    return Generation(
        prompt_token_ids=list(request.prompt),
        token_ids=tokens,
        logprobs=result.logprobs,
        text=text,
        finish_reason=finish_reason,
        stop_reason=stop_reason,
        top_logprobs=top_logprobs,
        weight_versions=result.weight_versions,
        error=result.error,
        origin=model.origins.of(request, result) if request.stated else None,
    )


def score_of(model: LoadedModel, request: Request, result: Result) -> Score:
    """Put a scored prompt together with its result."""
    return Score(
        token_ids=list(request.prompt),
        logprobs=result.logprobs,
        best_token_ids=result.best,
        top_logprobs=None if request.top_logprobs is None else result.top,
        entropies=result.entropies if request.wants_entropies else None,
        origin=model.origins.of(request, result) if request.stated else None,
    )
