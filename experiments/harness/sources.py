"""Tracks the files that hold an experiment's code, so that a run is resumed only by the same program."""

import hashlib
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

_BUILT_IN_FOLDER = Path(__file__).resolve().parent.parent


def _digest(path: Path) -> str | None:
    """Return a short hash of a file, or None if it does not exist."""
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16] if path.is_file() else None


def _file_of(function: Callable[..., Any]) -> str | None:
    """Return the file that defines a callable, looking through partials and decorators."""
    while hasattr(function, "func"):
        function = function.func
    function = inspect.unwrap(function)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return code.co_filename if code else None


def _module_files() -> list[str]:
    """Return the absolute paths of all modules that have been imported."""
    modules = [module for module in list(sys.modules.values()) if inspect.ismodule(module)]
    files = [vars(module).get("__file__") for module in modules]
    return [name for name in files if isinstance(name, str) and os.path.isabs(name)]


class Sources:
    """The hashes of an experiment's code.

    The code is the script, the files that define `functions`, and every module that has been imported from the folder
    of the first of those. For a built-in study, that folder is all of `experiments/`.
    """

    def __init__(self, functions: Iterable[Callable[..., Any]], script: str | None) -> None:
        names = (script, *map(_file_of, functions))
        self._defining_files = [Path(name).resolve() for name in names if name and Path(name).is_file()]
        self._folder = self._defining_files[0].parent if self._defining_files else None
        if self._folder and self._folder.is_relative_to(_BUILT_IN_FOLDER):
            self._folder = _BUILT_IN_FOLDER  # Much of a built-in study's code is in the benchmarks and the harness.
        self._digests: dict[str, str | None] = {}
        self._seen_files: set[str] = set()
        self.digests()

    def digests(self) -> dict[str, str | None]:
        """Return each file's hash by its path from the folder. A file is hashed once, when it is first seen in use."""
        if self._folder is None:
            return {}
        files = _module_files()
        new_files = [name for name in files if name not in self._seen_files and "site-packages" not in name]
        self._seen_files.update(files)
        new_paths = [Path(name).resolve() for name in new_files]
        in_folder = [path for path in new_paths if path.is_relative_to(self._folder)]
        for path in (*self._defining_files, *in_folder):
            name = os.path.relpath(path, self._folder)
            if name not in self._digests:
                self._digests[name] = _digest(path)
        return dict(self._digests)

    def changed_since(self, earlier: Mapping[str, str | None]) -> list[str]:
        """Return the files whose hashes differ from those of an earlier run.

        A module that the earlier run had imported counts, even if this run has not imported it yet.
        """
        if self._folder is None:
            return list(earlier)
        self._digests = {name: _digest(self._folder / name) for name in earlier} | self._digests
        defining_names = [os.path.relpath(path, self._folder) for path in self._defining_files]
        names = dict.fromkeys((*defining_names, *earlier))
        return [name for name in names if earlier.get(name) != self._digests[name]]
