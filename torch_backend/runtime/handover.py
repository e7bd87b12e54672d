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
from samesum.torch_backend.nn.readers import bytes_of, view_of
from samesum.torch_backend.runtime.gpu_memory import SharedBytes

BUCKET_BYTES = 1 << 28  # or as many as the largest tensor has
COPIED_BYTES = 1 << 29  # the most that is kept as a copy
ALIGNMENT = 256
ROWS_AT_ONCE = 4096


def _room(piece: Stored) -> int:
    return ceil_div(bytes_of(piece), ALIGNMENT) * ALIGNMENT


class Bucket(NamedTuple):
    shared: SharedBytes
    places: dict[str, Stored]

    def tensors(self) -> dict[str, Tensor]:
        """Return views of the shared memory, which a rank keeps mapped only as long as they live."""
        memory = self.shared.tensor
        return {name: view_of(memory, place) for name, place in self.places.items()}


Deliver = Callable[[Bucket], object]  # returns when the ranks have read it


def _row_sums(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(torch.int16).view(len(tensor), -1).sum(1, dtype=torch.int16)


class _Watched:
    """Gives a tensor again while its owner keeps it as it is. It does not keep the tensor alive."""

    def __init__(self, tensor: Tensor) -> None:
        storage, self._sums = tensor.untyped_storage(), _row_sums(tensor)
        self._storage, self._size = weakref.ref(storage), storage.nbytes()
        self._like, self._place = tensor.new_empty(0), (tensor.storage_offset(), tensor.shape, tensor.stride())

    def tensor(self) -> Tensor | None:
        if (storage := self._storage()) is None or storage.nbytes() != self._size:
            return None
        tensor = self._like.new_empty(0).set_(storage, *self._place)
        return tensor if torch.equal(_row_sums(tensor), self._sums) else None


class _Sent(NamedTuple):
    piece: Stored  # `saved_as` names the given tensor, and `offset` is within that
    source: Tensor | _Watched
    device: torch.device


class Given(NamedTuple):
    tensors: dict[str, Tensor]  # by the names that they came under
    pieces: dict[str, Stored]  # by our names
    device: torch.device


def _as_tensor(name: str, given: Any) -> Tensor:
    if isinstance(given, Tensor):
        return given
    if is_on_a_gpu(given):
        return torch.from_dlpack(given)
    [(_, array)] = named_arrays([(name, given)])
    note_tensor({}, name, array)
    return to_torch(array)


@contextmanager
def _reporting_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise InputError("too little GPU memory to hand the weights over; give them on the CPU") from None


@_reporting_memory()
def checked(tensors: Iterable[tuple[str, Any]], checkpoint: Checkpoint, *, lasting: bool) -> Given:
    """A tensor that is not `lasting` or a parameter may change when the next one is asked for, so it is copied."""
    found, held, devices = dict[str, Stored](), dict[str, Tensor](), []
    for name, given in tensors:
        note_tensor(found, name, tensor := _as_tensor(name, given))
        held[name] = tensor.detach()
        devices.append(tensor.device)
        if not (lasting or isinstance(tensor, torch.nn.Parameter)):
            is_tight = tensor.is_cuda and torch.cuda.mem_get_info(tensor.device)[0] < 4 * tensor.nbytes + (1 << 32)
            held[name] = gathered(held[name]).to("cpu" if is_tight else tensor.device, copy=True)

    def same(*pieces: Stored) -> bool:
        first, second = (gathered(held[piece.saved_as]).split(ROWS_AT_ONCE) for piece in pieces)
        pairs = ((x, y.to(x.device)) for x, y in zip(first, second, strict=True))
        return all(((x == y) | (x.isnan() & y.isnan())).all() for x, y in pairs)

    return Given(held, fitted(found, checkpoint, same), devices[0])


@_reporting_memory()
def _send(
    pieces: Mapping[str, Stored], source: Callable[[str], Tensor], device: torch.device, deliver: Deliver
) -> None:
    """`source` is asked once for each given tensor, by the name of a piece that it holds."""
    by_tensor: dict[str, list[str]] = defaultdict(list)
    for name, piece in pieces.items():
        by_tensor[piece.saved_as].append(name)
    rooms = list(map(_room, pieces.values()))
    bucket, used = Bucket(SharedBytes(max(min(sum(rooms), BUCKET_BYTES), *rooms), device), {}), 0
    for names in by_tensor.values():
        data = source(names[0]).contiguous().view(-1).view(torch.uint8)
        for name in names:
            if used + bytes_of(piece := pieces[name]) > len(bucket.shared.tensor):
                deliver(bucket)
                bucket, used = bucket._replace(places={}), 0
            bucket.places[name], used = piece._replace(offset=used), used + _room(piece)
            view_of(bucket.shared.tensor, bucket.places[name]).copy_(view_of(data, piece))
    deliver(bucket)


class Handover:
    """No file holds what it has sent. For ranks that start again it keeps a few copies, and watches the rest."""

    def __init__(self) -> None:
        self._sent: dict[str, _Sent] = {}
        self._missing: set[str] = set()  # on the ranks

    def forget(self, names: Collection[str]) -> None:
        self._sent = {name: sent for name, sent in self._sent.items() if name not in names}
        self._missing.difference_update(names)

    def ranks_have_started(self) -> None:
        self._missing = set(self._sent)

    def send(self, given: Given, deliver: Deliver) -> None:
        staying = {id(x.source): x.source for name, x in self._sent.items() if name not in given.pieces}
        copied, kept = sum(x.nbytes for x in staying.values() if isinstance(x, Tensor)), dict[str, Tensor | _Watched]()

        def source(name: str) -> Tensor:
            nonlocal copied
            tensor = gathered(given.tensors[saved_as := given.pieces[name].saved_as])
            if copied + tensor.nbytes <= COPIED_BYTES:
                kept[saved_as], copied = tensor.clone(), copied + tensor.nbytes
            else:
                kept[saved_as] = _Watched(tensor)
            return tensor

        _send(given.pieces, source, given.device, deliver)
        self._sent |= {name: _Sent(piece, kept[piece.saved_as], given.device) for name, piece in given.pieces.items()}
        self._missing.difference_update(given.pieces)

    def restore(self, deliver: Deliver) -> None:
        """Sends what the ranks lack."""
        if not (sent := {name: own for name, own in self._sent.items() if name in self._missing}):
            return
        found = {id(x): x for _, x, _ in sent.values()}
        tensors = {key: x if isinstance(x, Tensor) else x.tensor() for key, x in found.items()}
        if lost := [name for name, own in sent.items() if tensors[id(own.source)] is None]:
            raise InputError(
                f"the ranks have started again, and the GPU tensors that they had for {some_of(lost)} have changed "
                "or gone since; call load_weights again"
            )
        pieces = {name: own.piece._replace(saved_as=str(id(own.source))) for name, own in sent.items()}
        _send(pieces, lambda name: cast(Tensor, tensors[id(sent[name].source)]), sent[min(sent)].device, deliver)
        self._missing.clear()
