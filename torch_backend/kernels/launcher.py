"""Launches a kernel with the options that keep its bits."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from samesum.torch_backend.kernels import device
from samesum.torch_backend.kernels.compiler_options import compiler_options

MAX_COMPILE_THREADS = 8
_loading_only = ContextVar("loading_only", default=False)
# Inside `loading_in_threads`, this maps each kernel that is being compiled to its grid.
_compiling: ContextVar[dict[Any, tuple[int, ...]] | None] = ContextVar("compiling", default=None)


@contextmanager
def loading_only() -> Iterator[None]:
    """Make launches compile and load their kernels, but not run them. A rank does this before its peers wait for it."""
    token = _loading_only.set(True)
    try:
        yield
    finally:
        _loading_only.reset(token)


@contextmanager
def loading_in_threads() -> Iterator[None]:
    """Act as `loading_only`, but compile the kernels in parallel, and load them all at the end."""
    import triton

    kernels: dict[Any, tuple[int, ...]] = {}
    token = _compiling.set(kernels)
    try:
        with (
            loading_only(),
            ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_COMPILE_THREADS)) as pool,
            triton.AsyncCompileMode(pool),
        ):
            yield
    finally:
        _compiling.reset(token)
    for compiled, grid in kernels.items():
        kernel = compiled.result() if hasattr(compiled, "result") else compiled
        kernel[grid]  # indexing loads it


def is_loading_only() -> bool:
    """Return whether launches now only compile and load their kernels."""
    return _loading_only.get()


def run(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Launch `kernel` with `compiler_options` added to its `options`. An empty grid launches nothing."""
    if not all(grid):
        return

    device.card()  # refuses a card that is too old, before the compiler fails on it
    compiled = kernel.run(*args, grid=grid, warmup=_loading_only.get(), **compiler_options(), **options)
    if (kernels := _compiling.get()) is not None:
        kernels[compiled] = grid
    elif _loading_only.get():
        compiled[grid]  # indexing loads it
