"""What the scheduler is asked, and what it answers."""

from dataclasses import dataclass, field
from typing import NamedTuple

from samesum.core.adapters.versions import AdapterVersion
from samesum.core.scheduling.constraints import Constraints
from samesum.core.scheduling.sampling import Sampling
from samesum.core.settings.stated import Stated
from samesum.core.text.decoding import Detokenizer
from samesum.core.text.stops import StopFinder


@dataclass(frozen=True)
class Request:
    """Asks to score the prompt if `max_tokens` is 0, and otherwise to continue it: greedily, unless it has `sampling`.

    The journal of `generate --out` holds a digest of its fields, so a new one needs a default (see `core/digests.py`).
    """

    prompt: tuple[int, ...]
    max_tokens: int = 0
    end_tokens: tuple[int, ...] = ()  # the model's own
    sampling: Sampling | None = None
    stop_tokens: tuple[int, ...] = ()
    stop_texts: tuple[str, ...] = ()
    stops_as_transformers: bool = False  # stop texts match inside special tokens too, and the prompt is ignored
    top_logprobs: int | None = None
    context: int = 1  # when scoring: the first tokens, whose logprobs are not wanted
    adapter: AdapterVersion | None = None
    constraints: Constraints | None = None
    # If set, the tokens after so many were generated. Each place then gets the token that is drawn there, as a score.
    redraws_after: int = 0
    stated: Stated | None = field(default=None, repr=False, compare=False)  # for its result's origin

    @property
    def key_before_prompt(self) -> bytes:
        """Return what the keys of its pages start from, so only requests with the same adapter share them."""
        return self.adapter.digest if self.adapter else b""

    @property
    def inputs(self) -> int:
        """Return the most tokens that go through the model. The last token is only ever a target."""
        return len(self.prompt) + self.max_tokens - 1

    @property
    def first_target(self) -> int:
        """Return the position of the first token whose logprob is wanted.

        Only rows before the one that predicts it may come from the cache.
        """
        return len(self.prompt) if self.max_tokens else self.context

    @property
    def wants_entropies(self) -> bool:
        """Say whether its result gets the entropy in each place."""
        return self.sampling is not None and self.sampling.shared.entropy

    def stops_at(self, token: int) -> bool:
        """Say whether this new token ends the request."""
        return token in self.end_tokens or token in self.stop_tokens

    def stop_finder(self, detokenizer: Detokenizer) -> StopFinder:
        """Start a search for the `stop_texts`, of which there must be some."""
        prompt = () if self.stops_as_transformers else self.prompt
        min_tokens = self.constraints.min_tokens if self.constraints else 0
        return StopFinder(
            self.stop_texts, prompt, detokenizer, in_special_tokens=self.stops_as_transformers, min_tokens=min_tokens
        )


class WeightSpan(NamedTuple):
    """The version of the model's weights, and the adapter, that made a result's tokens from `first_token` on."""

    first_token: int
    version: int
    adapter: AdapterVersion | None


@dataclass
class Result:
    """The tokens that were scored, or the new ones, with their logprobs."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top: list[dict[int, float]] = field(default_factory=list)  # the likeliest tokens in each place, if asked for
    entropies: list[float] = field(default_factory=list)  # in each place, if asked for
    best: list[int] = field(default_factory=list, compare=False)  # the most likely token in each place
    seconds: list[float] = field(default_factory=list, compare=False)  # from its arrival to each step that gave tokens
    completes_grammar: bool = False  # it has ended because its text is whole, and no token can follow
    error: str | None = None  # why its grammar could not go on after these tokens
    # The host sets these.
    weight_versions: list[int] = field(default_factory=list, compare=False)  # for each new token
    is_aborted: bool = False
    weight_spans: list[WeightSpan] = field(default_factory=list, compare=False)
