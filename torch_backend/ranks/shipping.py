"""Turns functions and results into bytes, for the pipes between the launcher and its ranks."""

import io
import linecache
import pickle
import sys
from functools import lru_cache
from operator import attrgetter
from pkgutil import resolve_name
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch


@lru_cache
def _importable(module: str) -> bool:
    """Say whether a fresh process with our sys.path would find a module. pytest loads files that it would not."""
    top = module.partition(".")[0]
    return top != "__main__" and any(finder.find_spec(top, None) for finder in sys.meta_path)


def _tensor_from_bytes(data: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    flat = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)
    return flat.reshape(shape)


def _rebuild_tensor(kind: type, requires_grad: bool, *contents: Any) -> torch.Tensor:
    values = _tensor_from_bytes(*contents)
    if kind is torch.nn.Parameter:
        return torch.nn.Parameter(values, requires_grad)
    return values.requires_grad_(requires_grad)


def _find_op(name: str) -> Any:
    return attrgetter(name)(torch.ops)


def _rebuild_kernel(fn: FunctionType, source: list[str], options: dict[str, Any]) -> Any:
    import triton

    filename = fn.__code__.co_filename
    linecache.cache[filename] = (0, None, source, filename)  # Triton compiles from the source text
    return triton.jit(fn, **options)


class _Pickler(cloudpickle.Pickler):
    """Extends cloudpickle to tensors on any device, ops, Triton kernels, and modules that ranks cannot import."""

    keeps_grad = False

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor):
            # A tensor goes as plain bytes, so that FP8 survives and no process needs the sender's GPU.
            flat = torch.empty(obj.shape, dtype=obj.dtype).copy_(obj.detach()).view(-1)
            data = flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""
            kind = torch.nn.Parameter if isinstance(obj, torch.nn.Parameter) else torch.Tensor
            requires_grad = self.keeps_grad and obj.requires_grad and obj.is_leaf
            return _rebuild_tensor, (kind, requires_grad, data, obj.dtype, tuple(obj.shape))
        if isinstance(obj, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            return _find_op, (str(obj),)
        if isinstance(obj, ModuleType) and type(obj) is not ModuleType:  # torch.ops and others that pose as modules
            return resolve_name, (obj.__name__,)
        if type(obj).__name__ == "JITFunction":
            fn = obj.fn
            if _importable(fn.__module__) and fn.__qualname__ == fn.__name__:
                return resolve_name, (f"{fn.__module__}:{fn.__name__}",)
            options = {name: getattr(obj, name) for name in ("do_not_specialize", "do_not_specialize_on_alignment")}
            return _rebuild_kernel, (fn, linecache.getlines(fn.__code__.co_filename), options)
        if isinstance(obj, FunctionType | type):
            module = sys.modules.get(obj.__module__)
            if getattr(module, "__file__", None) and not _importable(obj.__module__):
                cloudpickle.register_pickle_by_value(module)
        return super().reducer_override(obj)


def pack(obj: Any, *, keep_grad: bool = False) -> bytes:
    """Pickle an object for another process, where its tensors arrive on the CPU and detached.

    With `keep_grad`, a leaf tensor that requires grad still does.
    """
    buffer = io.BytesIO()
    pickler = _Pickler(buffer)
    pickler.keeps_grad = keep_grad
    pickler.dump(obj)
    return buffer.getvalue()


unpack = pickle.loads
