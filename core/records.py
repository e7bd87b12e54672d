"""The record format: a version, where the rows came from, and the rows."""

import json
import os
import platform
import shlex
import subprocess
import sys
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import Any

from samesum.core.errors import InputError, warn
from samesum.core.files import read_json
from samesum.core.numerics.versions import chosen_version

VERSION = "0.1.0"  # of samesum
FORMAT_VERSION = 1
DOCTOR = "doctor"  # the one record whose rows are of several tables
_PACKAGES = ("torch", "triton", "jax", "flax", "numpy", "cuda-bindings", "nvidia-nccl-cu12", "nvidia-nccl-cu13")


@cache
def _commit() -> str | None:
    """Return the commit of this code, if known. A copy without its git history can name it in SAMESUM_COMMIT."""
    root = Path(__file__).resolve().parents[1]
    if "SAMESUM_COMMIT" in os.environ or not (root / ".git").exists():
        return os.environ.get("SAMESUM_COMMIT")
    describe = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    return subprocess.run(describe, cwd=root, capture_output=True, text=True, check=False).stdout.strip() or None


@cache
def _installed() -> dict[str, str]:
    """Return the versions of the packages that matter. Of two copies, the first on the path counts, as in an import."""
    return {name: first.version for name in _PACKAGES for first in islice(metadata.distributions(name=name), 1)}


def provenance(card: str, bits_version: int | None = None) -> dict[str, Any]:
    """Return where a record comes from: the commit, command, date, card and versions."""
    module = getattr(sys.modules["__main__"].__spec__, "name", Path(sys.argv[0]).name).removesuffix(".__main__")
    return {
        "commit": _commit(),
        "command": shlex.join([module, *sys.argv[1:]]),
        "date": datetime.now(UTC).date().isoformat(),
        "card": card,
        "bits_version": chosen_version(bits_version),
        "versions": {"samesum": VERSION, "python": platform.python_version(), **_installed()},
    }


def plain(value: Any) -> Any:
    """Convert a value for `json.dumps`: arrays and their scalars to Python's types, and anything else to text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def read_record(path: str | Path) -> dict[str, Any]:
    """Read a record, and refuse one that is damaged or has a newer format."""
    record = read_json(Path(path))
    if isinstance(version := record.get("format"), int) and version > FORMAT_VERSION:
        raise InputError(f"{path} has format {version}, and we read up to {FORMAT_VERSION}; upgrade samesum")
    match record:
        case {"format": 1, "provenance": dict(), "rows": list(rows)} if all(isinstance(row, dict) for row in rows):
            return record
    raise InputError(f"{path} is no record, or is damaged: it needs a format, a provenance and rows")


def read_table(path: str | Path, name: str) -> dict[str, Any]:
    """Read a record. If it is the doctor's, return only its table `name`, as a record of its own."""
    if (record := read_record(path)).get("name") != DOCTOR:
        return record
    if any(row.get("status") == "fail" for row in record["rows"]):
        warn(f"{path} records a failure; mend it, and run samesum doctor again")
    return record | {"name": name, "rows": [row for row in record["rows"] if row.get("table") == name]}


def record_text(name: str, card: str, rows: Sequence[dict[str, Any]], **context: Any) -> str:
    """Format a record as JSON with one line for each row. `context` is added to the provenance."""
    head = json.dumps({"format": FORMAT_VERSION, "name": name, "provenance": provenance(card) | context}, indent=1)
    lines = ",\n".join(f"  {json.dumps(row, default=plain)}" for row in rows)
    return f'{head[:-2]},\n "rows": [\n{lines}\n ]\n}}\n'
