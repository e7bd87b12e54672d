"""Checks that a row-wise function gives a row the same bits in any batch."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import cycle
from typing import Any

import numpy as np

from samesum.core.arrays import as_numpy
from samesum.core.errors import InputError, require_choice
from samesum.core.numerics.formats import DTYPES, ceil_div, dtype_name
from samesum.testing.asserts import assert_same_bits
from samesum.testing.probes import gaussian
from samesum.testing.subjects import DEFAULT_DEADLINE, require_device

BATCH_SIZES = (1, 2, 3, 8, 17, 64, 129, 255, 256, 257, 513)
NEIGHBOURS = (0.0, np.nan, np.inf, 1e30)
# Rounding to 16 bits hides most changes of a sum's order: in an RMSNorm, about one row in 2,000 shows one.
# So rescaled copies of the input are run too, in small batches, until there have been this many rows.
ROWS_TO_COMPARE = 16384
MOST_COPIES = 32
SMALL_BATCH_SIZES = (8, 1, 8, 3, 8, 2)  # the copies take these in turn


@contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    """Raise TimeoutError in the block after `seconds`. Only the main thread can be interrupted, in Python code."""

    def expire(*_: object) -> None:
        raise TimeoutError(f"it did not finish within {seconds:g} s")

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGALRM, expire)
    previous_timer = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *previous_timer)
        signal.signal(signal.SIGALRM, previous_handler)


def _copy_like(x: Any, values: np.ndarray) -> Any:
    """Copy `values` to the library and the device of `x`."""
    if hasattr(x, "is_cuda"):
        from samesum.torch_backend.arrays import to_torch

        return to_torch(values.copy(), x.device)
    return x.__array_namespace__().asarray(values.copy())


def _as_list(returned: Any, argument: Any) -> list[Any]:
    """Return a function's results as a list. One that returned None has written its result to `argument`."""
    if isinstance(returned, tuple | list):
        return list(returned)
    return [argument if returned is None else returned]


@lru_cache(maxsize=4)
def _cotangents(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    return gaussian(shape, dtype)


def _with_gradient(fn: Callable[[Any], Any], x: Any, part: slice, rows: int) -> list[Any]:
    """Return the results of `fn(x)`, followed by the gradient of `x`.

    `x` is the slice `part` of a batch of `rows` rows. A row gets the same cotangent in every slice.
    """

    def cotangent(y: Any) -> Any:
        return _copy_like(x, _cotangents((rows, *y.shape[1:]), dtype_name(y.dtype))[part])

    def is_float(y: Any) -> bool:
        return dtype_name(y.dtype) in DTYPES

    if hasattr(x, "is_cuda"):
        import torch

        with torch.enable_grad():
            argument = x.requires_grad_().clone()
            results = _as_list(fn(argument), argument)
        outputs = [y for y in results if is_float(y) and y.requires_grad and len(y) == len(x)]
        return [*results, *torch.autograd.grad(outputs, x, list(map(cotangent, outputs)))]
    import jax

    def differentiable_and_all_results(argument: Any) -> tuple[list[Any], list[Any]]:
        results = _as_list(fn(argument), argument)
        return [y for y in results if is_float(y) and len(y) == len(x)], results

    outputs, pull_back, results = jax.vjp(differentiable_and_all_results, x, has_aux=True)
    return [*results, *pull_back(list(map(cotangent, outputs)))]


class _Batch:
    """Holds the function's results on all of `rows`, and compares those of other batches with them.

    The function gets arrays in the library and on the device of `like`. Each failure starts with `name`.
    """

    def __init__(
        self, fn: Callable[[Any], Any], like: Any, rows: np.ndarray, name: str, *, timeout: float, backward: bool
    ) -> None:
        __tracebackhide__ = True
        self._fn = fn
        self._like = like
        self._rows = rows
        self._name = name
        self._timeout = timeout
        self._backward = backward
        self.results = self._run(rows, "all rows")
        self._labels = [name] * len(self.results)
        if backward:
            self._labels[-1] = f"the gradient of {name}"

    def _run(self, batch: np.ndarray, what: str, part: slice = slice(None)) -> list[np.ndarray]:
        """Return the function's results on `batch`, which stands for the slice `part` of all rows."""
        __tracebackhide__ = True
        x = _copy_like(self._like, batch)
        try:
            with _deadline(self._timeout):
                returned = _with_gradient(self._fn, x, part, len(self._rows)) if self._backward else self._fn(x)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise AssertionError(f"{self._name}, {what}: the function raised {cause}") from error
        results = [as_numpy(y).copy() for y in _as_list(returned, x)]
        if bad_shapes := [list(y.shape) for y in results if y.shape[:1] != batch.shape[:1]]:
            raise AssertionError(f"{self._name}, {what}: the function gave shape {bad_shapes[0]} for {len(batch)} rows")
        return results

    def check_pieces(self, size: int) -> None:
        """Run every row in a batch of `size` rows, and one such batch that starts at the second row."""
        __tracebackhide__ = True
        last_start = len(self._rows) - size
        for start in sorted({1, *range(0, last_start, size), last_start}):
            part = slice(start, start + size)
            what = f"rows {start} to {start + size - 1} alone"
            results = self._run(self._rows[part], what, part)
            for actual, expected, label in zip(results, self.results, self._labels, strict=True):
                assert_same_bits(actual, expected[part], what=f"{label}, {what}")

    def check_beside(self, value: float) -> None:
        """Run the even rows between rows that are full of `value`."""
        __tracebackhide__ = True
        changed = self._rows.copy()
        with np.errstate(over="ignore"):
            changed[1::2] = value
        what = f"with {value} in the odd rows"
        for actual, expected, label in zip(self._run(changed, what), self.results, self._labels, strict=True):
            assert_same_bits(actual[::2], expected[::2], what=f"{label}, the even rows {what}")


def _rescaled(rows: np.ndarray, seed: int) -> np.ndarray:
    """Multiply each row by a random factor between 1/2 and 1, which gives it other roundings in the same range."""
    factors = np.random.default_rng(seed).uniform(0.5, 1, len(rows)).astype(np.float32)
    return (rows.T.astype(np.float32) * factors).T.astype(rows.dtype)


def _check_on(fn: Callable[[Any], Any], x: Any, timeout: float, backward: bool) -> None:
    """Run every check on one input: in pieces, beside extreme rows, and on rescaled copies."""
    __tracebackhide__ = True
    rows = as_numpy(x)
    dtype = dtype_name(x.dtype)
    name = f"{dtype}{list(x.shape)}"
    if not rows.ndim or len(rows) < 2:
        raise InputError(f"x is {name}; give at least 2 rows")
    if backward and (isinstance(x, np.ndarray) or dtype not in DTYPES):
        raise InputError(f"backward needs a torch or JAX array of {', '.join(DTYPES)}")

    batch = _Batch(fn, x, rows, name, timeout=timeout, backward=backward)
    if backward and not batch.results[-1].any():
        raise AssertionError(f"the gradient of {name} is all zeros, so there is nothing to compare")
    for size in BATCH_SIZES:
        if size < len(rows):
            batch.check_pieces(size)
    if rows.dtype.kind in "iub":
        return
    for value in NEIGHBOURS:
        batch.check_beside(value)
    if dtype not in DTYPES:
        return
    copies = min(ceil_div(ROWS_TO_COMPARE, len(rows)) - 1, MOST_COPIES)
    sizes = cycle(size for size in SMALL_BATCH_SIZES if size < len(rows))
    for seed, size in zip(range(copies), sizes, strict=False):
        copy = _Batch(fn, x, _rescaled(rows, seed), f"a rescaled copy of {name}", timeout=timeout, backward=backward)
        copy.check_pieces(size)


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
    """Check that `fn` gives a row the same bits in any batch.

    The function runs in this process, some thousands of times: on pieces of `x` and of rescaled copies of it, and
    beside rows of zeros, NaNs, infinities and huge values.

    Args:
        fn: Maps [rows, ...] to one or more arrays [rows, ...], or works in place and returns None.
        x: A torch, JAX or NumPy array of at least 2 rows. By default `fn` gets random torch tensors.
        device: The device of the random tensors, "cpu" or "cuda".
        dtypes: The dtypes of the random tensors.
        shapes: The shapes of the random tensors.
        timeout: The seconds that one call may take.
        backward: Also compare the gradient of `x`, which must then be a torch or JAX array of floats.

    Raises:
        AssertionError: A row's bits change with the batch, or `fn` raises or returns another number of rows.
        InputError: The arguments are invalid, or leave nothing to check.
        unittest.SkipTest: The random tensors need a GPU, and there is none.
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
