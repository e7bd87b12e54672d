"""Checks of a user's collectives against the JAX reference. AssertionError gives the smallest failing case."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypedDict, Unpack

import numpy as np

from samesum.core.errors import InputError, require_choice, require_positive
from samesum.core.numerics.formats import DTYPES, dtype_name
from samesum.core.numerics.orders import Order, as_order
from samesum.core.numerics.tolerances import op_bound
from samesum.testing import probes
from samesum.testing.cases import LAYOUTS, Case, run_cases, run_cases_on_mesh
from samesum.testing.on_mesh import run_on_mesh
from samesum.testing.subjects import DEFAULT_DEADLINE, Subject

Shape = tuple[int, ...]
Function = Callable[..., Any]
MakeCases = Callable[[Shape, str], Iterator[Case]]  # (shape, dtype) -> cases
# Some sizes lie around a 4 KiB workspace, and some are no multiple of 16 bytes.
# In a 16-bit dtype, the last is just above vLLM's threshold of 512 KiB.
SHAPES = ((1, 14), (4, 14), (1, 64), (4, 64), (8, 64), (31, 64), (32, 64), (33, 64), (97, 64), (1025, 256))
EPS = 1e-5


class CheckOptions(TypedDict, total=False):
    """The keyword arguments that every check of a collective takes.

    Attributes:
        device: "cpu", the default, or "cuda". Without a GPU, "cuda" raises `unittest.SkipTest`.
        dtypes: The dtypes to try: by default bfloat16, float16 and float32.
        shapes: The shapes of one rank's first input. Each check has its own defaults.
        layouts: The memory layouts of that input: by default "contiguous", "unaligned" and "strided".
        graphs: Whether to also replay the function in a CUDA graph on a GPU. The default is True.
        setup: `setup(group)` runs once on each rank, and its result is the function's last argument.
        ranks: A `Ranks` to run on, in place of new processes.
        timeout: The seconds that a case may take, with any compilation.
        axis_name: If set, the function is JAX's `fn(x)`, and runs under `shard_map` with this axis.
    """

    device: str
    dtypes: Sequence[Any]
    shapes: Sequence[int | Sequence[int]]
    layouts: Sequence[str]
    graphs: bool
    setup: Function
    ranks: Any
    timeout: float
    axis_name: str


@dataclass(frozen=True)
class _Check:
    """A user's collective with its validated options. `CheckOptions` describes the fields."""

    fn: Function
    world_size: int
    device: str = "cpu"
    dtypes: Sequence[Any] = ("bfloat16", "float16", "float32")
    shapes: Sequence[Any] | None = None
    layouts: Sequence[str] = LAYOUTS
    graphs: bool = True
    setup: Function | None = None
    ranks: Any = None
    timeout: float = DEFAULT_DEADLINE
    axis_name: str | None = None

    def __post_init__(self) -> None:
        require_positive("world_size", self.world_size)
        if self.world_size > probes.MAX_RANKS:
            raise InputError(f"world_size is {self.world_size}; the probes serve up to {probes.MAX_RANKS} ranks")
        if not (self.dtypes and self.layouts and (self.shapes is None or len(self.shapes))):
            raise InputError("there is nothing to check; give at least one dtype, layout and shape")
        for dtype in self.dtypes:
            require_choice("dtype", dtype_name(dtype), DTYPES)
        for layout in self.layouts:
            require_choice("layout", layout, LAYOUTS)

    def terms(self, shape: Shape, dtype: str, *, finite: bool = False) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each kind of test input with its label, as [ranks, *shape]. `finite` omits the special values."""
        yield "probes", probes.tiled(probes.probes(self.world_size, dtype), shape)
        if not finite:
            on_xla = self.axis_name is not None  # which flushes subnormals on a CPU, whatever the function does
            values = probes.special_values(self.world_size, dtype, subnormal=not on_xla)
            yield "special values", probes.tiled(values, shape)
        yield "random data", probes.gaussian((self.world_size, *shape), dtype)

    def run(self, default_shapes: Sequence[Shape], make_cases: MakeCases) -> None:
        """Run the cases of every shape and dtype, on torch's ranks or on a JAX mesh."""
        __tracebackhide__ = True
        requested = default_shapes if self.shapes is None else self.shapes
        shapes = [tuple(np.atleast_1d(shape).tolist()) for shape in requested]
        by_shape = self._cases_by_shape(shapes, make_cases)
        if self.axis_name is not None:
            all_cases = list(by_shape)
            _, first_cases = all_cases[0]
            if len(first_cases[0].inputs) > 1:
                raise InputError("axis_name is for the collectives of one input")
            job = partial(run_cases_on_mesh, by_shape=all_cases)
            run_on_mesh(job, self.fn, self.world_size, self.axis_name, device=self.device, setup=self.setup)
            return
        with Subject(self.fn, self.world_size, self.device, self.setup, self.ranks, self.timeout) as subject:
            run_cases(subject, by_shape, self.layouts, graphs=self.graphs)

    def _cases_by_shape(self, shapes: Sequence[Shape], make_cases: MakeCases) -> Iterator[tuple[str, list[Case]]]:
        """Yield the label and the cases of each shape and dtype, smallest shape first."""
        for shape in sorted(shapes, key=math.prod):
            for dtype in map(dtype_name, self.dtypes):
                label = f"{dtype}{list(shape)}"
                yield label, [case._replace(what=f"{label}, {case.what}") for case in make_cases(shape, dtype)]

    def run_on_terms(self, default_shapes: Sequence[Shape], expect: Callable[[np.ndarray], Any]) -> None:
        """Check a collective of one input. `expect` maps every rank's input to every rank's result."""
        __tracebackhide__ = True

        def cases(shape: Shape, dtype: str) -> Iterator[Case]:
            for what, x in self.terms(shape, dtype):
                yield Case(what, [x], [np.asarray(expect(x))])

        self.run(default_shapes, cases)


def _reference() -> Any:
    """Return the JAX reference. It is imported late, so that importing this module does not load JAX."""
    from samesum import jax_reference

    return jax_reference


def _replicated(ranks: int, x: Any) -> np.ndarray:
    """Return [ranks, *x.shape], with the same `x` for every rank."""
    return np.broadcast_to(np.asarray(x), (ranks, *np.shape(x)))


def _divisible_shapes(ranks: int) -> list[Shape]:
    """Return shapes whose rows divide evenly among the ranks."""
    return [(ranks * rows, width) for rows, width in ((1, 14), (1, 64), (2, 64), (33, 64), (257, 256))]


def check_all_reduce(
    fn: Function, world_size: int = 4, order: str | Order = "rank", **options: Unpack[CheckOptions]
) -> None:
    """Check an all-reduce against the JAX reference, bit for bit.

    Args:
        fn: `fn(x, group)` returns the sum of `x` over the ranks, or leaves it in `x` and returns None.
        world_size: The number of ranks, at most 16.
        order: The order in which `fn` should add the ranks' terms, or its name.
        **options: See `CheckOptions`.

    Raises:
        AssertionError: `fn` gives other bits, raises or times out. The message names the smallest failing case.
        InputError: An argument is invalid.
    """
    __tracebackhide__ = True
    check = _Check(fn, world_size, **options)
    order = as_order(order)
    check.run_on_terms(SHAPES, lambda x: _replicated(world_size, _reference().all_reduce(x, order=order)))


def check_reduce_scatter(
    fn: Function, world_size: int = 4, order: str | Order = "rank", **options: Unpack[CheckOptions]
) -> None:
    """Check a reduce-scatter against the JAX reference, bit for bit.

    `fn(x, group)` maps [T, ...] to this rank's [ceil(T / ranks), ...] of the sum. In the default shapes, T divides by
    the number of ranks. The other arguments and the errors are those of `check_all_reduce`.
    """
    __tracebackhide__ = True
    check = _Check(fn, world_size, **options)
    order = as_order(order)
    check.run_on_terms(_divisible_shapes(world_size), lambda x: _reference().reduce_scatter(x, order=order))


def check_all_gather(fn: Function, world_size: int = 4, **options: Unpack[CheckOptions]) -> None:
    """Check that an all-gather gives every rank the bits of all inputs, in rank order.

    `fn(x, group)` maps [n, ...] to [ranks * n, ...]. The other arguments and the errors are those of
    `check_all_reduce`.
    """
    __tracebackhide__ = True
    check = _Check(fn, world_size, **options)
    check.run_on_terms(SHAPES, lambda x: _replicated(world_size, np.concatenate(x)))


def _matmul_operands(
    check: _Check, shape: Shape, dtype: str
) -> Iterator[tuple[str, np.ndarray, np.ndarray, np.ndarray]]:
    """Yield a label, `a`, `b` and `a @ b`, each array with the rank as its first axis.

    Every dot product is exact in fp32, so the order of its sum does not matter.
    """
    generator = np.random.default_rng(0)
    ranks = check.world_size
    width = shape[-1]
    shuffle = generator.permutation(width)
    permutation_matrix = np.eye(width, dtype=dtype)[:, shuffle]
    for what, a in check.terms(shape, dtype, finite=True):
        yield what, a, _replicated(ranks, permutation_matrix), a[..., shuffle]

    a = generator.integers(-16, 17, (ranks, *shape)).astype(np.float32)
    b = generator.integers(-16, 17, (ranks, width, width)).astype(np.float32)
    products = np.stack(list(map(np.matmul, a, b)))
    yield "whole numbers", a.astype(dtype), b.astype(dtype), products.astype(dtype)


def check_all_gather_matmul(fn: Function, world_size: int = 4, **options: Unpack[CheckOptions]) -> None:
    """Check a fused all-gather and matmul, bit for bit, on inputs whose dot products are exact in fp32.

    `fn(a, b, group)` maps this rank's rows [T/r, ..., K] and a matrix [K, K] to [T, ..., K]. The other arguments and
    the errors are those of `check_all_reduce`.
    """
    __tracebackhide__ = True
    check = _Check(fn, world_size, **options)

    def cases(shape: Shape, dtype: str) -> Iterator[Case]:
        for what, a, b, _ in _matmul_operands(check, shape, dtype):
            whole = np.concatenate(a).astype(np.float32)
            yield Case(what, [a, b], [np.stack([whole @ rank_b.astype(np.float32) for rank_b in b]).astype(dtype)])

    check.run([(rows, 64) for rows in (1, 8, 33, 257)], cases)


def check_matmul_reduce_scatter(
    fn: Function, world_size: int = 4, order: str | Order = "rank", **options: Unpack[CheckOptions]
) -> None:
    """Check a fused matmul and reduce-scatter against the JAX reference, bit for bit.

    `fn(a, b, group)` maps [T, ..., K] and [K, K] to this rank's [T/r, ..., K] of the sum. Each rank's product must be
    rounded to the dtype before it is summed. The other arguments and the errors are those of `check_all_reduce`.
    """
    __tracebackhide__ = True
    check = _Check(fn, world_size, **options)
    order = as_order(order)

    def cases(shape: Shape, dtype: str) -> Iterator[Case]:
        for what, a, b, products in _matmul_operands(check, shape, dtype):
            yield Case(what, [a, b], [np.asarray(_reference().reduce_scatter(products, order=order))])

    check.run(_divisible_shapes(world_size)[1:], cases)


def check_all_reduce_norm(
    fn: Function,
    world_size: int = 4,
    order: str | Order = "rank",
    *,
    eps: float = EPS,
    exact: bool = False,
    **options: Unpack[CheckOptions],
) -> None:
    """Check a fused all-reduce, residual add and RMSNorm against the JAX reference.

    The new residual is compared bit for bit. The norm sums in an order of its own, so by default it only has to lie
    within an error bound.

    Args:
        fn: `fn(x, residual, weight, group)` adds the sum of `x` [T, D] over the ranks to `residual` [T, D]. It returns
            the RMSNorm of that new residual with `weight` [D], and the new residual.
        world_size: The number of ranks, at most 16.
        order: The order in which `fn` should add the ranks' terms, or its name.
        eps: The norm's epsilon.
        exact: Compare the norm's bits too.
        **options: See `CheckOptions`.

    Raises:
        AssertionError: `fn` gives a wrong result, raises or times out. The message names the smallest failing case.
        InputError: An argument is invalid.
    """
    __tracebackhide__ = True
    check = _Check(fn, world_size, **options)
    order = as_order(order)

    def cases(shape: Shape, dtype: str) -> Iterator[Case]:
        residual = probes.gaussian(shape, dtype, seed=1)
        weight = probes.gaussian(shape[-1:], dtype, seed=2)
        for what, x in check.terms(shape, dtype, finite=True):
            total = _reference().all_reduce(x, order=order)
            expected = _reference().add_norm(total, residual, weight, eps=eps)
            inputs = [x, _replicated(world_size, residual), _replicated(world_size, weight)]
            bounds = (0 if exact else op_bound(dtype, shape[-1], roundings=2), 0)
            yield Case(what, inputs, [_replicated(world_size, y) for y in expected], bounds)

    check.run([(1, 64), (5, 64), (257, 1024)], cases)
