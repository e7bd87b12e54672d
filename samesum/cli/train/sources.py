"""Notes where a run's model and data came from, and finds them again for a replay, also on another machine."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from samesum.cli.train.resuming import NOTES, SOURCES
from samesum.core.adapters.lora import LoRA
from samesum.core.errors import InputError
from samesum.core.training.base_model import base_fields
from samesum.engine import loaded_model
from samesum.options import Options
from samesum.trainer import Trainer

_DATA_SET_CARDS = ("README.md", ".huggingface.yaml")  # these may list files at any address


def _full_path(source: str) -> str | None:
    """Return the absolute path of a file or a folder, or None for anything else, such as a name on the hub."""
    path = os.path.expanduser(source)
    return os.path.abspath(path) if os.path.exists(path) else None


def note_sources(
    trainer: Trainer, options: Options, *, lora: LoRA | None, data: str, split: str | None, chat_template: str | None
) -> None:
    """Note what a replay needs besides the run's choices. A resumed run keeps its model, and takes the data's place."""
    sources = trainer.notes[NOTES].setdefault(SOURCES, {})
    if not trainer.steps:
        checkpoint = loaded_model(trainer).checkpoint
        sources["model_path"] = _full_path(options.model)
        sources["commit"] = base_fields(checkpoint)["revision"] if checkpoint.name == options.model else None
        sources["lora"] = lora and asdict(lora)
    sources |= {"data": data, "data_path": _full_path(data), "split": split}
    if chat_template is not None:
        sources["chat_template"] = chat_template


def _located(run: Path, name: str, full_path: str | None, flag: str) -> str:
    """Return where a source is now: where it was, under its name as it was typed, or in or beside the run's folder."""
    if full_path is None:
        return name
    file_name = Path(full_path).name
    for path in (Path(full_path), Path(name), run / file_name, run.parent / file_name):
        if os.path.exists(path):
            return str(path.absolute())
    raise InputError(f"the run in {run} was made from {full_path}, which is not there; give its place as {flag}")


def located_model(run: Path, notes: dict[str, Any]) -> str:
    """Return the model that a run started from, given the command's notes."""
    return _located(run, notes["model"], notes[SOURCES].get("model_path"), "--model")


def located_data(run: Path, notes: dict[str, Any]) -> str:
    """Return the data that a run was trained on, given the command's notes.

    Someone else may have written those, so data that could be fetched from anywhere is left for the user to name.
    """
    sources = notes[SOURCES]
    full_path = sources["data_path"]
    if sources["data"] == "-" or (full_path or "").startswith(("/dev/", "/proc/")):
        raise InputError(f"the run in {run} read its data from a pipe; give the same as --data")
    data = _located(run, sources["data"], full_path, "--data")
    path = Path(data)
    is_plain_folder = path.is_dir() and not any((path / card).exists() for card in _DATA_SET_CARDS)
    if not (full_path and (path.is_file() or is_plain_folder)):
        raise InputError(
            f"the run in {run} names data that is no plain local file, and may need a download; "
            f"to allow it, give --data {data!r:.200}"
        )
    return data
