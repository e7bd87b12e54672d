"""Runs an experiment: a list of cases, and a function from a case to a row."""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from functools import partial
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
from samesum.experiments.harness.shared_values import Producer, SharedValues
from samesum.experiments.harness.sources import Sources
from samesum.experiments.harness.tables import Rows, write_reports

Case = Mapping[str, Any]

# During a run, this holds the values of `Context.once` and `Context.streamed`.
_SHARED: ContextVar[SharedValues] = ContextVar("shared")


def _as_json_values(value: Any) -> Any:
    """Return a value as it would be read back from a record: a tuple becomes a list, for example."""
    return json.loads(json.dumps(value, default=plain))


@dataclass(frozen=True, kw_only=True)
class Context:
    """The conditions of a run, which an experiment's `cases` and `row` receive.

    Attributes:
        quick: Whether to take small cases, such as a CPU can run.
        seed: The seed for random inputs and dummy weights.
        device: "cpu" or "cuda".
        model: A hub name, folder or preset that replaces the usual model of an experiment which `takes_model`.
        part: One of the experiment's `parts`, or None for its usual cases.
        jobs: Some of the experiment's `jobs`, with commas between them, or None for its usual ones.
    """

    quick: bool = False
    seed: int = 0
    device: str = "cpu"
    model: str | None = None
    part: str | None = None
    jobs: str | None = None

    def chosen_jobs(self, usual: Sequence[str]) -> list[str]:
        """Return the names in `jobs`, each once and in their order, or the `usual` ones if it is None."""
        if self.jobs is None:
            return list(usual)
        return list(dict.fromkeys(name.strip() for name in self.jobs.split(",")))

    def on_ranks(
        self, fn: Callable[[Any], Result], world_size: int, *, transport: str | None = None, replicas: int = 1
    ) -> list[Result]:
        """Call `fn(group)` on `world_size` ranks of this device, and return the results by rank.

        `transport` and `replicas` are as for `Ranks.run`. The ranks stay up until the experiment ends, and are started
        again only when a call needs more of them.

        Raises `unittest.SkipTest` if `fn` does, or if torchrun started too few ranks.
        """
        return STANDING.run(fn, self.device, world_size, transport, replicas)

    def once(self, name: str, compute: Callable[[], Any]) -> Any:
        """Return the result of `compute()` as JSON values, and compute it only once in a run for each `name`.

        Use it for work that several rows share. The result is saved with the unfinished record, so a resumed run does
        not compute it again.
        """
        shared = _SHARED.get(None) or SharedValues({}, lambda: None)
        if name not in shared.values:
            shared.add(name, _as_json_values(compute()))
        return shared.values[name]

    def streamed(self, source: str, key: str, start: Callable[[Collection[str]], Producer]) -> Any:
        """Return the value that a generator yields for `key`, and leave the generator running for later rows.

        Use it for work that is costly to start, such as an engine that then runs many jobs. `start` gets the keys that
        `source` has already given, and returns a generator of the other keys, each with its value. Each value is saved
        as it comes, as for `once`. One generator runs at a time: it is closed before that of another source starts, and
        when the run ends.

        Raises `KeyError` if the generator ends without `key`.
        """
        run_values = _SHARED.get(None)
        shared = run_values or SharedValues({}, lambda: None)
        prefix = f"{source}: "
        try:
            while prefix + key not in shared.values:
                finished = [name.removeprefix(prefix) for name in shared.values if name.startswith(prefix)]
                result = next(shared.producer(source, partial(start, finished)), None)
                if result is None:
                    raise KeyError(f"{source} gave no value for {key}")
                new_key, value = result
                shared.add(prefix + new_key, _as_json_values(value))
        finally:
            if run_values is None:  # Outside a run, nothing would close it later.
                shared.close()
        return shared.values[prefix + key]


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """An experiment is a list of cases, and a function from a case to a row of results.

    Attributes:
        name: The name of the record, which is written as NAME.json.
        question: The question that the rows answer.
        cases: Returns the cases for a context. A case is a dict from column to value.
        row: Returns the further columns of one case. If the case cannot run here, it raises `unittest.SkipTest`.
        plot: What to draw. It may be a function of the context, for parts whose rows need different plots.
        derived: Further records by name, such as a fit, each with the function that makes its rows from these.
        takes_model: Whether the experiment accepts `--model`.
        parts: The values that `--part` accepts.
        jobs: The names that `--jobs` accepts.
        file: The file that defines the experiment, if `row` comes from another. A resumed run checks it for changes.

    Raises `InputError` if a name cannot be that of a file, or if a derived record has the experiment's name.
    """

    name: str
    question: str
    cases: Callable[[Context], Sequence[Case]]
    row: Callable[[Context, Case], Mapping[str, Any]]
    plot: Plot | Callable[[Context], Plot] | None = None
    derived: Mapping[str, Callable[[Rows], Rows]] = field(default_factory=dict)
    takes_model: bool = False
    parts: Sequence[str] = ()
    jobs: Sequence[str] = ()
    file: str | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        for name in (self.name, *self.derived):
            if not re.fullmatch(r"\w[\w.-]*", name):
                raise InputError(f"the name {name!r} cannot name a file; use letters, digits, '_' and '-'")
        if self.name in self.derived:
            raise InputError(f"a derived record would overwrite {self.name}.json; give it another name")


def _card(device: str) -> str:
    """Return the name under which a record lists the device."""
    if device == "cpu":
        return "CPU"
    import torch

    from samesum.torch_backend.ranks.world import ranks_per_gpu

    ranks_per_gpu(1)  # This raises a clear error on a machine with no GPU.
    return torch.cuda.get_device_name()


def _finished(
    path: Path, cases: Sequence[Case], conditions: dict[str, Any], sources: Sources
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Return the rows that an interrupted run finished, and the values that it kept with `Context.once`.

    Both are empty if there is no such run. Raises `InputError` if its conditions, cases or code were different, and
    also if the record cannot be read, so that it is never overwritten.
    """
    if not path.exists():
        return [], {}
    record = read_record(path)
    earlier = record["provenance"]
    if earlier.get("complete", True):
        return [], {}

    rows = record["rows"]
    changed = [name for name, value in conditions.items() if earlier.get(name) != value]
    rows_contain_cases = all(row | case == row for row, case in zip(rows, cases, strict=False))
    if len(rows) > len(cases) or not rows_contain_cases:
        changed.append("the cases")
    if isinstance(earlier.get("sources"), dict):
        changed += [f"its code ({name})" for name in sources.changed_since(earlier["sources"])]
    if changed:
        raise InputError(
            f"{path} is from an interrupted run that differs in {changed[0]}; remove it, or use another --out"
        )
    return rows, earlier.get("shared", {})


def check_output(experiment: Experiment, out: Path) -> None:
    """Make the folder `out`. Raises `InputError` if a record cannot be written, or an existing one cannot be read."""
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {out}: {error.strerror}") from None
    for name in (experiment.name, *experiment.derived):
        path = out / f"{name}.json"
        require_writable(path)
        if path.exists():
            read_record(path)


def write_derived(experiment: Experiment, path: Path) -> None:
    """Write the derived records beside the record at `path`. They come from it alone, so they keep its provenance."""
    record = read_record(path)
    about = record["provenance"] | {"plot": None, "derived_from": experiment.name}
    for name, derive in experiment.derived.items():
        derived_path = path.with_name(f"{name}.json")
        write_whole(derived_path, record_text(name, rows=derive(record["rows"]), **about))
        write_reports(derived_path)


def _row_of(experiment: Experiment, context: Context, case: dict[str, Any]) -> dict[str, Any]:
    """Run one case. Its own columns come first in the row, and no result can overwrite them."""
    try:
        return case | dict(experiment.row(context, case)) | case
    except SkipTest as skip:
        return case | {"skipped": str(skip)}


def run(experiment: Experiment, out: str | Path, context: Context | None = None) -> list[dict[str, Any]]:
    """Run every case of an experiment, and return the rows as JSON values.

    The record `out/NAME.json` is saved after each row, and an interrupted run resumes from it. The derived records,
    the tables and the plot are written at the end. `context` defaults to a full run on the CPU with seed 0.

    Raises `InputError` if `out` cannot be written, if it holds a damaged record or an interrupted run under other
    conditions, or if the plot cannot be drawn from the rows.
    """
    context = context or Context()
    path = Path(out) / f"{experiment.name}.json"
    check_output(experiment, path.parent)
    sources = Sources((experiment.row, experiment.cases), experiment.file)
    cases = _as_json_values([dict(case) for case in experiment.cases(context)])
    card = _card(context.device)
    environment = provenance(card)
    conditions = asdict(context) | {name: environment[name] for name in ("card", "commit", "versions", "bits_version")}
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
        shared_values = stack.enter_context(closing(SharedValues(shared, save)))
        token = _SHARED.set(shared_values)
        stack.callback(_SHARED.reset, token)
        advance(len(rows))
        for case in cases[len(rows) :]:
            rows.append(_row_of(experiment, context, case))
            save()
            advance(1)
    save()
    if is_first_process():
        write_derived(experiment, path)
        write_reports(path)  # This comes last, because it may refuse the plot.
    return _as_json_values(rows)
