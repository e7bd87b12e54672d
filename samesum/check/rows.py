"""The report of a check, and its rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from samesum.core.numerics.compare import Difference
from samesum.core.settings.pass_ranges import ASYNC_TP, FUSION, SP

PASSES = (SP, ASYNC_TP, FUSION)
FEATURES = ("graphs", "overlap", "experts", "dispatch", "sharing", "preemption", "shared_reads", "adapters")
HANDOVER = "handover"  # the phase of the row that takes new weights from GPU tensors


@dataclass
class Row:
    """The result of one schedule in one configuration.

    The compared elements are the final hidden states and the logprobs, on the rank that differs most. In the phase
    "train" they are the master weights. In `HANDOVER` they are logprobs, and are compared with those that the same
    weights give from a file.
    """

    tp: int
    batch: str
    phase: str
    transport: str
    order: str
    comparison: str  # with JAX: "bits" or "bound"
    dp: int = 1
    model: str = ""  # if it is not the one that was asked for
    passes: str = ""  # joined by "+"
    features: str = ""  # likewise, of `FEATURES`
    sites: dict[str, int] = field(default_factory=dict)  # by pass or feature: how often the steps went through it
    compared: int = 0
    differing: int = 0
    # In a "bound" row: the median token's relative error against float64 in the hidden states, and JAX's own.
    error: float | None = None
    reference_error: float | None = None
    # Elements that were too many for JAX, compared bit for bit with the first schedule that must equal this one.
    cross_compared: int = 0
    cross_differing: int = 0
    expected_to_differ: bool = False  # from the other rows; never from JAX
    changed_with_batch: int | None = None  # logprobs, in the row that is expected to differ
    changed_with_dp: int | None = None  # master weights, in the training row that is expected to differ
    seconds: float = 0.0  # wall time, with any compilation
    status: str = "pass"  # or "fail" or "skipped"
    reason: str = ""

    def fail(self, reason: str) -> None:
        """Mark the row as failed. The first reason is kept."""
        self.status = "fail"
        self.reason = self.reason or reason

    def note_what_ran(self, counts: Mapping[str, int], required: Sequence[str]) -> None:
        """Record the passes and features that the runner counted, and fail if a `required` one did not run."""
        self.sites = {name: counts[name] for name in (*PASSES, *FEATURES, "dp") if counts.get(name)}
        shown = {*self.sites, *required}
        self.passes = "+".join(name for name in PASSES if name in shown)
        self.features = "+".join(name for name in FEATURES if name in shown)
        for name in required:
            if name not in self.sites:
                self.fail(f"the pass {name} rewrote nothing that ran" if name in PASSES else f"{name} did not run")

    def count(self, difference: Difference) -> None:
        """Add a comparison with JAX, and fail if any element differs."""
        self.compared += difference.compared
        self.differing += difference.differing
        if difference.differing:
            self.fail(f"against JAX: {difference.first}")

    def count_cross(self, difference: Difference) -> None:
        """Add a comparison with the first schedule, and fail if any element differs."""
        self.cross_compared += difference.compared
        self.cross_differing += difference.differing
        if difference.differing:
            self.fail(f"against the first schedule: {difference.first}")


@dataclass
class Report:
    """The rows of a check, with the device that they ran on and notes for the reader."""

    device_name: str
    timing: str  # "measured", or "shared" if ranks shared a GPU or the CPU
    arithmetic: str  # the one with which JAX predicted the bits
    notes: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return all(row.status != "fail" for row in self.rows)
