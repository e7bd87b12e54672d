"""Runs the doctor's steps, each under a deadline. Ranks of our own are started again after a failure."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from samesum.check.dots import arithmetic_of, describe_device
from samesum.check.handover import handover_ranks, try_handover, why_no_handover
from samesum.core.cost.constants import LINK_RECORD
from samesum.core.errors import InputError, RankError
from samesum.core.launchers import COMMANDS_LAUNCHER, existing_ranks
from samesum.core.progress import progress
from samesum.core.settings.settings import Settings
from samesum.core.settings.thresholds import RECORD
from samesum.doctor.findings import Finding, failed, noted, passed, skipped
from samesum.doctor.machine import describe_node, node_findings
from samesum.doctor.probes import CALLS, Probe, probes
from samesum.experiments import Context
from samesum.experiments.communication import collectives, thresholds
from samesum.experiments.harness.ranks import NO_SYMMETRIC_MEMORY
from samesum.experiments.harness.runner import Case
from samesum.experiments.harness.tables import Rows
from samesum.torch_backend import Group, Ranks

REMEDIES = {
    "symmetric": "report this record, and meanwhile give other commands --transport nccl, which has the same bits",
    "nccl": "run again with NCCL_DEBUG=WARN; on a machine with several interfaces, set NCCL_SOCKET_IFNAME",
    "gloo": "name an interface that all ranks can reach in GLOO_SOCKET_IFNAME",
}
SLOW = "if the node is busy or compiles slowly, raise --timeout"
REPORT = "report this record, and do not rely on this node's bits"
HANDOVER = "weights from GPU tensors"
HANDOVER_REMEDY = "report this record, and meanwhile give load_weights its tensors on the CPU"
COMPILING = 5  # deadlines, for a timing: the first of the thresholds compiles the kernels of all
TIMED_SIZES = (8, 4, 2)  # those that the cost model has curves for
LONGEST_WAIT = 3600.0  # for a peer, in seconds


def peer_timeout(deadline: float) -> float:
    """Return how long a rank waits for a peer: less than a step's deadline, so that the error names the late rank."""
    return min(deadline / 2, LONGEST_WAIT)


class Doctor:
    """Examines a node through its ranks, with `deadline` seconds for each step.

    `findings` are for people. `tables` has the timings, and their fits under the names of those records.
    """

    def __init__(self, ranks: Ranks, deadline: float) -> None:
        self.ranks = ranks
        self._deadline = deadline
        self._ranks_lost = False
        self._context = Context(device=ranks.device)
        self._timed_size = next(size for size in TIMED_SIZES if size <= ranks.world_size)
        self.card = "unknown"
        self.findings: list[Finding] = []
        self.tables: dict[str, Rows] = {}

    def _run(self, fn: Callable[[Group], Any], deadlines: int = 1, **options: Any) -> list[Any]:
        """Run `fn` on the ranks, and raise any failure as a `RankError`.

        A launcher's ranks raise their errors as they are, and cannot be started again.
        """
        try:
            return self.ranks.run(fn, deadline=deadlines * self._deadline, **options)
        except Exception as error:
            self._ranks_lost = bool(existing_ranks(COMMANDS_LAUNCHER.get()))
            raise RankError(str(error) if isinstance(error, RankError | InputError) else repr(error)) from error

    def examine(self) -> None:
        """Describe the node, run every probe, time the links, and try a handover of weights."""
        try:
            by_rank = self._run(lambda group: (describe_node(group), describe_device(group), group.transport))
            node, device, self._fastest = by_rank[0]
            settings = Settings(device=self.ranks.device)
            self._arithmetics = {fp8: arithmetic_of(device, self.ranks, settings, in_fp8=fp8) for fp8 in (False, True)}
        except RankError as error:
            remedy = f"see that nvidia-smi lists the cards and that they have free memory; {SLOW}"
            self.findings.append(failed("ranks", str(error), remedy if self.ranks.device == "cuda" else SLOW))
            return
        self.card = device.name
        self.findings += [*node_findings(node), noted("ranks", f"{self.ranks.world_size}, over {self._fastest}")]
        if node.refusal:
            self.findings.append(skipped("all later steps", "no kernel can be built for this card"))
            return
        steps: list[Callable[[], None]] = [partial(self._probe, probe) for probe in probes(self.ranks.world_size)]
        steps += [self._time_collectives, self._time_thresholds, self._hand_over]
        with progress("doctor", len(steps), "steps") as advance:
            for step in steps:
                if self._ranks_lost:
                    self.findings.append(skipped("all later steps", "a launcher's ranks end at their first error"))
                    break
                step()
                advance(1)

    def _why_not(self, probe: Probe) -> str:
        """Return why the probe cannot run or be judged here, or "" if it can."""
        if self.ranks.device == "cpu" and probe.transport not in (None, "gloo"):
            return "needs a GPU"
        if probe.transport == "symmetric" and self._fastest != "symmetric":
            return NO_SYMMETRIC_MEMORY
        in_fp8 = "scheme" in probe.options
        _, why_unpredictable = self._arithmetics[in_fp8]
        return why_unpredictable if probe.multiplies or in_fp8 else ""

    def _probe(self, probe: Probe) -> None:
        """Run one probe, and add its finding."""
        if reason := self._why_not(probe):
            self.findings.append(skipped(probe.what, reason))
            return
        transport = probe.transport or self._fastest
        remedy = REMEDIES[transport] if transport == "symmetric" else REPORT
        try:
            results = self._run(probe.on_rank, transport=probe.transport)
            arithmetic, _ = self._arithmetics["scheme" in probe.options]
            cause = next(probe.mismatches(results, arithmetic), "")
        except RankError as error:
            cause = str(error)
            remedy = f"{REMEDIES[transport]}; {SLOW}"
        agreed = f"the reference's bits in {CALLS} calls"
        self.findings.append(failed(probe.what, cause, remedy) if cause else passed(probe.what, agreed))

    def _hand_over(self) -> None:
        """Give an engine new weights from GPU tensors. It starts ranks of its own, so ours are ended first."""
        launcher = COMMANDS_LAUNCHER.get()
        if reason := why_no_handover(self.ranks.device, launcher):
            self.findings.append(skipped(HANDOVER, reason))
            return
        self.ranks.close()
        size = handover_ranks(self.ranks.world_size)
        timeout = peer_timeout(self._deadline)
        result = try_handover(size, device=self.ranks.device, timeout=timeout, launcher=launcher)
        if result.failure:
            self.findings.append(failed(HANDOVER, result.failure, HANDOVER_REMEDY))
        else:
            self.findings.append(passed(HANDOVER, f"the bits of the same weights from a file, on {size} ranks"))

    def _timed(self, what: str, timed: Callable[..., Any], cases: Sequence[Case]) -> Rows:
        """Time the cases that an experiment has for its smallest rank count, on the most ranks that have a curve.

        A failure becomes a finding, and gives no rows.
        """
        size = self._timed_size
        resized_cases = [{**case, "ranks": size} for case in cases if case["ranks"] == TIMED_SIZES[-1]]
        rows = []
        try:
            for case in resized_cases:
                job = partial(timed, context=self._context, case=case)
                rows.append(case | self._run(job, COMPILING, world_size=size)[0])
        except RankError as error:
            is_wrong = "AssertionError" in str(error)  # each result is checked before it is timed
            self.findings.append(failed(what, str(error), REPORT if is_wrong else f"mend any failure above; {SLOW}"))
            return []
        return rows

    def _time_collectives(self) -> None:
        """Time the collectives, fit the links' curves, and note the protocol limits and the all-reduce's times."""
        cases = collectives.cases(self._context)
        lines = [line for line, curve in collectives.LINES.items() if curve or line[1] in collectives.BY_PROTOCOL]
        wanted = [case for case in cases if (case["op"], case["implementation"]) in lines]
        rows = self._timed("the collectives' times", collectives.timed, wanted)
        if limits := collectives.protocol_limits(rows):
            flags = " ".join(f"--{name.replace('_', '-')} {size}" for name, size in limits.items())
            self.findings.append(noted("protocol limits", f"{flags}, on {self._timed_size} ranks ({rows[0]['kind']})"))
        self.tables |= {"collectives": rows, LINK_RECORD: collectives.link_fit(rows)}
        for name in (collectives.OURS, collectives.NCCL):
            if line := [row for row in rows if (row["op"], row["implementation"]) == ("all_reduce", name)]:
                what = f"all-reduce time, {name}"
                ends = (line[0], line[-1])
                if "skipped" in line[0]:
                    self.findings.append(skipped(what, line[0]["skipped"]))
                else:
                    times = " and ".join(f"{row['latency_us']:.1f} us for {row['kib']} KiB" for row in ends)
                    self.findings.append(noted(what, f"{times}, on {line[0]['ranks']} ranks ({line[0]['kind']})"))

    def _time_thresholds(self) -> None:
        """Time the passes, and tabulate the token counts at which each should run."""
        cases = thresholds.cases(self._context)
        sites = [case for case in cases if case["part"] == thresholds.SITE and case["tokens"] >= self._timed_size]
        rows = self._timed("thresholds", thresholds.timed, sites)
        limits = collectives.protocol_limits(self.tables["collectives"])
        tuned = [{**row, **limits} for row in thresholds.tuned(rows)]
        self.tables |= {"thresholds": rows, RECORD: tuned}
        if tuned:
            widths = " and ".join(str(row["width"]) for row in tuned)
            self.findings.append(noted("thresholds", f"TP {self._timed_size}, width {widths} ({tuned[0]['kind']})"))
        elif rows:
            self.findings.append(skipped("thresholds", rows[0]["skipped"]))

    def rows(self) -> Rows:
        """Return the findings and all tables as the rows of one record, each with its table's name."""
        tables = {"findings": self.findings} | self.tables
        return [{"table": name, **row} for name, rows in tables.items() for row in rows]
