"""Each protocol and fused op, on inputs whose result the reference gives."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from samesum.core.numerics.compare import compare_bits
from samesum.core.numerics.fp8 import E4M3, TOKEN
from samesum.core.settings.protocols import PROTOCOLS, Tuning
from samesum.testing.probes import gaussian
from samesum.torch_backend import Group
from samesum.torch_backend.arrays import to_numpy, to_torch

DTYPE, WIDTH, DEPTH, COLUMNS = "bfloat16", 4096, 128, 2048
OWN_ROWS = 128  # with so many columns, enough for the matmuls to take the kernel for Hopper
STRIDE = 61  # between the columns of a product that the reference computes, which is slow
TREE = {"order": "pairwise-narrow"}
CALLS = 3  # back to back and on other inputs, so that a value left from the call before would show


class Probe(NamedTuple):
    """`op` is a method of `Group` and a function of the reference. Its arguments are `own` and then `shared`."""

    what: str
    op: str
    own: Sequence[tuple[tuple[int, ...], str]]  # the shape and dtype of what each rank has one of
    shared: Sequence[tuple[int, ...]]
    options: Mapping[str, Any]
    transport: str | None = None
    in_its_place: Callable[..., Any] | None = None  # takes the group first, and must give what `op` does
    tuning: Tuning = Tuning()

    @property
    def multiplies(self) -> bool:
        return "matmul" in self.op

    def inputs(self, ranks: int, call: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
        own = [gaussian((ranks, *shape), dtype, 10 * call + i) for i, (shape, dtype) in enumerate(self.own)]
        return own, [gaussian(shape, DTYPE, 10 * call + 5 + i) for i, shape in enumerate(self.shared)]

    def on_rank(self, group: Group) -> list[list[np.ndarray]]:
        calls = []
        for own, shared in map(partial(self.inputs, group.size), range(CALLS)):
            calls.append([to_torch(x, group.device) for x in (*(each[group.rank] for each in own), *shared)])
        op = self.in_its_place or getattr(Group, self.op)
        with group.channel.tuned(self.tuning):
            results = [op(group, *arguments, **self.options) for arguments in calls]
        group.synchronize()
        return [[to_numpy(x[:, ::STRIDE] if self.multiplies else x) for x in _outputs(each)] for each in results]

    def mismatches(self, by_rank: list[list[list[np.ndarray]]], arithmetic: str) -> Iterator[str]:
        from samesum import jax_reference

        reference: Callable[..., Any] = getattr(jax_reference, self.op)
        options = {**self.options, **({"arithmetic": arithmetic} if self.multiplies else {})}
        is_by_rank = self.multiplies or self.op == "reduce_scatter"
        for call in range(CALLS):
            own, shared = self.inputs(len(by_rank), call)
            if self.multiplies:
                own[1::2] = [x[..., ::STRIDE] for x in own[1::2]]  # the weight, and its scales
            expected = list(map(np.asarray, _outputs(reference(*own, *shared, **options))))
            for rank, results in enumerate(by_rank):
                for found, right in zip(results[call], expected, strict=True):
                    if (difference := compare_bits(found, right[rank] if is_by_rank else right)).differing:
                        yield f"rank {rank}, call {call}: {difference}"


def _outputs(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _reduce_scatter_norm(group: Group, x: Tensor, residual: Tensor, weight: Tensor, order: str) -> tuple[Tensor, ...]:
    own = residual.chunk(group.size)[group.rank]
    normed, sums = group.reduce_scatter_norm(x, own, weight, order=order, gather=True)
    return normed, group.all_gather(sums)


def _norm_all_gather(group: Group, x: Tensor, residual: Tensor, weight: Tensor, order: str) -> tuple[Tensor, ...]:
    own = residual.chunk(group.size)[group.rank]
    normed, sums = group.norm_all_gather(group.reduce_scatter(x, order=order), own, weight)
    return normed, group.all_gather(sums)


def _factors(rows: int, *, scaled: bool) -> list[tuple[tuple[int, ...], str]]:
    scales = [((rows, 1), "float32"), ((1, COLUMNS), "float32")] if scaled else []
    return [*((shape, E4M3 if scaled else DTYPE) for shape in ((rows, DEPTH), (DEPTH, COLUMNS))), *scales]


def _sums(name: str, rows: int, transport: str, tuning: Tuning) -> Iterator[Probe]:
    terms, norm = [((rows, WIDTH), DTYPE)], [(rows, WIDTH), (WIDTH,)]
    for op, shared in (("all_reduce", []), ("all_reduce_norm", norm)):
        yield Probe(f"{op}, {name}", op, terms, shared, TREE, transport, tuning=tuning)


def probes(ranks: int) -> Iterator[Probe]:
    """Those with no `transport` take the fastest."""
    for rounds, rows in ((1, 2), (2, 16), (0, 80)):
        yield from _sums(PROTOCOLS[rounds], rows, "symmetric", Tuning.only(rounds))
    for transport in ("nccl", "gloo"):
        yield from _sums(transport, 2, transport, Tuning())
    terms, norm = [((2 * ranks, WIDTH), DTYPE)], [(2 * ranks, WIDTH), (WIDTH,)]
    yield Probe("reduce_scatter_norm", "all_reduce_norm", terms, norm, TREE, None, _reduce_scatter_norm)
    yield Probe("norm_all_gather", "all_reduce_norm", terms, norm, TREE, None, _norm_all_gather)
    rest: list[tuple[str, Any, Any, Any]] = [
        ("reduce_scatter", terms, [], TREE),
        ("all_gather", terms, [], {}),
        ("all_gather_matmul", _factors(OWN_ROWS, scaled=False), [], {}),
        ("matmul_reduce_scatter", _factors(ranks * OWN_ROWS, scaled=False), [], TREE),
        ("all_reduce_norm_quantize", terms, norm, TREE | {"scheme": TOKEN}),
        ("all_gather_scaled_matmul", _factors(OWN_ROWS, scaled=True), [], {"scheme": TOKEN}),
        ("scaled_matmul_reduce_scatter", _factors(ranks * OWN_ROWS, scaled=True), [], TREE | {"scheme": TOKEN}),
    ]
    yield from (Probe(op, op, *arguments) for op, *arguments in rest)
