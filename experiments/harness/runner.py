"""Runs an experiment: a list of cases, and a function from a case to a row."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any
from unittest import SkipTest

from samesum.core.errors import InputError
from samesum.core.files import require_writable, write_whole
from samesum.core.launchers import is_first_process
from samesum.core.progress import progress
from samesum.core.records import plain, provenance, read_record, record_text
from samesum.experiments.harness.plots import Plot
from samesum.experiments.harness.ranks import STANDING, Result
from samesum.experiments.harness.sources import Sources
from samesum.experiments.harness.tables import Rows, write_reports

Case = Mapping[str, Any]
_SHARED: ContextVar[tuple[dict[str, Any], Callable[[], None]]] = ContextVar("shared")


@dataclass(frozen=True, kw_only=True)
class Context:
    """`quick` asks for small cases on the CPU. `model` replaces that of an experiment which `takes_model`."""

    quick: bool = False
    seed: int = 0
    device: str = "cpu"
    model: str | None = None
    part: str | None = None  # one of the experiment's `parts`, or None for its usual cases

    def on_ranks(
        self, fn: Callable[[Any], Result], world_size: int, *, transport: str | None = None, replicas: int = 1
    ) -> list[Result]:
        """As `Ranks.run`, on ranks that stay up until the experiment ends."""
        return STANDING.run(fn, self.device, world_size, transport, replicas)

    def once(self, name: str, compute: Callable[[], Any]) -> Any:
        """What `compute` gives, as JSON values, for several rows. A run that is resumed does not compute it again."""
        shared, save = _SHARED.get(({}, lambda: None))
        if name not in shared:
            shared[name] = json.loads(json.dumps(compute(), default=plain))
            save()
        return shared[name]


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """A row is its case with what `row` returns. If a case cannot run here, `row` raises `unittest.SkipTest`.

    `derived` names further records, such as a fit, each with the function that makes its rows from these.
    `plot` may be a function of the context, for parts whose rows need different plots.
    """

    name: str
    question: str
    cases: Callable[[Context], Sequence[Case]]
    row: Callable[[Context, Case], Mapping[str, Any]]
    plot: Plot | Callable[[Context], Plot] | None = None
    derived: Mapping[str, Callable[[Rows], Rows]] = field(default_factory=dict)
    takes_model: bool = False
    parts: Sequence[str] = ()
    file: str | None = field(default=None, repr=False, compare=False)  # that defines it, if `row` is from another

    def __post_init__(self) -> None:
        for name in (self.name, *self.derived):
            if not re.fullmatch(r"\w[\w.-]*", name):
                raise InputError(f"the name {name!r} cannot name a file; use letters, digits, '_' and '-'")
        if self.name in self.derived:
            raise InputError(f"a derived record would overwrite {self.name}.json; give it another name")


def _card(device: str) -> str:
    if device == "cpu":
        return "CPU"
    import torch

    from samesum.torch_backend.ranks.world import ranks_per_gpu

    ranks_per_gpu(1)  # refuses a machine with no GPU
    return torch.cuda.get_device_name()


def _finished(
    path: Path, cases: Sequence[Case], conditions: dict[str, Any], sources: Sources
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """The rows of an interrupted run under the same conditions, and what they share.

    A record that we cannot read is never overwritten.
    """
    if not path.exists() or (record := read_record(path))["provenance"].get("complete", True):
        return [], {}
    rows, earlier = record["rows"], record["provenance"]
    changed = [name for name, value in conditions.items() if earlier.get(name) != value]
    changed += ["the cases"] * (
        len(rows) > len(cases) or any(row | case != row for row, case in zip(rows, cases, strict=False))
    )
    if isinstance(earlier.get("sources"), dict):
        changed += [f"its code ({name})" for name in sources.changed_since(earlier["sources"])]
    if changed:
        raise InputError(
            f"{path} is from an interrupted run that differs in {changed[0]}; remove it, or use another --out"
        )
    return rows, earlier.get("shared", {})


def check_output(experiment: Experiment, out: Path) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {out}: {error.strerror}") from None
    for name in (experiment.name, *experiment.derived):
        require_writable(path := out / f"{name}.json")
        if path.exists():
            read_record(path)


def write_derived(experiment: Experiment, path: Path) -> None:
    """Beside the record at `path` and from it alone, so they keep its provenance."""
    record = read_record(path)
    about = record["provenance"] | {"plot": None, "derived_from": experiment.name}
    for name, derive in experiment.derived.items():
        write_whole(target := path.with_name(f"{name}.json"), record_text(name, rows=derive(record["rows"]), **about))
        write_reports(target)


def run(experiment: Experiment, out: str | Path, context: Context | None = None) -> list[dict[str, Any]]:
    """Writes `out/NAME.json` after each row, and then its tables and its plot. Returns the rows."""
    context, path = context or Context(), Path(out) / f"{experiment.name}.json"
    check_output(experiment, path.parent)
    sources = Sources((experiment.row, experiment.cases), experiment.file)
    cases, card = (
        json.loads(json.dumps(list(map(dict, experiment.cases(context))), default=plain)),
        _card(context.device),
    )
    conditions = asdict(context) | {
        name: provenance(card)[name] for name in ("card", "commit", "versions", "bits_version")
    }
    rows, shared = _finished(path, cases, conditions, sources)
    plot = experiment.plot(context) if callable(experiment.plot) else experiment.plot
    about = {"question": experiment.question, "plot": plot and asdict(plot), **asdict(context)}

    def save() -> None:
        if is_first_process():
            state: dict[str, Any] = {"complete": len(rows) == len(cases)}
            if not state["complete"]:
                state |= {"sources": sources.digests(), "shared": shared}
            write_whole(path, record_text(experiment.name, card, rows, **about, **state))

    with closing(STANDING), ExitStack() as stack, progress(experiment.name, len(cases), "cases") as advance:
        stack.callback(_SHARED.reset, _SHARED.set((shared, save)))
        advance(len(rows))
        for case in cases[len(rows) :]:
            try:
                rows.append(case | dict(experiment.row(context, case)) | case)
            except SkipTest as skip:
                rows.append(case | {"skipped": str(skip)})
            save()
            advance(1)
    save()
    if is_first_process():
        write_derived(experiment, path)
        write_reports(path)  # last, because it may refuse the plot
    return json.loads(json.dumps(rows, default=plain))
