"""Which folders a trainer may save to."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from samesum.core.errors import InputError
from samesum.core.training import saved
from samesum.core.training.folder import settled, sole_writer


class Saves:
    """Remembers a trainer's saves. A run's `history` stands for its state: see `saved.with_change`.

    `base_folder` holds the model that an adapter's run needs, so no save may go there.
    """

    def __init__(self, side_files: Collection[str], base_folder: Path | None = None) -> None:
        self._side_files = side_files
        self._base_folder = base_folder and base_folder.resolve()
        self._written: set[str | None] = set()
        self._is_resumed = False
        self.latest_folder: Path | None = None
        self.latest_history = ""

    def note(self, folder: Path, history: str, *, resumed: bool = False) -> None:
        """Remember that the folder holds this state of the run."""
        self._written.add(history or saved.history_in(folder))
        self._is_resumed |= resumed
        self.latest_folder = folder
        self.latest_history = history

    def _is_ours(self, folder: Path, history: str) -> bool:
        """Say whether this trainer wrote the folder's save, or was resumed and has been through that save's state."""
        theirs = saved.history_in(folder)
        if theirs is None:
            return False
        return theirs in self._written or (self._is_resumed and history.startswith(theirs))

    @contextmanager
    def claim(self, folder: str | Path, history: str, *, overwrite: bool) -> Iterator[Path]:
        """Become the folder's only writer, unless a save would replace someone else's files there."""
        path = settled(folder)
        if path == self._base_folder:
            raise InputError(f"{path} holds the adapter's base model, which a save would delete; use another folder")
        saved.require_run_or_free(path, self._side_files)
        with sole_writer(path):
            if saved.holds_a_run(settled(path)) and not (overwrite or self._is_ours(path, history)):
                raise InputError(
                    f"{path} holds a save of another run, or a later one of this run. "
                    "Go on from it with Trainer.resume, use another folder, or give overwrite=True"
                )
            yield path
