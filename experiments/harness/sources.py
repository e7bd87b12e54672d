"""The files that an experiment's code is in, so that a resumed run is known to be the same program."""

import hashlib
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

_BUILT_IN_FOLDER = Path(__file__).resolve().parent.parent


def _digest(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16] if path.is_file() else None


def _file_of(function: Callable[..., Any]) -> str | None:
    while hasattr(function, "func"):  # a partial
        function = function.func
    function = inspect.unwrap(function)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return code.co_filename if code else None


class Sources:
    """The files of some functions, and the modules that have been loaded from the first one's folder."""

    def __init__(self, functions: Iterable[Callable[..., Any]], script: str | None) -> None:
        named = (script, *map(_file_of, functions))
        self._own = [Path(name).resolve() for name in named if name and Path(name).is_file()]
        self._folder = self._own[0].parent if self._own else None
        if self._folder and self._folder.is_relative_to(_BUILT_IN_FOLDER):
            self._folder = _BUILT_IN_FOLDER  # Much of a built-in study's code is in the benchmarks and the harness.
        self._digests: dict[str, str | None] = {}
        self._seen: set[str] = set()
        self.digests()

    def digests(self) -> dict[str, str | None]:
        """By path from that folder. Each is of the file as it was when we first saw it in use."""
        if self._folder is None:
            return {}
        files = (vars(module).get("__file__") for module in list(sys.modules.values()) if inspect.ismodule(module))
        named = [name for name in files if isinstance(name, str) and os.path.isabs(name)]
        loaded = [Path(name).resolve() for name in named if name not in self._seen and "site-packages" not in name]
        self._seen.update(named)
        for path in (*self._own, *(path for path in loaded if path.is_relative_to(self._folder))):
            if (name := os.path.relpath(path, self._folder)) not in self._digests:
                self._digests[name] = _digest(path)
        return dict(self._digests)

    def changed_since(self, earlier: Mapping[str, str | None]) -> list[str]:
        """A module that the earlier run had loaded counts, though this run has not come to it yet."""
        if self._folder is None:
            return list(earlier)
        self._digests = {name: _digest(self._folder / name) for name in earlier} | self._digests
        own = [os.path.relpath(path, self._folder) for path in self._own]
        return [name for name in dict.fromkeys((*own, *earlier)) if earlier.get(name) != self._digests[name]]
