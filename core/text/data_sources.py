"""Reads the rows of a file, a folder or a data set on the hub.

The `datasets` library finds a data set's files and reads the typed formats, Parquet and Arrow. JSON and CSV are always
parsed by our own readers, because the library's guess at types turns `007`, `None` and dates into other values.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from samesum.core.errors import InputError, some_of, warn
from samesum.core.files import as_text, json_values, numbered_lines, read_bytes
from samesum.core.text.tables import DELIMITERS, column_names, table_rows

_JSON = (".json", ".jsonl", ".ndjson")
_COMPRESSED = (".gz", ".bz2", ".zst", ".lz4")
_READABLE = (*_JSON, *DELIMITERS, ".parquet", ".arrow", ".txt")
_UNREADABLE = (".pkl", ".pickle", ".pt", ".npy", ".npz", ".xlsx", ".xls", ".zip", ".tar", ".xz", ".py")
_DESCRIPTIONS = ("config.json", "dataset_info.json", "dataset_infos.json")  # of a data set, with no rows
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?")

PlacedRows = Iterator[tuple[str, Any]]  # each row after its place, for error messages


@contextmanager
def _datasets_library(source: object) -> Iterator[ModuleType]:
    """Import `datasets`, and turn its failures to read the source into short errors."""
    try:
        import datasets
    except ImportError:
        raise InputError(f"reading {source} takes the datasets library; run `pip install datasets`") from None
    try:
        yield datasets
    except InputError:
        raise
    except Exception as error:  # it raises the errors of Arrow, of the hub's client and of its own
        raise InputError(f"cannot read {source}: {' '.join(str(error).split()):.300}") from None


def _without_filling(value: Any, feature: Any) -> Any:
    """Drop the nulls with which Arrow fills each object up to the fields of all objects in its column."""
    if isinstance(value, dict) and isinstance(feature, dict):
        return {name: _without_filling(item, feature[name]) for name, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list) and hasattr(feature, "feature"):
        return [_without_filling(item, feature.feature) for item in value]
    return value


def _dataset_rows(dataset: Any, name: object) -> PlacedRows:
    for number, row in enumerate(dataset, 1):
        yield f"{name}, row {number}", _without_filling(row, dataset.features)


def _json_rows(text: str, name: Path) -> PlacedRows:
    values = json_values(text, name)
    if len(values) == 1 and isinstance(items := values[0][1], list):
        return ((f"{name}, item {number}", item) for number, item in enumerate(items, 1))
    return iter(values)


def _text_rows(text: str, name: Path, suffix: str) -> PlacedRows:
    if suffix in DELIMITERS:
        delimiter = max(DELIMITERS[suffix], key=lambda candidate: len(column_names(text, candidate)))
        return table_rows(text, name, delimiter)
    if suffix == ".txt" and not re.match(r'\s*(\[\s*)?\{\s*"', text):
        return ((where, {"text": line}) for where, line in numbered_lines(text, name))
    return _json_rows(text, name)


def _format_of(name: Path) -> str:
    """Return the suffix that tells a file's format, which comes before that of its compression."""
    return (Path(name.stem) if name.suffix.lower() in _COMPRESSED else name).suffix.lower()


def _file_rows(path: Path, name: Path) -> PlacedRows:
    """Read the file at `path`, which the user knows by `name`. With no suffix that we know, it is JSON."""
    suffix = _format_of(name)
    if suffix in _UNREADABLE:
        raise InputError(f"cannot read {name}: {suffix} is not supported; save it as JSON Lines, CSV or Parquet")
    if suffix == ".arrow":
        with _datasets_library(name) as datasets:
            yield from _dataset_rows(datasets.Dataset.from_file(str(path)), name)
        return
    contents = read_bytes(path)
    if (compression := name.suffix.lower()) in _COMPRESSED:
        with _datasets_library(name):
            import pyarrow

            codec = pyarrow.Codec.detect(f"file{compression}").name
            contents = pyarrow.input_stream(pyarrow.py_buffer(contents), compression=codec).read()
    if suffix == ".parquet":
        with _datasets_library(name) as datasets:
            import pyarrow.parquet

            table = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(contents)).read()
            yield from _dataset_rows(datasets.Dataset(table, fingerprint="unused"), name)
    else:
        yield from _text_rows(as_text(contents, name), name, suffix)


def _chosen_split(source: str, splits: Any, split: str | None) -> Any:
    if (split or "train") not in splits:
        names = some_of([str(name) for name in splits], 8)
        raise InputError(f"{source} has no split {split or 'train'!r}; it has {names}")
    return splits[split or "train"]


def _saved_rows(folder: Path, split: str | None) -> PlacedRows:
    """Read a folder that the library's `save_to_disk` wrote."""
    with _datasets_library(folder) as datasets:
        dataset = datasets.load_from_disk(str(folder))
        splits = dataset if isinstance(dataset, datasets.DatasetDict) else {"train": dataset}
        yield from _dataset_rows(_chosen_split(str(folder), splits, split), folder)


def _is_data_file(name: Path) -> bool:
    """Say whether a file, named by its path within a folder, looks as if it held rows."""
    is_hidden = any(part.startswith((".", "__")) for part in name.parts)
    has_data_suffix = _format_of(name) in (*_READABLE, *_UNREADABLE) and name.suffix != ".py"
    return has_data_suffix and not is_hidden and name.name not in _DESCRIPTIONS


def _warn_of_files_in_no_split(source: str, folder: Path, splits: Iterable[list[str]]) -> None:
    """Name the data files of a local folder that the library passes over, for their names or for their formats."""
    assigned = {os.path.realpath(address) for addresses in splits for address in addresses}
    others = [path for path in folder.rglob("*") if path.is_file() and os.path.realpath(path) not in assigned]
    names = sorted(path.relative_to(folder) for path in others)
    if unread := [str(name) for name in names if _is_data_file(name)]:
        warn(
            f"these files of {source} belong to no split, and are not read: {some_of(unread, 6)}; "
            'to train on them, give all files one format, and put "train" in their names, as in math_train.jsonl'
        )


def _data_set_rows(source: str, location: str, subset: str | None, split: str | None) -> PlacedRows:
    """Read the files that the library assigns to a split, of a folder or of a repository on the hub."""
    with _datasets_library(source) as datasets:
        builder = datasets.load_dataset_builder(location, subset)
        if not builder.config.data_files:
            raise InputError(f"cannot list the files of {source}; if the hub is out of reach, give a local copy")
        addresses = list(_chosen_split(source, builder.config.data_files, split))
        if others := [address for address in addresses if _format_of(Path(address)) not in _READABLE]:
            raise InputError(f"{source} has {Path(others[0]).name}, which is not JSON, CSV, text, Parquet or Arrow")
        paths = [datasets.DownloadManager().download(address) for address in addresses]
    if os.path.isdir(location):
        _warn_of_files_in_no_split(source, Path(location), builder.config.data_files.values())
    for address, path in zip(addresses, paths, strict=True):
        yield from _file_rows(Path(path), Path(source, Path(address).name))


def _is_hub_name(source: str) -> bool:
    """Tell a name like org/data from the path of a file, even of one that is missing."""
    path = Path(source)
    has_suffix = path.suffix.lower() in (*_READABLE, *_COMPRESSED, *_UNREADABLE)
    return bool(_HUB_NAME.fullmatch(source)) and not has_suffix and not os.path.lexists(path)


def read_rows(source: str, split: str | None = None) -> PlacedRows:
    """Read a file, standard input (`-`), a folder, or a data set on the hub, named `org/name` or `org/name:subset`."""
    path = Path(os.path.expanduser(source))
    if _is_hub_name(source):
        repository, _, subset = source.partition(":")
        return _data_set_rows(source, repository, subset or None, split)
    if source and os.path.isdir(path):
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            return _saved_rows(path, split)
        return _data_set_rows(source, str(path.absolute()), None, split)
    if split is not None:
        raise InputError(f"{source} is one file, so it has no split {split!r}")
    return _file_rows(path, path)
