"""Whether a row-wise function gives a row the same bits in any batch."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from samesum.core.arrays import as_numpy
from samesum.core.errors import InputError, require_choice
from samesum.core.numerics.formats import DTYPES, dtype_name
from samesum.testing.asserts import assert_same_bits
from samesum.testing.probes import gaussian
from samesum.testing.subjects import DEFAULT_DEADLINE, require_device

BATCH_SIZES = (1, 2, 3, 8, 17, 64, 129, 255, 256, 257, 513)
NEIGHBOURS = (0.0, np.nan, np.inf, 1e30)


@contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    """Only the main thread can be interrupted, and only in Python code."""

    def expire(*_: object) -> None:
        raise TimeoutError(f"it did not finish within {seconds:g} s")

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler, timer = signal.signal(signal.SIGALRM, expire), signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)


def _like(x: Any, values: np.ndarray) -> Any:
    """A copy, in the library and on the device of `x`."""
    if hasattr(x, "is_cuda"):
        from samesum.torch_backend.arrays import to_torch

        return to_torch(values.copy(), x.device)
    return x.__array_namespace__().asarray(values.copy())


def _listed(returned: Any, given: Any) -> list[Any]:
    return list(returned) if isinstance(returned, tuple | list) else [given if returned is None else returned]


def _with_gradient(fn: Callable[[Any], Any], x: Any, part: slice, rows: int) -> list[Any]:
    """The results, and the gradient of x, which is this part of all the rows. A row always meets the same cotangent."""

    def cotangent(y: Any) -> Any:
        return _like(x, gaussian((rows, *y.shape[1:]), dtype_name(y.dtype))[part])

    def is_float(y: Any) -> bool:
        return dtype_name(y.dtype) in DTYPES

    if hasattr(x, "is_cuda"):
        import torch

        with torch.enable_grad():
            results = _listed(fn(given := x.requires_grad_().clone()), given)
        outputs = [y for y in results if is_float(y) and y.requires_grad and len(y) == len(x)]
        return [*results, *torch.autograd.grad(outputs, x, list(map(cotangent, outputs)))]
    import jax

    def floats_and_all(given: Any) -> tuple[list[Any], list[Any]]:
        results = _listed(fn(given), given)
        return [y for y in results if is_float(y) and len(y) == len(x)], results

    outputs, pull_back, results = jax.vjp(floats_and_all, x, has_aux=True)
    return [*results, *pull_back(list(map(cotangent, outputs)))]


def _check_on(fn: Callable[[Any], Any], x: Any, timeout: float, backward: bool) -> None:
    __tracebackhide__ = True
    rows, name = as_numpy(x), f"{dtype_name(x.dtype)}{list(x.shape)}"
    if not rows.ndim or len(rows) < 2:
        raise InputError(f"x is {name}; give at least 2 rows")
    if backward and (isinstance(x, np.ndarray) or dtype_name(x.dtype) not in DTYPES):
        raise InputError(f"backward needs a torch or JAX array of {', '.join(DTYPES)}")

    def run(batch: np.ndarray, what: str, part: slice = slice(None)) -> list[np.ndarray]:
        given = _like(x, batch)
        try:
            with _deadline(timeout):
                returned = _with_gradient(fn, given, part, len(rows)) if backward else fn(given)
        except Exception as error:
            raise AssertionError(f"{name}, {what}: the function raised {type(error).__name__}: {error}") from error
        results = [as_numpy(y).copy() for y in _listed(returned, given)]
        if wrong := [list(y.shape) for y in results if y.shape[:1] != batch.shape[:1]]:
            raise AssertionError(f"{name}, {what}: the function gave shape {wrong[0]} for {len(batch)} rows")
        return results

    whole = run(rows, "all rows")
    labels = [name] * (len(whole) - 1) + [f"the gradient of {name}" if backward else name]
    if backward and not whole[-1].any():
        raise AssertionError(f"{labels[-1]} is all zeros, so there is nothing to compare")
    for size in (size for size in BATCH_SIZES if size < len(rows)):
        for first in dict.fromkeys((0, 1, len(rows) // 2, len(rows) - size)):
            part, what = slice(first, first + size), f"rows {first} to {min(first + size, len(rows)) - 1} alone"
            for actual, expected, label in zip(run(rows[part], what, part), whole, labels, strict=True):
                assert_same_bits(actual, expected[part], what=f"{label}, {what}")
    for value in NEIGHBOURS if rows.dtype.kind not in "iub" else ():
        changed, what = rows.copy(), f"with {value} in the odd rows"
        with np.errstate(over="ignore"):
            changed[1::2] = value
        for actual, expected, label in zip(run(changed, what), whole, labels, strict=True):
            assert_same_bits(actual[::2], expected[::2], what=f"{label}, the even rows {what}")


def check_batch_invariant(
    fn: Callable[[Any], Any],
    x: Any = None,
    *,
    device: str = "cpu",
    dtypes: Sequence[Any] = ("bfloat16",),
    shapes: Sequence[Sequence[int]] = ((1024, 2048),),
    timeout: float = DEFAULT_DEADLINE,
    backward: bool = False,
) -> None:
    """`fn` maps [rows, ...] to one or more [rows, ...]. It runs in this process, on pieces of `x` and beside bad rows.

    `x` is a torch, JAX or NumPy array. Without one, it gets random torch tensors of these shapes and dtypes.
    With `backward`, the gradient of `x` is compared too.
    """
    __tracebackhide__ = True
    if x is not None:
        return _check_on(fn, x, timeout, backward)
    from samesum.torch_backend.arrays import to_torch

    require_device(device)
    if not (shapes and dtypes):
        raise InputError("there is nothing to check; give at least one dtype and shape")
    for shape in shapes:
        for dtype in map(dtype_name, dtypes):
            require_choice("dtype", dtype, DTYPES)
            _check_on(fn, to_torch(gaussian(shape, dtype), device), timeout, backward)
