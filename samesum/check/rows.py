"""What a check reports."""

from dataclasses import dataclass, field

from samesum.core.numerics.compare import Difference


@dataclass
class Row:
    """One schedule. The elements are the final hidden states and the logprobs, on the rank that differs most."""

    tp: int
    batch: str
    phase: str
    transport: str
    order: str
    comparison: str  # with JAX: "bits" or "bound"
    passes: str = ""  # joined by "+"
    sites: dict[str, int] = field(default_factory=dict)  # by pass: rewritten sites that the steps went through
    compared: int = 0
    differing: int = 0
    # Elements that were too many for JAX, compared bit for bit with the first schedule that must equal this one.
    cross_compared: int = 0
    cross_differing: int = 0
    expected_to_differ: bool = False  # from the other rows; never from JAX
    changed_with_batch: int | None = None  # logprobs, in the row that is expected to differ
    seconds: float = 0.0  # wall time, with any compilation
    status: str = "pass"  # or "fail" or "skipped"
    reason: str = ""

    def fail(self, reason: str) -> None:
        self.status, self.reason = "fail", self.reason or reason

    def count(self, difference: Difference) -> None:
        self.compared += difference.compared
        self.differing += difference.differing
        if difference.differing:
            self.fail(f"against JAX: {difference.first}")

    def count_cross(self, difference: Difference) -> None:
        self.cross_compared += difference.compared
        self.cross_differing += difference.differing
        if difference.differing:
            self.fail(f"against the first schedule: {difference.first}")


@dataclass
class Report:
    device_name: str
    timing: str  # "measured", or "shared" if ranks shared a GPU or the CPU
    notes: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return all(row.status != "fail" for row in self.rows)
