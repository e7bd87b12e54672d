"""Experts as gpt-oss saves them: all in one tensor of floats or MXFP4, with gate and up outputs alternating."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from samesum.core.errors import InputError
from samesum.core.model import mxfp4
from samesum.core.model.storage import Stored, require_tensor
from samesum.core.model.tensors import Shape


def _take(tensors: dict[str, Stored], name: str, shape: Shape, *, holds_bytes: bool = False) -> Stored:
    """Check a tensor, remove it from `tensors`, and return it."""
    require_tensor(tensors, name, shape, holds_bytes=holds_bytes)
    return tensors.pop(name)


def _alternating(whole: Stored, parts: int, axis: int) -> list[Stored]:
    """Return a view of each part of each expert, ordered by expert and then by part.

    A part has every `parts`-th entry along `axis`, which becomes the view's first axis.
    """
    strides = [math.prod(whole.shape[later + 1 :]) for later in range(len(whole.shape))]
    other_axes = [other for other in range(1, len(whole.shape)) if other != axis]
    shape = (whole.shape[axis] // parts, *(whole.shape[other] for other in other_axes))
    view_strides = (parts * strides[axis], *(strides[other] for other in other_axes))
    starts = (expert * strides[0] + part * strides[axis] for expert in range(whole.shape[0]) for part in range(parts))
    return [whole.part(start, shape, view_strides) for start in starts]


def interleaved(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Join one expert's weights [N K], or its biases [N], as they are saved: [K parts*N], or [parts*N]."""
    return np.stack([part.T for part in parts], axis=-1).reshape(*parts[0].shape[1:], -1)


def take_interleaved(
    tensors: dict[str, Stored], name: str, projections: Sequence[str], experts: int, shape: Shape
) -> Iterator[dict[str, Stored]]:
    """Remove the tensor `name` and its bias from `tensors`, and yield views of the `projections` that they hold.

    `shape` is the shape of one projection's weight.
    """
    parts = len(projections) // experts
    outputs, inputs = parts * shape[0], shape[1]

    def named(kind: str, views: Sequence[Stored]) -> dict[str, Stored]:
        return {f"{projection}.{kind}": view for projection, view in zip(projections, views, strict=True)}

    if name in tensors:
        yield named("weight", _alternating(_take(tensors, name, (experts, inputs, outputs)), parts, 2))
    if f"{name}_bias" in tensors:
        yield named("bias", _alternating(_take(tensors, f"{name}_bias", (experts, outputs)), parts, 1))
    if f"{name}_blocks" in tensors:
        if inputs % mxfp4.BLOCK:
            raise InputError(f"tensor {name}_blocks is in MXFP4, but {inputs} inputs are no multiple of {mxfp4.BLOCK}")
        by_block = (experts, outputs, inputs // mxfp4.BLOCK)
        blocks = _take(tensors, f"{name}_blocks", (*by_block, mxfp4.BLOCK // 2), holds_bytes=True)
        exponents = _take(tensors, f"{name}_scales", by_block, holds_bytes=True)
        pairs = zip(_alternating(blocks, parts, 1), _alternating(exponents, parts, 1), strict=True)
        template = blocks._replace(dtype="F32", shape=shape)
        yield named("weight", [template._replace(expanded=partial(mxfp4.expanded, *pair)) for pair in pairs])
