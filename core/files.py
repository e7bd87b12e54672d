"""Input that may be a pipe, and output that is replaced whole or not at all."""

import io
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from samesum.core.errors import InputError

STANDARD_INPUT = Path("-")
_MOST_LINKS = 40  # as many as Linux follows


@contextmanager
def reporting(action: str) -> Iterator[None]:
    """Turn an `OSError` in the block into a short `InputError`, which says that `action` failed."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot {action}: {error.strerror or error}") from None


def read_bytes(path: Path) -> bytes:
    """Read a file, or standard input for "-".

    A pipe can be read only once, so code that must inspect a file before parsing it starts from these bytes.
    """
    with reporting(f"read {path}"):
        return sys.stdin.buffer.read() if path == STANDARD_INPUT else path.read_bytes()


def as_text(contents: bytes, path: Path) -> str:
    """Decode a file's contents as UTF-8, with or without a byte order mark. `path` is for the error."""
    try:
        return io.TextIOWrapper(io.BytesIO(contents), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"{path}, line {line}: not UTF-8; save the file as UTF-8") from None


def read_text(path: Path) -> str:
    return as_text(read_bytes(path), path)


def numbered_lines(text: str, path: Path) -> list[tuple[str, str]]:
    """Return a (place, line) pair for each line that is not blank. The place is for error messages."""
    return [(f"{path}, line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def json_values(text: str, path: Path) -> list[tuple[str, Any]]:
    """Return a (place, value) pair for each JSON value in a text. A value may take one line or several."""
    decoder = json.JSONDecoder()
    values = []
    position = 0
    line = 1
    counted_to = 0  # the position up to which `line` has counted the line breaks
    while (position := json.decoder.WHITESPACE.match(text, position).end()) < len(text):  # type: ignore[attr-defined]
        line += text.count("\n", counted_to, position)
        counted_to = position
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            error_line = getattr(error, "lineno", line)
            where = f" in line {error_line}" if error_line != line else ""
            raise InputError(f"{path}, line {line}: not valid JSON ({getattr(error, 'msg', error)}{where})") from None
        values.append((f"{path}, line {line}", value))
    return values


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that must hold one JSON object."""
    contents = read_bytes(path)
    try:
        fields = json.loads(contents)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise InputError(f"{path} does not hold a JSON object")
    return fields


def _descriptor(path: Path) -> int | None:
    """Return the file descriptor of this process that a path names, as /dev/stdout does, or else None."""
    for _ in range(_MOST_LINKS):
        if path.name.isdecimal() and os.path.realpath(path.parent) == os.path.realpath("/dev/fd"):
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def is_stream(path: Path) -> bool:
    """Say whether a path is a pipe, a device, or a file that the shell opened for us. These cannot be replaced."""
    return _descriptor(path) is not None or (path.exists() and not path.is_file())


def open_stream(path: Path) -> BinaryIO:
    """Open a stream for writing at its current position."""
    return path.open("ab") if (descriptor := _descriptor(path)) is None else open(os.dup(descriptor), "wb")


def require_writable(path: Path) -> None:
    """Refuse a path that cannot be written, so that a command fails before its work and not after.

    The folder must be writable too, because a file is replaced by making a new one beside it.
    """
    with reporting(f"write {path}"):
        if path.is_dir():
            raise InputError(f"cannot write {path}: it is a folder")
        if path.exists() and _descriptor(path) is None and not os.access(path, os.W_OK):
            raise InputError(f"cannot write {path}: permission denied")
        if is_stream(path):
            return
    if not (folder := Path(os.path.realpath(path)).parent).is_dir():
        raise InputError(f"cannot write {path}: the folder {folder} does not exist")
    with reporting(f"write {path}, which takes a new file in the folder {folder}"):
        tempfile.TemporaryFile(dir=folder).close()


def write_whole(path: Path, contents: str | bytes) -> None:
    """Replace a file atomically, or write to a stream."""
    data = contents.encode() if isinstance(contents, str) else contents
    with reporting(f"write {path}"):
        if is_stream(path):
            with open_stream(path) as stream:
                stream.write(data)
            return
        target = path.resolve()
        draft = target.with_name(f".{target.name[:64]}.{os.getpid()}.tmp")
        try:
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())  # or a crash of the machine could leave an empty file in its place
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
