"""Runs each protocol and fused op on inputs whose result the JAX reference predicts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from samesum.core.numerics.compare import compare_bits
from samesum.core.numerics.fp8 import E4M3, TOKEN
from samesum.core.settings.protocols import PROTOCOLS, Tuning
from samesum.testing.probes import gaussian
from samesum.torch_backend import Group
from samesum.torch_backend.arrays import to_numpy, to_torch

DTYPE = "bfloat16"
WIDTH = 4096  # of a row that is summed or gathered
DEPTH, COLUMNS = 128, 2048  # the shape of a matmul's weight
OWN_ROWS = 128  # with so many columns, enough for the matmuls to take the kernel for Hopper
STRIDE = 61  # between the columns of a product that the reference computes, which is slow
TREE = {"order": "pairwise-narrow"}
CALLS = 3  # back to back and on other inputs, so that a value left from the call before would show


class Probe(NamedTuple):
    """One test of a collective.

    `op` names a method of `Group` and a function of the reference. Its arguments are `per_rank`, which differ between
    the ranks, and then `shared`, which are the same on all.
    """

    what: str
    op: str
    per_rank: Sequence[tuple[tuple[int, ...], str]]  # the shape and dtype of what each rank has one of
    shared: Sequence[tuple[int, ...]]
    options: Mapping[str, Any]
    transport: str | None = None
    substitute: Callable[..., Any] | None = None  # takes the group first, and must give what `op` does
    tuning: Tuning = Tuning()

    @property
    def multiplies(self) -> bool:
        return "matmul" in self.op

    def inputs(self, ranks: int, call: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Return the random inputs of one call: those per rank, as [ranks, ...], and the shared ones."""
        per_rank = [gaussian((ranks, *shape), dtype, 10 * call + i) for i, (shape, dtype) in enumerate(self.per_rank)]
        return per_rank, [gaussian(shape, DTYPE, 10 * call + 5 + i) for i, shape in enumerate(self.shared)]

    def on_rank(self, group: Group) -> list[list[np.ndarray]]:
        """Make the calls back to back on this rank, and return the outputs of each."""
        calls = []
        for call in range(CALLS):
            per_rank, shared = self.inputs(group.size, call)
            local = [array[group.rank] for array in per_rank]
            calls.append([to_torch(array, group.device) for array in (*local, *shared)])
        op = self.substitute or getattr(Group, self.op)
        with group.channel.tuned(self.tuning):
            results = [op(group, *arguments, **self.options) for arguments in calls]
        group.synchronize()
        return [[to_numpy(x[:, ::STRIDE] if self.multiplies else x) for x in _outputs(result)] for result in results]

    def mismatches(self, by_rank: list[list[list[np.ndarray]]], arithmetic: str) -> Iterator[str]:
        """Yield a description of each output of `on_rank`, on any rank, whose bits are not the reference's."""
        from samesum import jax_reference

        reference: Callable[..., Any] = getattr(jax_reference, self.op)
        options = {**self.options, **({"arithmetic": arithmetic} if self.multiplies else {})}
        is_by_rank = self.multiplies or self.op == "reduce_scatter"
        for call in range(CALLS):
            per_rank, shared = self.inputs(len(by_rank), call)
            if self.multiplies:
                per_rank[1::2] = [x[..., ::STRIDE] for x in per_rank[1::2]]  # the weight, and its scales
            expected = list(map(np.asarray, _outputs(reference(*per_rank, *shared, **options))))
            for rank, results in enumerate(by_rank):
                for actual, predicted in zip(results[call], expected, strict=True):
                    difference = compare_bits(actual, predicted[rank] if is_by_rank else predicted)
                    if difference.differing:
                        yield f"rank {rank}, call {call}: {difference}"


def _outputs(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _reduce_scatter_norm(group: Group, x: Tensor, residual: Tensor, weight: Tensor, order: str) -> tuple[Tensor, ...]:
    """Compute `all_reduce_norm` with the fused reduce-scatter and norm."""
    local_residual = residual.chunk(group.size)[group.rank]
    normed, sums = group.reduce_scatter_norm(x, local_residual, weight, order=order, gather=True)
    return normed, group.all_gather(sums)


def _norm_all_gather(group: Group, x: Tensor, residual: Tensor, weight: Tensor, order: str) -> tuple[Tensor, ...]:
    """Compute `all_reduce_norm` with a reduce-scatter, and then the fused norm and all-gather."""
    local_residual = residual.chunk(group.size)[group.rank]
    normed, sums = group.norm_all_gather(group.reduce_scatter(x, order=order), local_residual, weight)
    return normed, group.all_gather(sums)


def _matmul_operands(rows: int, *, scaled: bool) -> list[tuple[tuple[int, ...], str]]:
    """Return the shapes and dtypes of a matmul's operands. `scaled` ones are FP8, and their scales follow."""
    dtype = E4M3 if scaled else DTYPE
    operands: list[tuple[tuple[int, ...], str]] = [((rows, DEPTH), dtype), ((DEPTH, COLUMNS), dtype)]
    if scaled:
        operands += [((rows, 1), "float32"), ((1, COLUMNS), "float32")]
    return operands


def _all_reduce_probes(name: str, rows: int, transport: str, tuning: Tuning) -> Iterator[Probe]:
    """Yield the probes of an all-reduce of `rows` rows, alone and fused with the norm."""
    terms = [((rows, WIDTH), DTYPE)]
    norm = [(rows, WIDTH), (WIDTH,)]
    for op, shared in (("all_reduce", []), ("all_reduce_norm", norm)):
        yield Probe(f"{op}, {name}", op, terms, shared, TREE, transport, tuning=tuning)


def probes(ranks: int) -> Iterator[Probe]:
    """Yield every probe for a group of `ranks`. Those with no `transport` take the fastest."""
    for rounds, rows in ((1, 2), (2, 16), (0, 80)):
        yield from _all_reduce_probes(PROTOCOLS[rounds], rows, "symmetric", Tuning.only(rounds))
    for transport in ("nccl", "gloo"):
        yield from _all_reduce_probes(transport, 2, transport, Tuning())
    terms = [((2 * ranks, WIDTH), DTYPE)]
    norm = [(2 * ranks, WIDTH), (WIDTH,)]
    yield Probe("reduce_scatter_norm", "all_reduce_norm", terms, norm, TREE, substitute=_reduce_scatter_norm)
    yield Probe("norm_all_gather", "all_reduce_norm", terms, norm, TREE, substitute=_norm_all_gather)
    other_probes: list[tuple[str, Any, Any, Any]] = [
        ("reduce_scatter", terms, [], TREE),
        ("all_gather", terms, [], {}),
        ("all_gather_matmul", _matmul_operands(OWN_ROWS, scaled=False), [], {}),
        ("matmul_reduce_scatter", _matmul_operands(ranks * OWN_ROWS, scaled=False), [], TREE),
        ("all_reduce_norm_quantize", terms, norm, TREE | {"scheme": TOKEN}),
        ("all_gather_scaled_matmul", _matmul_operands(OWN_ROWS, scaled=True), [], {"scheme": TOKEN}),
        ("scaled_matmul_reduce_scatter", _matmul_operands(ranks * OWN_ROWS, scaled=True), [], TREE | {"scheme": TOKEN}),
    ]
    yield from (Probe(op, op, *arguments) for op, *arguments in other_probes)
