"""Activations in the sequence in which they were computed, and their file format."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from samesum.core.errors import InputError
from samesum.core.files import read_bytes, write_whole
from samesum.core.numerics.formats import as_bits

FORMAT_VERSION = 1


def is_recording(contents: bytes) -> bool:
    """Tell a recording from a text file: safetensors starts with its header's length, in 8 bytes that no text has."""
    return contents[5:9] == b"\0\0\0{"


class Activation(NamedTuple):
    """What one rank holds of one op's result."""

    layer: int | None
    op: str
    rank: int | None  # None in JAX, and outside torch.distributed
    tokens: np.ndarray  # [rows], ascending: each row's number among all tokens of the run
    values: np.ndarray  # [rows, columns]
    first_column: int = 0
    share: str = ""  # for a partial sum, what it is summed over. Only equal shares are compared.


@dataclass
class Recording:
    """The activations of one run, as `record` makes them and `diff` compares them.

    Attributes:
        activations: What each rank holds of each op's result, in the order in which the ops ran.
        prompts: The tokens of each prompt, if they are known.
        bits_version: The run's bits version. Only a run of samesum's own model has one.
    """

    activations: list[Activation] = field(default_factory=list)
    prompts: list[list[int]] | None = None
    bits_version: int | None = None

    def save(self, path: str | Path) -> None:
        """Write the recording to `path` as safetensors, with the labels of its activations in the metadata."""
        arrays: dict[str, np.ndarray] = {}
        labels = []
        for index, (layer, op, rank, tokens, values, first_column, share) in enumerate(self.activations):
            arrays[f"{index}.tokens"] = np.ascontiguousarray(tokens)
            arrays[f"{index}.bits"] = np.ascontiguousarray(as_bits(values))
            labels.append([layer, op, rank, values.dtype.name, first_column, share])
        header = {
            "format": FORMAT_VERSION,
            "prompts": self.prompts,
            "bits_version": self.bits_version,
            "activations": labels,
        }
        write_whole(Path(path), save(arrays, {"samesum": json.dumps(header)}))

    @classmethod
    def load(cls, path: str | Path) -> "Recording":
        """Read a recording that `save` wrote. Raises `InputError` if the file is missing, damaged or too new."""
        return cls.parse(read_bytes(Path(path)), path)

    @classmethod
    def parse(cls, contents: bytes, path: str | Path) -> "Recording":
        """Read a recording from a file's `contents`. `path` only names the file in errors."""
        try:
            arrays = load(contents)
            header_bytes = int.from_bytes(contents[:8], "little")
            metadata = json.loads(contents[8 : 8 + header_bytes])["__metadata__"]
            return cls._read(arrays, json.loads(metadata["samesum"]), path)
        except InputError:
            raise
        except (SafetensorError, KeyError, TypeError, ValueError):
            raise InputError(f"{path} is no recording of activations, or is damaged") from None

    @classmethod
    def _read(cls, arrays: dict[str, np.ndarray], header: dict[str, Any], path: str | Path) -> "Recording":
        if header["format"] > FORMAT_VERSION:
            raise InputError(
                f"{path} has format {header['format']}, and we read up to {FORMAT_VERSION}; upgrade samesum"
            )
        activations = [
            Activation(layer, op, rank, arrays[f"{i}.tokens"], arrays[f"{i}.bits"].view(dtype), *placement)
            for i, (layer, op, rank, dtype, *placement) in enumerate(header["activations"])
        ]
        # Before files stated a bits version, only our own runs had prompts, and all were of version 1.
        default_version = None if header["prompts"] is None else 1
        return cls(activations, header["prompts"], header.get("bits_version", default_version))
