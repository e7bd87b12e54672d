"""The settings of a LoRA adapter, and what they mean for a model's projections."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from samesum.core.adapters.names import adaptable, why_not_adaptable
from samesum.core.errors import InputError, require_positive, require_positive_number
from samesum.core.model.names import joined_name, our_name
from samesum.core.model.spec import ModelSpec
from samesum.core.numerics.constants import fp32

ALL_LINEAR = "all-linear"
_SCALES = (2.0**-126, 2.0**127)  # the scales that are normal numbers in fp32

Value = TypeVar("Value")


class RankAndScale(NamedTuple):
    """The rank of one projection's adapter, and the factor of its h, which is exact in fp32."""

    rank: int
    scale: float


def _require_regex(what: str, pattern: object) -> str:
    """Return a regular expression, or refuse it. `what` names it in the error."""
    if not isinstance(pattern, str):
        raise InputError(f"{what} is {pattern!r:.80}; use a regular expression")
    try:
        re.compile(f"({pattern})")
    except re.error as error:
        raise InputError(f"{what} is {pattern!r:.80}, which is no regular expression: {error.msg}") from None
    return pattern


def _checked_patterns(what: str, patterns: object, check: Callable[[str, object], Value]) -> dict[str, Value]:
    """Return a copy of a mapping from regular expressions to values, each of which has passed `check`."""
    if not isinstance(patterns, Mapping):
        raise InputError(f"{what} is {patterns!r:.80}; use a dict from the names of projections to numbers")
    return {_require_regex(f"a key of {what}", key): check(f"{what}[{key!r}]", patterns[key]) for key in patterns}


def _ends_with(name: str, pattern: str) -> bool:
    """Say whether a regular expression matches the end of a name, from the start of one of its parts."""
    return re.match(rf"(.*\.)?({pattern})$", name) is not None


def _first_match(patterns: Mapping[str, Value], names: Collection[str], default: Value) -> Value:
    """Return the value of the first pattern that matches the end of one of the names."""
    matches = (value for pattern, value in patterns.items() if any(_ends_with(name, pattern) for name in names))
    return next(matches, default)


def _both_names(spec: ModelSpec, projection: str) -> set[str]:
    """Return a projection's name, and that of the joined module which holds it in transformers, if there is one."""
    return {projection, joined_name(spec, projection)}


@dataclass(frozen=True, kw_only=True)
class LoRA:
    """Says which projections get a low-rank adapter, and of what rank and scale. The fields mean what they do in PEFT.

    Projections have names such as `model.layers.0.self_attn.q_proj`, `model.layers.0.mlp.experts.3.up_proj`, and
    `model.layers.0.mlp.gate` for a router. Each has its own A and B. Where transformers holds several
    joined, as Phi's `qkv_proj`, that name stands for all of them.

    Attributes:
        r: The rank.
        alpha: PEFT's `lora_alpha`. The adapter's term is scaled by `alpha / r`.
        target_modules: "all-linear" for attention, the MLPs, the experts and the routers. Or the ends of the
            projections' names, such as `["q_proj", "v_proj"]`. Or a regular expression for a whole name.
        use_rslora: Whether the scale is `alpha / sqrt(r)`.
        rank_pattern: Other ranks for some projections. A key is a regular expression for the end of a name, and the
            first that matches counts.
        alpha_pattern: Other alphas for some projections, with keys of the same kind.

    Raises:
        InputError: A field has the wrong type or is out of range.
    """

    r: int = 16
    alpha: float = 32
    target_modules: str | Collection[str] = ALL_LINEAR
    use_rslora: bool = False
    rank_pattern: Mapping[str, int] = field(default_factory=dict)
    alpha_pattern: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.use_rslora, bool):
            raise InputError(f"use_rslora is {self.use_rslora!r:.80}; use True or False")
        checked_fields = {
            "r": require_positive("the LoRA rank r", self.r),
            "alpha": require_positive_number("the LoRA alpha", self.alpha),
            "target_modules": self._checked_targets(),
            "rank_pattern": _checked_patterns("rank_pattern", self.rank_pattern, require_positive),
            "alpha_pattern": _checked_patterns("alpha_pattern", self.alpha_pattern, require_positive_number),
        }
        for name, value in checked_fields.items():
            object.__setattr__(self, name, value)

    def _checked_targets(self) -> str | tuple[str, ...]:
        """Return `target_modules` as a string or as a sorted tuple, or refuse it."""
        targets = self.target_modules
        if isinstance(targets, str):
            return ALL_LINEAR if targets.lower() == ALL_LINEAR else _require_regex("target_modules", targets)
        if not (isinstance(targets, Collection) and targets and all(isinstance(name, str) for name in targets)):
            raise InputError(f'target_modules is {targets!r:.80}; use "{ALL_LINEAR}", or names such as ["q_proj"]')
        return tuple(sorted(set(targets)))

    def rank_and_scale(self, name: str) -> RankAndScale:
        """Return the rank and scale that the patterns give to the projection of this name."""
        return self._rank_and_scale(name, {name})

    def _rank_and_scale(self, name: str, aliases: Collection[str]) -> RankAndScale:
        """Return the rank and scale of a projection, which a pattern may match under any of its `aliases`."""
        rank = _first_match(self.rank_pattern, aliases, self.r)
        alpha = _first_match(self.alpha_pattern, aliases, self.alpha)
        scale = alpha / (math.sqrt(rank) if self.use_rslora else rank)
        if not _SCALES[0] <= scale <= _SCALES[1]:
            raise InputError(f"the LoRA alpha of {name} is {alpha}, and float32 cannot hold its scale")
        return RankAndScale(rank, fp32(scale))

    def _targets(self, spec: ModelSpec) -> list[str]:
        """Return the names of the projections that `target_modules` selects. Refuse a target that selects none."""
        projections = list(adaptable(spec))
        if self.target_modules == ALL_LINEAR:
            return projections
        is_regex = isinstance(self.target_modules, str)
        aliases = [(alias, name) for name in projections for alias in _both_names(spec, name)]
        selected: set[str] = set()
        for target in [str(self.target_modules)] if is_regex else self.target_modules:
            if is_regex:
                matches = [name for alias, name in aliases if re.fullmatch(target, alias)]
            else:
                ending = our_name(f".{target}.", spec.renamings).removesuffix(".")  # Mixtral's "w1" is "gate_proj"
                matches = [name for alias, name in aliases if f".{alias}".endswith(ending)]
            if not matches:
                kinds = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in projections))
                advice = f"give a list of some of {kinds}" if is_regex else f"this model has {kinds}"
                raise InputError(why_not_adaptable(target) or f"target_modules: {target!r} matches nothing; {advice}")
            selected.update(matches)
        return [name for name in projections if name in selected]

    def resolve(self, spec: ModelSpec) -> dict[str, RankAndScale]:
        """Return the rank and scale of each projection of a model that gets an adapter, in the order of its tensors.

        Raises:
            InputError: A target or a pattern matches no such projection.
        """
        targets = self._targets(spec)
        for what, patterns in (("rank_pattern", self.rank_pattern), ("alpha_pattern", self.alpha_pattern)):
            for pattern in patterns:
                if not any(_ends_with(alias, pattern) for name in targets for alias in _both_names(spec, name)):
                    raise InputError(f"{what}: {pattern!r} matches the end of no target, such as {targets[-1]}")
        return {name: self._rank_and_scale(name, _both_names(spec, name)) for name in targets}
