"""GPU memory that PyTorch's allocator cannot give: it grows in place, or another process can read it."""

import ctypes
import math
import weakref
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samesum.core.errors import InputError, warn
from samesum.core.numerics.formats import ceil_div

IPC_HANDLE_BYTES = 64  # CU_IPC_HANDLE_SIZE
_PENDING_FREES: list[tuple[torch.device, Callable[[], object]]] = []  # memory that is waiting to be freed


def _driver() -> Any:
    from cuda.bindings import driver  # every CUDA build of PyTorch installs it

    return driver


def _call(name: str, *arguments: Any) -> Any:
    """Call a function of the CUDA driver, and return its result. Raise an error if it fails."""
    status, *results = getattr(_driver(), name)(*arguments)
    if status:
        error_type = torch.OutOfMemoryError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else RuntimeError
        raise error_type(f"{name} failed with {status.name}")
    return results[0] if results else None


def _free(device: torch.device, free: Callable[[], object]) -> None:
    """Wait for the GPU, and call `free`.

    Waiting would ruin a graph that is being captured, so during a capture this leaves the work to its next call.
    """
    _PENDING_FREES.append((device, free))
    while _PENDING_FREES and not torch.cuda.is_current_stream_capturing():
        device, free = _PENDING_FREES.pop()
        with torch.cuda.device(device):
            torch.cuda.synchronize()
            free()


class _Bytes:
    """Presents GPU memory to PyTorch, which keeps this object alive as long as any view of the memory."""

    def __init__(self, address: int, size: int) -> None:
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}


def _bytes_at(address: int, size: int, device: torch.device, free: Callable[[], object]) -> Tensor:
    """Return GPU memory as a uint8 tensor. `free` is called when the last view of it has gone."""
    owner = _Bytes(address, size)
    finalizer = weakref.finalize(owner, _free, device, free)
    finalizer.atexit = False
    return torch.as_tensor(owner, device=device)


class _Addresses:
    """A reserved range of GPU addresses, of which the first `mapped` bytes have memory behind them.

    The memory comes in pieces, one for each call of `map` that needs more.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        driver = _driver()
        self._properties = driver.CUmemAllocationProp()
        self._access = driver.CUmemAccessDesc()
        self._properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._properties.location, self._access.location):
            location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = device.index
        minimum = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self._granularity = _call("cuMemGetAllocationGranularity", self._properties, minimum)
        self._size = self._round_up(size)
        self._piece_ends = [0]
        self.start = int(_call("cuMemAddressReserve", self._size, 0, 0, 0))

    @property
    def mapped(self) -> int:
        return self._piece_ends[-1]

    def _round_up(self, size: int) -> int:
        return ceil_div(size, self._granularity) * self._granularity

    def map(self, size: int) -> None:
        """Give the first `size` bytes memory, if they lack it."""
        missing = self._round_up(size) - self.mapped
        if missing > 0:
            memory = _call("cuMemCreate", missing, self._properties, 0)
            address = self.start + self.mapped
            _call("cuMemMap", address, missing, 0, memory, 0)
            _call("cuMemRelease", memory)  # it now lasts until it is unmapped
            self._piece_ends.append(self.mapped + missing)
            _call("cuMemSetAccess", address, missing, [self._access], 1)

    def unmap(self, kept: int = 0) -> None:
        """Free every piece that ends past the first `kept` bytes. The driver cannot cut a piece."""
        while self.mapped > self._round_up(kept):
            end = self._piece_ends.pop()
            _call("cuMemUnmap", self.start + self.mapped, end - self.mapped)

    def free(self) -> None:
        self.unmap()
        _call("cuMemAddressFree", self.start, self._size)


class Growing:
    """A tensor that grows by rows, which have the shape, dtype and device of those of `like`.

    `held` has the rows that have memory. On a GPU, `whole` has addresses for `most` rows, and starts with `held`. It
    never changes, so a CUDA graph stays valid as the tensor grows. On a CPU, `whole` is `held`, and growing copies it.
    """

    def __init__(self, like: Tensor, most: int) -> None:
        self.whole = self.held = like[:0]
        self._row_bytes = math.prod(like.shape[1:]) * like.itemsize
        self._addresses: _Addresses | None = None
        if like.is_cuda and self._row_bytes:
            size = most * self._row_bytes
            with torch.cuda.device(like.device):
                torch.cuda.synchronize()  # gives this thread the context
                self._addresses = _Addresses(size, like.device)
                self._addresses.map(1)  # PyTorch and Triton ask the driver about a tensor's first byte
            memory = _bytes_at(self._addresses.start, size, like.device, self._addresses.free)
            self.whole = memory.view(like.dtype).view(most, *like.shape[1:])

    @property
    def mapped_bytes(self) -> int:
        """The GPU memory that this tensor holds, which PyTorch's own statistics leave out."""
        return self._addresses.mapped if self._addresses else 0

    def grow(self, rows: int) -> None:
        """Grow to at least `rows`, and keep the values. Raises `torch.OutOfMemoryError` if a GPU has no room."""
        if rows <= len(self.held):
            return
        if not self._addresses:
            self.whole = self.held.new_empty((rows, *self.held.shape[1:]))
            self.whole[: len(self.held)] = self.held
        elif rows > len(self.whole):
            raise torch.OutOfMemoryError
        else:
            self._addresses.map(rows * self._row_bytes)
        self.held = self.whole[:rows]

    def shrink(self, rows: int) -> None:
        """Free the memory of all but the first `rows`, and keep the addresses.

        All values are lost, so no kernel may be running.
        """
        if self._addresses:
            size = max(rows * self._row_bytes, 1)
            self._addresses.unmap(size)
            self._addresses.map(size)
        else:
            self.whole = torch.empty_like(self.whole[:rows])
        self.held = self.whole[:rows]


def _handle_to_bytes(handle: Any) -> bytes:
    """Read a `CUipcMemHandle` through its address, because cuda-bindings 13.4 and later give it no fields."""
    return ctypes.string_at(handle.getPtr(), IPC_HANDLE_BYTES)


def _handle_from_bytes(contents: bytes) -> Any:
    handle = _driver().CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), contents, IPC_HANDLE_BYTES)
    return handle


def _uuid(index: int) -> str:
    return str(torch.cuda.get_device_properties(index).uuid)


def gpu_to_open_on(sender: str, visible: Sequence[str], current: int, peers: Collection[int]) -> int:
    """Choose the GPU on which a process maps memory that lies on the GPU with the UUID `sender`.

    `visible` has the UUIDs of the process's GPUs, in its own numbering. It works on GPU `current`, which has peer
    access to the GPUs `peers`.

    Mapping memory on another GPU than the current one leaves a CUDA context there for as long as the process lives.
    So the sender's GPU is chosen only if it is known to be out of reach. The driver can also map the memory of a peer
    that the process does not see, and only an attempt tells whether it is a peer.
    """
    if sender in visible and visible.index(sender) not in peers:
        return visible.index(sender)
    return current


class _ExportedBytes(NamedTuple):
    """What another process receives in the place of `SharedBytes`."""

    size: int
    gpu: str  # a UUID, because each process may number the GPUs in its own way
    handle: bytes

    @property
    def tensor(self) -> Tensor:
        """Map the memory. It is unmapped when the last view of this tensor has gone."""
        current = torch.cuda.current_device()
        visible = [_uuid(index) for index in range(torch.cuda.device_count())]
        others = [index for index in range(len(visible)) if index != current]
        peers = [index for index in others if torch.cuda.can_device_access_peer(current, index)]
        device = torch.device("cuda", gpu_to_open_on(self.gpu, visible, current, peers))
        if device.index != current:
            warn(f"a rank has no peer access to GPU {self.gpu}, which has the new weights, so it keeps a context there")

        flags = _driver().CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
        with torch.cuda.device(device):
            torch.cuda.synchronize()  # gives this thread the context
            try:
                address = _call("cuIpcOpenMemHandle", _handle_from_bytes(self.handle), flags)
            except RuntimeError as error:
                if self.gpu in visible:
                    raise
                raise InputError(
                    f"a rank neither sees nor reaches GPU {self.gpu}, which has the new weights ({error}); "
                    "add it to CUDA_VISIBLE_DEVICES, or give the weights on the CPU"
                ) from None
        return _bytes_at(int(address), self.size, device, partial(_call, "cuIpcCloseMemHandle", address))


class SharedBytes:
    """GPU memory that another process on this machine can read: its copy of this object has the same `tensor`.

    That process must be done with the memory before this one drops it. PyTorch's own sharing is not used, because it
    depends on the allocator's settings and leaves a record on a tensor each time it is sent.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        with torch.cuda.device(device):
            torch.cuda.synchronize()  # gives this thread the context
            if torch.cuda.mem_get_info()[0] < 2 * size:
                torch.cuda.empty_cache()
            address = _call("cuMemAlloc", size)
            self.tensor = _bytes_at(int(address), size, device, partial(_call, "cuMemFree", address))
            handle = _handle_to_bytes(_call("cuIpcGetMemHandle", address))
            self._exported = _ExportedBytes(size, _uuid(torch.cuda.current_device()), handle)

    def __reduce__(self) -> tuple[Any, ...]:
        """Wait for the GPU, so that all that has been written is there when the other process looks."""
        torch.cuda.synchronize(self.tensor.device)
        return _ExportedBytes, tuple(self._exported)
