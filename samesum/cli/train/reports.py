"""Where each step's figures go: the run's own log, TensorBoard, and Weights & Biases."""

import json
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from samesum.core.errors import InputError, require_choice, warn
from samesum.core.files import read_text, write_whole

LOG = "losses.jsonl"
SERVICES = ("tensorboard", "wandb")

Figures = dict[str, float]
Report = Callable[[int, Figures], object]  # takes a step's number and its figures


def chosen_services(flags: Sequence[str] | None) -> list[str]:
    """Check `--report-to`, which may be repeated or list its values with commas."""
    names = list(dict.fromkeys(name for flag in flags or () for name in flag.split(",") if name != "none"))
    for name in names:
        require_choice("--report-to", name, SERVICES)
        if not find_spec(name):
            raise InputError(f"--report-to {name} needs that package; run `pip install {name}`")
    return names


def _step_of(line: str) -> int | None:
    """Return the step of a whole line of the log, or None for any other line."""
    try:
        return int(json.loads(line)["step"]) if line.endswith("\n") else None
    except (ValueError, TypeError, KeyError):
        return None


def read_log(out: Path) -> dict[int, list[dict[str, Any]]]:
    """Return the whole lines of a run's log, by their step. There are none if it has no log."""
    path = out / LOG
    by_step: dict[int, list[dict[str, Any]]] = {}
    for line in read_text(path).splitlines() if path.is_file() else ():
        if step := _step_of(line + "\n"):
            by_step.setdefault(step, []).append(json.loads(line))
    return by_step


def _open_log(path: Path, steps_done: int) -> Report:
    """Cut the log back to the last save, because the steps after that will run again."""
    lines = read_text(path).splitlines(keepends=True) if path.exists() else []
    if lines and not steps_done and not lines[0].startswith('{"step": 1, "loss": '):
        raise InputError(f"{path.parent} holds a {LOG} that this command did not write; use another --out")
    write_whole(path, "".join(line for line in lines if 0 < (_step_of(line) or 0) <= steps_done))

    def append(step: int, figures: Figures) -> None:
        with path.open("a") as log:
            print(json.dumps({"step": step} | figures), file=log)

    return append


def _open_tensorboard(out: Path, steps_done: int, cleanup: ExitStack) -> Report:
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter(out / "tensorboard", purge_step=steps_done + 1)
    cleanup.callback(_never_fatal("TensorBoard", writer.close))

    def add(step: int, figures: Figures) -> None:
        for name, value in figures.items():
            writer.add_scalar(name, value, step)

    return add


def _open_wandb(out: Path, choices: dict[str, Any], cleanup: ExitStack) -> Report:
    """Open a run in wandb. Its id is kept in `choices`, so that a resumed run goes on in the same charts."""
    import wandb

    run_id = choices.setdefault("wandb_id", uuid.uuid4().hex[:12])
    try:
        run = wandb.init(id=run_id, resume="allow", name=out.name, dir=out, config=choices)
    except wandb.Error as error:
        raise InputError(f"cannot report to wandb: {error}") from None
    cleanup.callback(_never_fatal("wandb", run.finish))
    return lambda step, figures: run.log(figures, step=step)


def _never_fatal(target: str, call: Callable[..., object]) -> Callable[..., None]:
    """Wrap a call whose failure, such as a full disk or a lost connection, must not end the training."""
    has_failed = False

    def guarded(*arguments: Any) -> None:
        nonlocal has_failed
        try:
            call(*arguments)
        except Exception as error:
            if not has_failed:
                warn(f"cannot write to {target}, and the run goes on: {error}")
            has_failed = True

    return guarded


@contextmanager
def open_reports(
    out: Path, services: Sequence[str], steps_done: int, choices: dict[str, Any]
) -> Iterator[list[Report]]:
    """Open the log and these services, for the steps after `steps_done`."""
    with ExitStack() as cleanup:
        reports = {str(out / LOG): _open_log(out / LOG, steps_done)}
        if "tensorboard" in services:
            reports["TensorBoard"] = _open_tensorboard(out, steps_done, cleanup)
        if "wandb" in services:
            reports["wandb"] = _open_wandb(out, choices, cleanup)
        yield [_never_fatal(target, report) for target, report in reports.items()]
