"""RMSNorm, with the residual's add."""

from typing import Any

import torch
from torch import Tensor

from samesum.core.errors import InputError, require_positive, require_positive_number
from samesum.core.model.spec import MAX_WIDTH
from samesum.core.numerics.constants import fp32
from samesum.torch_backend import ops
from samesum.torch_backend.nn.layer import Layer
from samesum.torch_backend.nn.layout import Layout
from samesum.torch_backend.ops.checked.dense import require_shape


class RMSNorm(Layer):
    """An RMSNorm, which every rank holds whole. The passes rewrite it together with the all-reduce that it reads.

    With an `offset` it has no `weight` but `weight_plus_offset`, in float32, which nothing can mistake for a saved one.
    """

    def __init__(self, width: int, *, eps: float = 1e-5, offset: float = 0.0, layout: Layout | None = None) -> None:
        super().__init__(layout)
        self.width = require_positive("the width", width)
        self.eps = require_positive_number("eps", eps)
        if self.width > MAX_WIDTH:
            raise InputError(f"the width is {width}; the limit is {MAX_WIDTH}")
        self.offset = fp32(offset)
        if self.offset:
            self.weight_plus_offset = self.layout.parameter(self.width, dtype=torch.float32)
        else:
            self.weight = self.layout.parameter(self.width)

    @property
    def factors(self) -> Tensor:
        """The parameter that the normed rows are multiplied by."""
        return self.weight_plus_offset if self.offset else self.weight

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        """Return the norm of x [..., D]. With a residual, return the norm of x + residual, and that sum."""
        self._require_rows(x, self.width)
        if residual is None:
            return ops.norm(x, self.factors, self.eps)
        if self.layout.checked:
            require_shape("the residual", residual, tuple(x.shape), x)
        return ops.add_norm(x, residual, self.factors, self.eps)

    def extra_repr(self) -> str:
        return f"{self.width}, eps={self.eps}"
