"""Launches a kernel with the options that keep its bits."""

import os
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from samesum.torch_backend.kernels import device
from samesum.torch_backend.kernels.compiler_options import compiler_options

MAX_COMPILE_THREADS = 8
_NO_HOOKS = (None, None, None)  # the hooks before and after a launch, and what they would be told
_loaded: dict[tuple[Any, ...], Any] = {}  # the compiled kernels that have run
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


def _load(kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Compile and load a kernel for these arguments, and return it. `loading_in_threads` puts the loading off."""
    compiled = kernel.run(*args, grid=grid, warmup=True, **compiler_options(), **options)
    if (kernels := _compiling.get()) is not None:
        kernels[compiled] = grid
    else:
        compiled[grid]  # indexing loads it
    return compiled


def run(kernel: Any, grid: tuple[int, ...], *args: Any, variant: Hashable = None, **options: Any) -> None:
    """Launch `kernel` with `compiler_options` added to its `options`. An empty grid launches nothing.

    Triton's own launch reads its settings, checks the kernel's globals and calls its hooks every time. That doubles a
    launch's time on the host, for which a training step can wait. So this takes only Triton's description of the
    arguments, looks the compiled kernel up by that, and starts it.

    For a kernel with many arguments, even that description is a large part of a launch. A `variant` stands in for it
    from the second launch on. It must settle all that Triton compiles for: the options, the constants, the types, the
    descriptors' blocks, the pointers' alignment, and whether each specialised integer is 1 or a multiple of 16. All of
    the kernel's arguments must then be in `args`.
    """
    if not all(grid):
        return

    device.card()  # refuses a card that is too old, before the compiler fails on it
    if _loading_only.get():
        _load(kernel, grid, args, options)
        return

    gpu = torch._C._cuda_getDevice()
    describe = kernel.device_caches[gpu][-1]  # There is one such function for each kernel and GPU.
    compiled = None if variant is None else _loaded.get((describe, variant))
    if compiled is None:
        arguments, specialization, launch_options = describe(*args, **options)
        key = (describe, *specialization, *launch_options.items())
        compiled = _loaded.get(key)
        if compiled is None:
            compiled = _loaded[key] = _load(kernel, grid, args, options)
        if variant is not None:
            _loaded[describe, variant] = compiled
        args = tuple(arguments.values())
    blocks = (*grid, 1, 1)[:3]
    stream = torch._C._cuda_getCurrentRawStream(gpu)
    compiled.run(*blocks, stream, compiled.function, compiled.packed_metadata, *_NO_HOOKS, *args)
