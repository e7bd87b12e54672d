"""A saved run: a checkpoint that transformers loads, the optimiser's states beside it, and a manifest."""

import json
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from samesum.core.errors import InputError, placed, warn, whole_number
from samesum.core.files import read_json, reporting
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.names import under_our_names
from samesum.core.model.source import CONFIG
from samesum.core.model.storage import require_tensor, tensors_in
from samesum.core.model.tensors import tensor_shapes
from samesum.core.records import VERSION
from samesum.core.training.contents import SIDE_FILES
from samesum.core.training.learner import MASTERS, STATES
from samesum.core.training.recipe import Progress, Recipe

FORMAT = 1
MANIFEST, WEIGHTS = "training.json", "model.safetensors"
_STATES = "optimizer"  # a folder, because vLLM would load any safetensors that lie beside the weights
STATE_FILES = {state: f"{_STATES}/{state}.safetensors" for state in STATES}
_TENSOR_FILES = (WEIGHTS, *STATE_FILES.values())
_FILES = (*SIDE_FILES, CONFIG, *_TENSOR_FILES, MANIFEST)
_DRAFT, _WHOLE = ".saving", ".saved"
_CHUNK = 16 << 20


@dataclass(frozen=True)
class Manifest:
    recipe: Recipe
    progress: Progress
    options: dict[str, Any]  # of the engine's, those that change a run's bits
    takes_bytes: bool  # as a preset does, which has no tokenizer
    notes: dict[str, Any] = field(default_factory=dict)  # the caller's

    def text(self, checksums: Mapping[str, int]) -> str:
        fields = {"format": FORMAT, "samesum": VERSION, **asdict(self), "progress": self.progress._asdict()}
        fields["crc32"] = dict(sorted(checksums.items())) | {MANIFEST: _checksum_of(fields)}
        return json.dumps(fields, indent=2) + "\n"


def _checksum_of(fields: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps({key: x for key, x in fields.items() if key != "crc32"}, sort_keys=True).encode())


def _listed_in(folder: Path) -> set[str]:
    """The files that the manifest there names, if it can be read."""
    with suppress(InputError):
        if isinstance(checksums := read_json(folder / MANIFEST).get("crc32"), dict):
            return set(checksums)
    return set()


def settled(given: str | Path) -> Path:
    """The folder, with the files of its newest whole save in their places.

    A save counts from the moment at which it is renamed to `_WHOLE`. Its files then move out one by one, and the
    manifest last. Any process may finish that, and several at once.
    """
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"the folder is a {type(given).__name__}; give a path")
    if "://" in str(given):
        raise InputError(f"{given} is a URL; give a folder on a file system")
    with reporting(f"use {given}"):
        if not (whole := (folder := Path(given).expanduser().resolve()) / _WHOLE).exists():
            return folder
        if names := _listed_in(whole):
            for name in (_listed_in(folder) - names) & set(SIDE_FILES):  # of another model
                (folder / name).unlink(missing_ok=True)
        (folder / _STATES).mkdir(exist_ok=True)
        for name in _FILES:
            with suppress(FileNotFoundError):
                shutil.move(whole / name, folder / name)
        _sync(folder / _STATES)
        _sync(folder)
        shutil.rmtree(whole, ignore_errors=True)
    return folder


def require_room_for_save(folder: Path) -> None:
    """A run whose manifest is damaged may be replaced too."""
    with reporting(f"save to {folder}"):
        is_run = _listed_in(folder) or (folder / STATE_FILES[MASTERS]).exists()
        if not is_run and (taken := [name for name in (*_FILES, _STATES) if (folder / name).is_file()]):
            raise InputError(f"cannot save to {folder}: it holds {min(taken)}, and is no saved run; use another")
        shutil.rmtree(draft := folder / _DRAFT, ignore_errors=True)
        draft.mkdir(parents=True)
        draft.rmdir()


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _write(path: Path, chunks: Iterable[Any]) -> int:
    checksum = 0
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for chunk in chunks:
            file.write(chunk)
            checksum = zlib.crc32(chunk, checksum)
        file.flush()
        os.fsync(file.fileno())
    _sync(path.parent)
    return checksum


def write_run(folder: Path, manifest: Manifest, files: Mapping[str, Iterable[Any]]) -> None:
    """Whole or not at all. An earlier save there stays until this one is on the disk."""
    require_room_for_save(folder)
    draft = folder / _DRAFT
    try:
        with reporting(f"save to {folder}"):
            checksums = {name: _write(draft / name, chunks) for name, chunks in files.items()}
            _write(draft / MANIFEST, [manifest.text(checksums).encode()])
            draft.rename(folder / _WHOLE)
            _sync(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        settled(folder)


@contextmanager
def _as_damage(folder: Path) -> Iterator[None]:
    with placed(f"the run in {folder} is damaged"):
        yield


def _file_checksum(path: Path) -> int:
    checksum = 0
    with reporting(f"read {path.name}"), path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def read_manifest(folder: Path) -> Manifest:
    """It reads all tensors once, for their checksums."""
    if not (folder / MANIFEST).is_file():
        raise InputError(
            f"{folder} has no {MANIFEST}, so it is no saved run; to start from a model, use Trainer(model)"
        )
    with _as_damage(folder):
        fields = read_json(folder / MANIFEST)
    if (whole_number(fields.get("format")) or 0) > FORMAT:
        raise InputError(f"{folder} has format {fields['format']}, and this samesum reads up to {FORMAT}; upgrade it")
    with _as_damage(folder):
        if not isinstance(checksums := fields.get("crc32"), dict) or checksums.get(MANIFEST) != _checksum_of(fields):
            raise InputError(f"{MANIFEST} does not match its checksum")
        for path, expected in ((folder / name, checksums.get(name)) for name in _TENSOR_FILES):
            if _file_checksum(path) != expected:
                raise InputError(f"{path.name} does not match its checksum")
        if _file_checksum(folder / CONFIG) != checksums.get(CONFIG):
            warn(f"{folder / CONFIG} has changed since the save, and the run goes on with the changed one")
    progress = Progress(fields["progress"]["steps"], tuple(fields["progress"]["powers"]))
    return Manifest(Recipe(**fields["recipe"]), progress, fields["options"], fields["takes_bytes"], fields["notes"])


def saved_states(folder: Path, checkpoint: Checkpoint) -> dict[str, Checkpoint]:
    """Each as if it were the model's weights."""
    states, spec = {}, checkpoint.spec
    with _as_damage(folder):
        for state, file in STATE_FILES.items():
            found = under_our_names(tensors_in(folder / file), spec)
            files = {name: require_tensor(found, name, shape) for name, shape in tensor_shapes(spec)}
            states[state] = replace(checkpoint, files=files)
    return states
