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
    """safetensors starts with its header's length, in 8 bytes that no text has."""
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
    """`prompts` has the tokens of each prompt, if they are known. Only a run of ours has a `bits_version`."""

    activations: list[Activation] = field(default_factory=list)
    prompts: list[list[int]] | None = None
    bits_version: int | None = None

    def save(self, path: str | Path) -> None:
        """As safetensors, with the labels in its metadata."""
        arrays: dict[str, np.ndarray] = {}
        labels = []
        for index, each in enumerate(self.activations):
            arrays |= {f"{index}.tokens": each.tokens, f"{index}.bits": as_bits(each.values)}
            labels.append([each.layer, each.op, each.rank, each.values.dtype.name, each.first_column, each.share])
        about = {"format": FORMAT_VERSION, "prompts": self.prompts, "bits_version": self.bits_version}
        header = json.dumps(about | {"activations": labels})
        write_whole(
            Path(path), save({name: np.ascontiguousarray(x) for name, x in arrays.items()}, {"samesum": header})
        )

    @classmethod
    def load(cls, path: str | Path) -> "Recording":
        return cls.parse(read_bytes(Path(path)), path)

    @classmethod
    def parse(cls, contents: bytes, path: str | Path) -> "Recording":
        try:
            arrays, length = load(contents), int.from_bytes(contents[:8], "little")
            return cls._read(arrays, json.loads(json.loads(contents[8 : 8 + length])["__metadata__"]["samesum"]), path)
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
            Activation(layer, op, rank, arrays[f"{i}.tokens"], arrays[f"{i}.bits"].view(dtype), *rest)
            for i, (layer, op, rank, dtype, *rest) in enumerate(header["activations"])
        ]
        unstated = None if header["prompts"] is None else 1  # only our runs had prompts, and all were of that version
        return cls(activations, header["prompts"], header.get("bits_version", unstated))
