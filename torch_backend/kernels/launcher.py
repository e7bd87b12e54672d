"""Launches a kernel with the options that keep its bits."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

OPTIONS = {"enable_fp_fusion": False}  # left on, it turns a*b+c into one FMA wherever the compiler likes
_loading_only = ContextVar("loading_only", default=False)


@contextmanager
def loading_only() -> Iterator[None]:
    """Kernels are compiled and loaded, but not run: a rank does this before its peers start to wait for it."""
    token = _loading_only.set(True)
    try:
        yield
    finally:
        _loading_only.reset(token)


def is_loading_only() -> bool:
    return _loading_only.get()


def run(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    if not all(grid):
        return

    compiled = kernel.run(*args, grid=grid, warmup=_loading_only.get(), **OPTIONS, **options)
    if _loading_only.get():
        compiled[grid]  # indexing loads it
