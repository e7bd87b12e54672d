"""Hands new weights from this process's GPU tensors to the ranks, a bucketful at a time through shared GPU memory."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from samesum.core.arrays import is_on_a_gpu, named_arrays
from samesum.core.errors import InputError, some_of
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.storage import Stored
from samesum.core.model.updates import fitted, gathered, note_tensor
from samesum.core.numerics.formats import ceil_div
from samesum.torch_backend.arrays import to_torch
from samesum.torch_backend.nn.weights.readers import bytes_of, view_of
from samesum.torch_backend.runtime.gpu_memory import SharedBytes

BUCKET_BYTES = 1 << 28  # a bucket is larger only if one tensor needs more
COPIED_BYTES = 1 << 29  # the most bytes of sent tensors of which copies are kept
ALIGNMENT = 256  # a tensor starts at a multiple of this many bytes in its bucket
ROWS_AT_ONCE = 4096  # two tensors are compared in pieces of this many rows


def _room(piece: Stored) -> int:
    """Return the bytes that a piece takes in a bucket, with its padding."""
    return ceil_div(bytes_of(piece), ALIGNMENT) * ALIGNMENT


class Bucket(NamedTuple):
    """Shared GPU memory, and the place in it of each tensor that it holds, by our name."""

    shared: SharedBytes
    places: dict[str, Stored]

    def tensors(self) -> dict[str, Tensor]:
        """Return views of the shared memory, which a rank keeps mapped only as long as they live."""
        memory = self.shared.tensor
        return {name: view_of(memory, place) for name, place in self.places.items()}


Deliver = Callable[[Bucket], object]  # sends a bucket, and returns when the ranks have read it


def _row_sums(tensor: Tensor) -> Tensor:
    """Return a checksum of each row's bits."""
    return tensor.contiguous().view(torch.int16).view(len(tensor), -1).sum(1, dtype=torch.int16)


class _Watched:
    """Remembers where a tensor lies and its checksums, without keeping it alive."""

    def __init__(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self._sums = _row_sums(tensor)
        self._storage = weakref.ref(storage)
        self._size = storage.nbytes()
        self._like = tensor.new_empty(0)
        self._place = (tensor.storage_offset(), tensor.shape, tensor.stride())

    def tensor(self) -> Tensor | None:
        """Return the tensor again, or None if its owner has freed or changed it."""
        storage = self._storage()
        if storage is None or storage.nbytes() != self._size:
            return None
        tensor = self._like.new_empty(0).set_(storage, *self._place)
        return tensor if torch.equal(_row_sums(tensor), self._sums) else None


class _Sent(NamedTuple):
    """A weight that the ranks have received, and where it can be found again."""

    piece: Stored  # `saved_as` names the caller's tensor, and `offset` is within that
    source: Tensor | _Watched
    device: torch.device


class CheckedWeights(NamedTuple):
    """The caller's tensors, once they have been checked, and the pieces of them that are our model's weights."""

    tensors: dict[str, Tensor]  # by the names that they came under
    pieces: dict[str, Stored]  # by our names
    device: torch.device


def _as_tensor(name: str, values: Any) -> Tensor:
    """Convert an array of any supported library to a tensor. One on a GPU stays there."""
    if isinstance(values, Tensor):
        return values
    if is_on_a_gpu(values):
        return torch.from_dlpack(values)
    [(_, array)] = named_arrays([(name, values)])
    note_tensor({}, name, array)
    return to_torch(array)


@contextmanager
def _reporting_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise InputError("too little GPU memory to hand the weights over; give them on the CPU") from None


@_reporting_memory()
def checked(tensors: Iterable[tuple[str, Any]], checkpoint: Checkpoint, *, lasting: bool) -> CheckedWeights:
    """Take in named tensors, and check them against the checkpoint's model.

    Unless the tensors are `lasting`, one may change when the next is asked for. So all but parameters are then copied.
    """
    descriptions: dict[str, Stored] = {}
    kept: dict[str, Tensor] = {}
    devices = []
    for name, values in tensors:
        tensor = _as_tensor(name, values)
        note_tensor(descriptions, name, tensor)
        kept[name] = tensor.detach()
        devices.append(tensor.device)
        if not (lasting or isinstance(tensor, torch.nn.Parameter)):
            is_gpu_full = tensor.is_cuda and torch.cuda.mem_get_info(tensor.device)[0] < 4 * tensor.nbytes + (1 << 32)
            kept[name] = gathered(kept[name]).to("cpu" if is_gpu_full else tensor.device, copy=True)

    def have_same_values(*pieces: Stored) -> bool:
        first, second = (gathered(kept[piece.saved_as]).split(ROWS_AT_ONCE) for piece in pieces)
        pairs = ((a, b.to(a.device)) for a, b in zip(first, second, strict=True))
        return all(((a == b) | (a.isnan() & b.isnan())).all() for a, b in pairs)

    return CheckedWeights(kept, fitted(descriptions, checkpoint, have_same_values), devices[0])


@_reporting_memory()
def _send(
    pieces: Mapping[str, Stored], source: Callable[[str], Tensor], device: torch.device, deliver: Deliver
) -> None:
    """Copy the pieces into one bucket, and deliver it each time that it is full, and at the end.

    `source` is asked once for each of the caller's tensors, by the name of a piece that the tensor holds.
    """
    names_by_tensor: dict[str, list[str]] = defaultdict(list)
    for name, piece in pieces.items():
        names_by_tensor[piece.saved_as].append(name)
    piece_bytes = list(map(_room, pieces.values()))
    bucket_bytes = max(min(sum(piece_bytes), BUCKET_BYTES), *piece_bytes)
    bucket = Bucket(SharedBytes(bucket_bytes, device), {})
    used_bytes = 0
    for names in names_by_tensor.values():
        source_bytes = source(names[0]).contiguous().view(-1).view(torch.uint8)
        for name in names:
            piece = pieces[name]
            if used_bytes + bytes_of(piece) > len(bucket.shared.tensor):
                deliver(bucket)
                bucket = bucket._replace(places={})
                used_bytes = 0
            bucket.places[name] = piece._replace(offset=used_bytes)
            used_bytes += _room(piece)
            view_of(bucket.shared.tensor, bucket.places[name]).copy_(view_of(source_bytes, piece))
    deliver(bucket)


class Handover:
    """Sends weights to the ranks, and sends them again if the ranks have been restarted.

    No file holds those weights. So it keeps copies of up to `COPIED_BYTES`, and watches the caller's other tensors.
    """

    def __init__(self) -> None:
        self._sent: dict[str, _Sent] = {}
        self._missing: set[str] = set()  # the weights that were sent to earlier ranks, and which the current ones lack

    def forget(self, names: Collection[str]) -> None:
        """Stop tracking the named weights."""
        self._sent = {name: sent for name, sent in self._sent.items() if name not in names}
        self._missing.difference_update(names)

    def ranks_have_started(self) -> None:
        """Note that the ranks are new, and so lack all that has been sent."""
        self._missing = set(self._sent)

    def send(self, update: CheckedWeights, deliver: Deliver) -> None:
        """Send new weights, and remember where each can be found again."""
        # Several weights can share a source, whose bytes count once.
        staying = {id(sent.source): sent.source for name, sent in self._sent.items() if name not in update.pieces}
        copied_bytes = sum(source.nbytes for source in staying.values() if isinstance(source, Tensor))
        kept: dict[str, Tensor | _Watched] = {}

        def source(name: str) -> Tensor:
            nonlocal copied_bytes
            saved_as = update.pieces[name].saved_as
            tensor = gathered(update.tensors[saved_as])
            if copied_bytes + tensor.nbytes <= COPIED_BYTES:
                kept[saved_as] = tensor.clone()
                copied_bytes += tensor.nbytes
            else:
                kept[saved_as] = _Watched(tensor)
            return tensor

        _send(update.pieces, source, update.device, deliver)
        self._sent |= {name: _Sent(piece, kept[piece.saved_as], update.device) for name, piece in update.pieces.items()}
        self._missing.difference_update(update.pieces)

    def restore(self, deliver: Deliver) -> None:
        """Send again the weights that the ranks lack. Raises `InputError` if one has changed or gone since."""
        missing = {name: sent for name, sent in self._sent.items() if name in self._missing}
        if not missing:
            return
        sources = {id(sent.source): sent.source for sent in missing.values()}
        tensors = {key: source if isinstance(source, Tensor) else source.tensor() for key, source in sources.items()}
        if lost := [name for name, sent in missing.items() if tensors[id(sent.source)] is None]:
            raise InputError(
                f"the ranks have started again, and the GPU tensors that they had for {some_of(lost)} have changed "
                "or gone since; call load_weights again"
            )
        # Tensors from different calls may share a name, so here each is named by its source.
        pieces = {name: sent.piece._replace(saved_as=str(id(sent.source))) for name, sent in missing.items()}
        device = missing[min(missing)].device
        _send(pieces, lambda name: cast(Tensor, tensors[id(missing[name].source)]), device, deliver)
        self._missing.clear()
