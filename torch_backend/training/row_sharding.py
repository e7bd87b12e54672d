"""How a pack's rows lie on the TP ranks between two matmuls: whole on each, or under SP, some blocks on each."""

from collections.abc import Sequence

import torch
from torch import Tensor

from samesum.core.numerics.constants import GRADIENT_ROWS
from samesum.core.numerics.formats import ceil_div
from samesum.core.settings.pass_ranges import ASYNC_TP, SP
from samesum.torch_backend import ops
from samesum.torch_backend.arrays import table_on
from samesum.torch_backend.nn import Layout
from samesum.torch_backend.ops.collectives.all_gather import own_part
from samesum.torch_backend.ops.collectives.shapes import resized_rows
from samesum.torch_backend.ops.matmuls.gradients import by_leaf, input_gradient, transposed
from samesum.torch_backend.ops.matmuls.projection import FORMS
from samesum.torch_backend.ops.rows.norm import norm_backward
from samesum.torch_backend.ops.rows.sum_rows import sum_rows

IN_LEAVES = "pairwise-narrow"


class RowSharding:
    """`own` rows are [T/r ...] under SP, where the pack is padded so that no block of a sum over rows is cut."""

    def __init__(self, layout: Layout, rows: int, passes: Sequence[str], order: str) -> None:
        self._layout, self._rows, self._ranks, self.order = layout, rows, layout.channel, order
        self._is_split, self._is_fused = SP in passes, ASYNC_TP in passes and layout.invariant
        self._blocks = ceil_div(rows, GRADIENT_ROWS * layout.size)
        self._form = FORMS["linear" if layout.invariant else "library_linear"]

    def _padded(self, x: Tensor) -> Tensor:
        return resized_rows(x, self._blocks * GRADIENT_ROWS * self._layout.size, 0)

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, borders: Sequence[int]) -> Tensor:
        op, count = self._form
        return op(*(x, weight, bias, borders)[:count])

    def whole(self, own: Tensor) -> Tensor:
        return ops.all_gather(own, self._rows, self._ranks, 0) if self._is_split else own

    def own(self, whole: Tensor) -> Tensor:
        return own_part(whole, self._blocks * GRADIENT_ROWS, self._ranks, 0) if self._is_split else whole

    def summed(self, partial: Tensor, order: str) -> Tensor:
        """partial [T D] -> own"""
        if self._is_split:
            return ops.reduce_scatter(self._padded(partial), order, self._ranks, 0)
        return self._layout.all_reduce(partial, order)

    def gather_and_multiply(
        self, own: Tensor, weight: Tensor, bias: Tensor | None, keep: bool = False
    ) -> Sequence[Tensor]:
        """-> the product [T N], and if it is kept, the whole input"""
        borders = [0, weight.shape[1]]
        if self._is_fused:
            return ops.all_gather_matmul(own, weight, bias, borders, None, None, self._rows, self._ranks, 0, keep)
        return self._linear(whole := self.whole(own), weight, bias, borders), whole

    def multiply_and_sum(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, borders: Sequence[int], order: str
    ) -> Tensor:
        """[T K/r] -> own"""
        if self._is_fused:
            return ops.matmul_reduce_scatter(self._padded(x), weight, bias, borders, None, None, order, self._ranks, 0)
        return self.summed(self._linear(x, weight, bias, borders), order)

    def input_gradient(self, grad: Tensor, weight: Tensor, cuts: Sequence[int], leaves: int) -> Tensor:
        """Of `gather_and_multiply`: [T N/r] -> own"""
        if not self._is_fused:
            return self.summed(input_gradient(grad, [weight], cuts, leaves), IN_LEAVES)
        (grad, borders), (weight, _) = (by_leaf(x, cuts, leaves) for x in (grad, transposed([weight], 1, grad.dtype)))
        return self.multiply_and_sum(grad, weight, None, borders, IN_LEAVES)

    def norm_backward(
        self, grad: Tensor, x: Tensor, weight: Tensor, eps: float, passed: Tensor | None
    ) -> Sequence[Tensor]:
        """The weight's gradient is in fp32, and over all ranks' rows."""
        bounds = table_on(x.device, tuple(range(self._blocks + 1))) if self._is_split else None
        own, of_weight = norm_backward(grad, x, weight.float(), eps, passed, bounds)
        if self._is_split:
            blocks = ops.all_gather(of_weight.view(self._blocks, -1), None, self._ranks, 0)
            of_weight = sum_rows(blocks, None, 1, torch.float32)
        return own, of_weight
