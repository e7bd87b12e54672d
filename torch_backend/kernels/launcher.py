"""Launches a kernel with the options that keep its bits."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from samesum.torch_backend.kernels import device
from samesum.torch_backend.kernels.compiler_options import compiler_options

THREADS = 8
_loading_only = ContextVar("loading_only", default=False)
_compiling: ContextVar[dict[Any, tuple[int, ...]] | None] = ContextVar("compiling", default=None)


@contextmanager
def loading_only() -> Iterator[None]:
    """Kernels are compiled and loaded, but not run: a rank does this before its peers start to wait for it."""
    token = _loading_only.set(True)
    try:
        yield
    finally:
        _loading_only.reset(token)


@contextmanager
def loading_in_threads() -> Iterator[None]:
    """As `loading_only`, for many kernels. They compile side by side, and are loaded at the end."""
    import triton

    kernels: dict[Any, tuple[int, ...]] = {}
    token = _compiling.set(kernels)
    try:
        with (
            loading_only(),
            ThreadPoolExecutor(min(os.cpu_count() or 1, THREADS)) as pool,
            triton.AsyncCompileMode(pool),
        ):
            yield
    finally:
        _compiling.reset(token)
    for compiled, grid in kernels.items():
        (compiled.result() if hasattr(compiled, "result") else compiled)[grid]


def is_loading_only() -> bool:
    return _loading_only.get()


def run(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    if not all(grid):
        return

    device.card()  # refuses one that is too old, before the compiler fails on it
    compiled = kernel.run(*args, grid=grid, warmup=_loading_only.get(), **compiler_options(), **options)
    if (kernels := _compiling.get()) is not None:
        kernels[compiled] = grid
    elif _loading_only.get():
        compiled[grid]  # indexing loads it
