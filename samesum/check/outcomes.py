"""Compares the ranks' outcomes of a schedule with the one that was expected."""

from collections.abc import Callable, Sequence

from samesum.check.schedules import Outcome
from samesum.core.numerics.compare import Difference, compare_bits
from samesum.core.numerics.tolerances import compare_errors


def _compare(actual: Outcome, expected: Outcome, truth: Outcome | None) -> Difference:
    """Compare two outcomes bit for bit, or by their errors if there is a `truth` in float64."""
    outcomes = (actual, expected, truth) if truth else (actual, expected)
    compare: Callable[..., Difference] = compare_errors if truth else compare_bits
    differences = {
        "hidden states": compare(*(outcome.hidden for outcome in outcomes)),
        "logprobs": compare(*(outcome.logprobs for outcome in outcomes)),
    }
    firsts = [f"{name}, {difference.first}" for name, difference in differences.items() if difference.differing]
    return Difference(
        sum(difference.compared for difference in differences.values()),
        sum(difference.differing for difference in differences.values()),
        firsts[0] if firsts else "",
    )


def worst_difference(by_rank: Sequence[Outcome], rows: slice, expected: Outcome, truth: Outcome | None) -> Difference:
    """Compare these rows of each rank's outcome, and return the result of the rank that differs most."""
    differences = [_compare(outcome.rows(rows), expected, truth) for outcome in by_rank]
    return max(differences, key=lambda difference: difference.differing)
