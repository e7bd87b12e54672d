"""The folder of a saved run. It has one writer at a time, and holds a whole save at every moment.

A save is written to `.saving`, and counts from the moment at which that is renamed to `.saved`. Its files then move
out one by one, and the manifest last. If the writer is killed meanwhile, the next reader or writer moves the rest.
"""

import os
import shutil
import time
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from samesum.core.errors import InputError
from samesum.core.files import read_json, reporting

MANIFEST = "training.json"
LOCK = ".lock"
_DRAFT = ".saving"
_WHOLE = ".saved"
_MOVING_SECONDS = 600.0  # how long a reader waits for a writer to move its files, which may cross file systems

Chunks = Iterable[tuple[str, Any]]  # each chunk is a file's name and that file's next bytes


class FolderBusyError(InputError):
    """Another process or thread is writing to the folder."""


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Create the folder, and refuse other writers for the block. A thread that is the writer may enter it again."""
    lock = FileLock(folder / LOCK, blocking=False, is_singleton=True)
    with reporting(f"save to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise FolderBusyError(f"another run is writing to {folder}; wait for it, or use another folder") from None
    try:
        yield
    finally:
        lock.release()


def listed_files(folder: Path) -> dict[str, int]:
    """Return the checksums that the folder's manifest gives, by file. They are empty if it cannot be read."""
    with suppress(InputError):
        if isinstance(checksums := read_json(folder / MANIFEST).get("crc32"), dict):
            return {
                name: checksum
                for name, checksum in checksums.items()
                if not Path(name).is_absolute() and ".." not in name
            }
    return {}


def _sync(folder: Path) -> None:
    """Write the folder's list of files through to the disk."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _subfolders(folder: Path, names: Collection[str]) -> set[Path]:
    return {(folder / name).parent for name in names}


def _move_into_place(folder: Path) -> None:
    """Finish the save that `.saved` holds, if there is one. Only the folder's writer calls this."""
    whole = folder / _WHOLE
    if names := listed_files(whole):
        for name in listed_files(folder).keys() - names.keys():  # these belong to the save before
            (folder / name).unlink(missing_ok=True)
        for name in sorted(names, key=lambda name: name == MANIFEST):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if (whole / name).exists():
                shutil.move(whole / name, folder / name)
        for subfolder in _subfolders(folder, names):
            _sync(subfolder)
    shutil.rmtree(whole, ignore_errors=True)


def folder_path(folder: str | Path) -> Path:
    """Check what the user gave as a run's folder, and return its absolute path."""
    if not isinstance(folder, str | os.PathLike):
        raise InputError(f"the folder is a {type(folder).__name__}; give a path")
    if "://" in str(folder):
        raise InputError(f"{folder} is a URL; give a folder on a file system")
    try:
        return Path(folder).expanduser().resolve()
    except FileNotFoundError:
        raise InputError(f"cannot use {folder}: the current directory has been deleted; give a full path") from None


def settled(folder: str | Path) -> Path:
    """Return the folder's absolute path, once the files of its newest whole save are in their places."""
    path = folder_path(folder)
    deadline = time.monotonic() + _MOVING_SECONDS
    with reporting(f"use {folder}"):
        while (path / _WHOLE).exists():
            try:
                with sole_writer(path):
                    _move_into_place(path)
                break
            except FolderBusyError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.05)
    return path


def _write_files(draft: Path, chunks: Chunks) -> dict[str, int]:
    """Write the files through to the disk, and return their checksums."""
    files: dict[str, BinaryIO] = {}
    checksums: dict[str, int] = {}
    with ExitStack() as stack:
        for name, chunk in chunks:
            if name not in files:
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                files[name] = stack.enter_context((draft / name).open("wb"))
            files[name].write(chunk)
            checksums[name] = zlib.crc32(chunk, checksums.get(name, 0))
        for file in files.values():
            file.flush()
            os.fsync(file.fileno())
    for subfolder in _subfolders(draft, files):
        _sync(subfolder)
    return checksums


def write_save(folder: Path, chunks: Chunks, manifest_text: Callable[[Mapping[str, int]], str]) -> None:
    """Write a save whole or not at all. An earlier one stays until this one is on the disk."""
    draft = folder / _DRAFT
    with sole_writer(folder), reporting(f"save to {folder}"):
        _move_into_place(folder)
        shutil.rmtree(draft, ignore_errors=True)  # a killed writer has left it
        try:
            checksums = _write_files(draft, chunks)
            _write_files(draft, [(MANIFEST, manifest_text(checksums).encode())])
            draft.rename(folder / _WHOLE)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        _sync(folder)
        _move_into_place(folder)
