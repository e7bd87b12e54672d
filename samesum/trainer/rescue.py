"""Saves a trainer's unsaved steps to a new folder when an error is about to end its ranks."""

import atexit
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from samesum.backends.learning import Claim
from samesum.core.errors import InputError, RankError, ReplayError
from samesum.core.files import reporting
from samesum.core.training import saved
from samesum.core.training.folder import folder_path

_MARK = "-rescued-step-"

Rescue = Callable[[BaseException | None], str | None]  # saves after this error, and says how that went


def is_accident(error: BaseException) -> bool:
    """Say whether an exception is anything but a program's own, successful exit, or the verdict of a replay."""
    is_success = isinstance(error, SystemExit) and not error.code
    return not (is_success or isinstance(error, ReplayError))


@contextmanager
def _new_folder(place: Path, prefix: str) -> Iterator[Path]:
    """Make a new folder in this place, and remove it again if the save to it fails."""
    with reporting(f"save in {place}"):
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=folder_path(place)))
    try:
        yield folder
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def save_to_new_folder(save: Callable[[Claim], Path], steps: int, last_save: Path | None) -> str:
    """Try beside the last save, in the current directory and in TMPDIR. Return a sentence on how it went."""
    places = [Path(), Path(tempfile.gettempdir())]
    if last_save:
        places.insert(0, last_save.parent)
    run_name = last_save.name[:100] if last_save else "samesum"
    failures = []
    for place in places:
        try:
            folder = save(partial(_new_folder, place, f"{run_name}{_MARK}{steps}-"))
        except (InputError, RankError) as error:
            failures.append(error)
        else:
            return f"Step {steps} was saved to {folder}; give that to Trainer.resume or --out."
    return f"Step {steps} could not be saved: {failures[0]}"


def rescue_at_exit(method: Rescue) -> None:
    """Call a trainer's method if an uncaught exception ends the program. This does not keep the trainer alive."""
    reference = weakref.WeakMethod(method)

    def call() -> None:
        rescue = reference()
        if rescue and (outcome := rescue(getattr(sys, "last_value", None))):
            print(outcome, file=sys.stderr)

    atexit.register(call)


def later_rescue(folder: Path, history: str) -> Path | None:
    """Return the furthest of the folders beside this one to which later steps of its run went after an error."""
    histories = {path: saved.history_in(path) or "" for path in folder.parent.glob(f"*{_MARK}*")}
    later = [path for path, theirs in histories.items() if theirs.startswith(history) and theirs != history]
    return max(later, key=lambda path: len(histories[path]), default=None)
