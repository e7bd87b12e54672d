"""What verifying some results has shown."""

from dataclasses import dataclass, field
from typing import Any

from samesum.core.origins import Origin

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Mismatch:
    """The first place in one result that is not what its origin gives."""

    where: str  # the result's line or index
    token: int  # counted from 0, in its `token_ids`
    field: str
    stated: Any
    computed: Any
    cause: str | None = None  # a likely one; only the first mismatch is examined

    def __str__(self) -> str:
        return (
            f"{self.where}, token {self.token}: {self.field} has {self.stated!r:.200}, "
            f"and should have {self.computed!r:.200}"
        )


@dataclass(frozen=True)
class Unchecked:
    """A result of which some or all tokens could not be checked."""

    where: str
    reason: str


@dataclass
class Verdict:
    """The outcome for a file or a list of results. It is true only if all that were chosen were checked, and hold.

    Attributes:
        results: How many there are.
        chosen: How many of them were to be checked: all, or the sample.
        tokens: How many tokens were computed again.
        aborted: How many of the chosen were aborted, so that nothing shows why they end.
        mismatches: The first one of each result that has any, in the order of the results.
        unchecked: The results that have no mismatch, but were not checked to their end.
        origins: The different origins of the chosen results, apart from their seeds and copies.
        models: Where the weights that they were computed with are.
        not_compared: Fields of the server's answers that some of them have, and that `verify` does not read.
    """

    results: int
    chosen: int
    tokens: int = 0
    aborted: int = 0
    mismatches: list[Mismatch] = field(default_factory=list)
    unchecked: list[Unchecked] = field(default_factory=list)
    origins: list[Origin] = field(default_factory=list)
    models: list[str] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)

    @property
    def holds(self) -> bool:
        """Say whether every chosen result was checked, and is right."""
        return not (self.mismatches or self.unchecked)

    def __bool__(self) -> bool:
        return self.holds

    def chance_to_miss(self, wrong: int) -> float:
        """Return the chance that a sample of this size has none of so many wrong results."""
        chance = 1.0
        for drawn in range(min(wrong, self.results)):
            chance *= max(self.results - self.chosen - drawn, 0) / (self.results - drawn)
        return chance

    @property
    def most_wrong(self) -> int:
        """Return how many results may still be wrong if the sample holds. With more, 95% of samples would fail."""
        low, high = 0, self.results - self.chosen
        while low < high:
            middle = (low + high + 1) // 2
            if self.chance_to_miss(middle) > 1 - CONFIDENCE:
                low = middle
            else:
                high = middle - 1
        return low
