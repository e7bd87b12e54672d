"""Digests of a model's tensors. Those of a checkpoint's files are kept on disk, so only its first use reads them."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from samesum.core.digests import digest
from samesum.core.errors import InputError
from samesum.core.files import read_json, write_whole
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.spec import ModelSpec
from samesum.core.model.storage import Stored
from samesum.core.model.tensors import tensor_shapes
from samesum.core.origins import DIGEST_DIGITS
from samesum.core.progress import progress

_MOST_READERS = 16  # threads
_FEWEST_CACHED_ELEMENTS = 1 << 22  # fewer are hashed in a moment
_SETTLED_SECONDS = 2.0  # a file that is newer could change again within the same tick of its file system's clock

TensorDigests = dict[str, str]  # by the tensors' names


def _values_digest(values: np.ndarray) -> str:
    hasher = hashlib.sha256(f"{values.dtype.name} {values.shape}".encode())
    hasher.update(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
    return hasher.hexdigest()


def _takes_time(tensors: Mapping[str, Stored]) -> bool:
    """Say whether hashing these tensors is worth a progress bar, and an entry in the cache."""
    return sum(stored.span for stored in tensors.values()) >= _FEWEST_CACHED_ELEMENTS


def digests_of(tensors: Mapping[str, Stored], read: Callable[[Stored], np.ndarray] = Stored.mapped) -> TensorDigests:
    """Read each tensor, and return the SHA-256 of its dtype, its shape and its values as they are stored."""
    digests = {}
    readers = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_READERS))
    try:
        bar = progress("hashing the weights", len(tensors), "tensors")
        with bar if _takes_time(tensors) else nullcontext(lambda _: None) as advance:
            in_order = readers.map(lambda stored: _values_digest(read(stored)), tensors.values())
            for name, tensor_digest in zip(tensors, in_order, strict=True):
                digests[name] = tensor_digest
                advance(1)
    finally:
        readers.shutdown(cancel_futures=True)
    return digests


def _cache_entry(tensors: Mapping[str, Stored]) -> Path | None:
    """Return the file for these tensors' digests, or None if they must not be kept.

    Its name follows from the files' identities and times. One of those is the change time, which no program can set.
    """
    try:
        stamps = {stored.path: stored.stamp for stored in tensors.values()}
        statuses = {path: path.stat() for path in stamps}
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "samesum" / "digests"
    except (OSError, RuntimeError):
        return None
    for path, status in statuses.items():
        is_as_opened = stamps[path] == (status.st_size, status.st_mtime_ns)
        if not is_as_opened or time.time() - status.st_ctime < _SETTLED_SECONDS:
            return None
    files = [(os.path.realpath(path), status.st_ino, status.st_ctime_ns) for path, status in statuses.items()]
    places = [
        (name, stored.stamp, stored.offset, stored.dtype, stored.shape, stored.strides)
        for name, stored in tensors.items()
    ]
    return folder / f"{hashlib.sha256(repr((files, places)).encode()).hexdigest()}.json"


def _write_back(paths: Iterable[Path]) -> None:
    """Flush files to disk. Until then, further writes through a memory map do not change a file's times."""
    for path in paths:
        with suppress(OSError), path.open("rb") as file:
            os.fsync(file.fileno())


def cached_digests_of(tensors: Mapping[str, Stored], *, renews: bool = False) -> TensorDigests:
    """Return `digests_of` the tensors, from the user's cache if it has them. A cache that fails only costs time.

    With `renews`, the tensors are read in any case, and replace the cache's entry.
    """
    entry = _cache_entry(tensors) if _takes_time(tensors) else None
    if entry and not renews:
        with suppress(InputError):
            if (digests := read_json(entry)).keys() == tensors.keys():
                return digests
    if entry:
        _write_back({stored.path for stored in tensors.values()})
    digests = digests_of(tensors)
    if entry:
        with suppress(OSError, InputError):
            entry.parent.mkdir(parents=True, exist_ok=True)
            write_whole(entry, json.dumps(digests))
    return digests


def _has_all(names: Iterable[str], spec: ModelSpec) -> bool:
    """Say whether these names cover the model's tensors."""
    present = set(names)
    return all(name in present for name, _ in tensor_shapes(spec))


def joined_digest(checkpoint: Checkpoint, tensor_digests: TensorDigests) -> str:
    """Return one digest for a checkpoint's weights, from those of its tensors. It adds the stored FP8 scales."""
    has_dummies = not (checkpoint.files or (tensor_digests and _has_all(tensor_digests, checkpoint.spec)))
    weight_scales = [
        (name, _values_digest(scales))
        for name, scales in sorted(checkpoint.weight_scales.items())
        if checkpoint.stored_scales(name) is not None
    ]
    stored_input_scales = sorted(checkpoint.input_scales.items()) if checkpoint.weight_scales else []
    dummy_seed = checkpoint.seed if has_dummies else None
    return digest((sorted(tensor_digests.items()), dummy_seed, weight_scales, stored_input_scales))[:DIGEST_DIGITS]


def tensor_digests_of(checkpoint: Checkpoint) -> TensorDigests:
    """Return the digests of the tensors in a checkpoint's files, with those of its updates in their place."""
    return cached_digests_of(checkpoint.files) | digests_of(checkpoint.updates)


def weights_digest(checkpoint: Checkpoint) -> str:
    """Return a digest of a model's weights. Its folder, and how its tensors are spread over files, do not count."""
    return joined_digest(checkpoint, tensor_digests_of(checkpoint))


def config_digest(spec: ModelSpec) -> str:
    """Return a digest of a model's shape and constants, without how it is stored, its dtype or its longest context."""
    computed = replace(
        spec,
        context=1,
        long_context=None,
        dtype="float32",
        quantization=None,
        renamings=(),
        ignored=ModelSpec.ignored,
        interleaved_experts=False,
        joined_projections=False,
    )
    return digest(computed)[:DIGEST_DIGITS]
