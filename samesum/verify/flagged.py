"""Gives results that state no origin, as those of the first release, the one that the user's flags describe."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from samesum.core.errors import InputError
from samesum.core.numerics.formats import DTYPES
from samesum.core.numerics.fp8 import SCHEMES
from samesum.core.origins import Origin
from samesum.loaded import LoadedModel
from samesum.options import Options, our_dtype
from samesum.origins import adapter_digest
from samesum.verify.claims import Claim
from samesum.verify.prefills import SCORE_KEYWORDS

_FLAGS_OF_THE_MODEL = ("layers", "dtype", "quantization", "invariance", "bits_version", "arithmetic")


def require_no_conflict(origin: Origin, options: Options, sampling: Mapping[str, Any]) -> None:
    """Refuse flags that contradict what a result states, since they would have no effect."""
    flags = {name: value for name in _FLAGS_OF_THE_MODEL if (value := getattr(options, name)) != getattr(Options, name)}
    stated = vars(origin) | dict(origin.sampling)
    if our_dtype(options.dtype) in DTYPES:
        flags["dtype"] = our_dtype(options.dtype)
    if options.quantization == "fp8" and origin.quantization in SCHEMES:
        del flags["quantization"]
    if options.seed != Options.seed and options.seed != origin.weights_seed:
        flags["seed"] = options.seed
    for name, value in {**flags, **sampling}.items():
        if name in stated and value != stated[name]:
            raise InputError(f"it states the {name} {stated[name]!r:.40}; drop --{name.replace('_', '-')}")
        if name not in stated:
            raise InputError(f"it states its own settings; drop --{name.replace('_', '-')}")


def _top_count(claims: Sequence[Claim]) -> dict[str, int]:
    """Guess how many top logprobs were asked for. A place has one more if its token is not among them."""
    counts = [
        len(top) - (len(top) > 1 and top.get(token) == min(top.values()))
        for claim in claims
        for token, top in zip(claim.tokens, claim.per_token.get("top_logprobs", ()), strict=False)
    ]
    return {"logprobs": max(counts)} if counts else {}


def with_origins(claims: Sequence[Claim], options: Options, sampling: Mapping[str, Any]) -> list[Claim]:
    """Return the claims, each with an origin. One that has none gets what a command with these flags would write.

    Unless `sampling` says otherwise, the longest generation had `max_tokens`.
    """
    bare = [claim for claim in claims if claim.origin is None and not claim.error]
    if options.arithmetic:
        options = replace(options, backend="jax")
    elif options.device == "cuda":  # which this machine need not have
        options = replace(options, backend="jax", arithmetic="hopper")
    with closing(LoadedModel(options)) as model:
        adapter = model.adapters.default
        of_model = replace(model.origins.of_model(), adapter=adapter_digest(adapter) if adapter else None)
        end_tokens = model.checkpoint.generation.end_tokens

    keywords = _top_count(bare) | dict(sampling)
    longest = max((len(claim.tokens) for claim in bare if not claim.is_score), default=0)
    copies: Counter[tuple[int, ...]] = Counter()

    def origin_of(claim: Claim) -> Origin:
        if claim.is_score:
            score_keywords = {name: value for name, value in keywords.items() if name in SCORE_KEYWORDS}
            return replace(of_model, sampling=score_keywords)
        draw = {"seed": options.seed, "copy": copies[claim.prompt]} if keywords.get("temperature") else {}
        copies[claim.prompt] += 1
        return replace(of_model, end_tokens=end_tokens, sampling={"max_tokens": max(longest, 1)} | keywords | draw)

    return [claim if claim.origin or claim.error else replace(claim, origin=origin_of(claim)) for claim in claims]
