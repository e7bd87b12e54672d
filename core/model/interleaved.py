"""All experts in one tensor with their gate and up outputs in turn, as gpt-oss saves them. In floats or in MXFP4."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from samesum.core.errors import InputError
from samesum.core.model import mxfp4
from samesum.core.model.storage import Stored, require_tensor
from samesum.core.model.tensors import Shape


def _take(found: dict[str, Stored], name: str, shape: Shape, *, of_bytes: bool = False) -> Stored:
    require_tensor(found, name, shape, of_bytes=of_bytes)
    return found.pop(name)


def _alternating(whole: Stored, parts: int, axis: int) -> list[Stored]:
    """By expert, and within each by part. A part has every `parts`-th entry along `axis`, which becomes its first."""
    strides = [math.prod(whole.shape[later + 1 :]) for later in range(len(whole.shape))]
    others = [other for other in range(1, len(whole.shape)) if other != axis]
    shape = (whole.shape[axis] // parts, *(whole.shape[other] for other in others))
    steps = (parts * strides[axis], *(strides[other] for other in others))
    firsts = (expert * strides[0] + part * strides[axis] for expert in range(whole.shape[0]) for part in range(parts))
    return [whole.part(first, shape, steps) for first in firsts]


def take_interleaved(
    found: dict[str, Stored], name: str, projections: Sequence[str], experts: int, shape: Shape
) -> Iterator[dict[str, Stored]]:
    """Takes `name` and its bias out of `found`. They hold the `projections`, whose weights have this `shape`."""
    parts = len(projections) // experts
    outputs, inputs = parts * shape[0], shape[1]

    def named(kind: str, views: Sequence[Stored]) -> dict[str, Stored]:
        return {f"{projection}.{kind}": view for projection, view in zip(projections, views, strict=True)}

    if name in found:
        yield named("weight", _alternating(_take(found, name, (experts, inputs, outputs)), parts, 2))
    if f"{name}_bias" in found:
        yield named("bias", _alternating(_take(found, f"{name}_bias", (experts, outputs)), parts, 1))
    if f"{name}_blocks" in found:
        if inputs % mxfp4.BLOCK:
            raise InputError(f"tensor {name}_blocks is in MXFP4, but {inputs} inputs are no multiple of {mxfp4.BLOCK}")
        by_block = (experts, outputs, inputs // mxfp4.BLOCK)
        blocks = _take(found, f"{name}_blocks", (*by_block, mxfp4.BLOCK // 2), of_bytes=True)
        exponents = _take(found, f"{name}_scales", by_block, of_bytes=True)
        pairs = zip(_alternating(blocks, parts, 1), _alternating(exponents, parts, 1), strict=True)
        like = blocks._replace(dtype="F32", shape=shape)
        yield named("weight", [like._replace(expanded=partial(mxfp4.expanded, *pair)) for pair in pairs])
