"""Dummy weights. Any slice can be made alone, at the speed of a copy, and is the same on every machine."""

import zlib

import numpy as np

from samesum.core.model.spec.token_mixers.gated_delta import DECAY_RATES
from samesum.core.model.tensors import EMBEDDING, Shape
from samesum.core.numerics.constants import fp32
from samesum.core.numerics.formats import next_power_of_two

DUMMY_INPUT_SCALE = fp32(0.03)  # a static FP8 scale that suits these weights


def bell_curve(seed: int, name: str, count: int) -> np.ndarray:
    """Return `count` roughly normal numbers with mean 0 and variance 1.

    They are made from the generator's raw bits, because NumPy may change its distributions between versions.
    """
    raw = np.random.PCG64([seed, zlib.crc32(name.encode())]).random_raw(count)
    uniform = raw.view(np.uint16).reshape(count, 4) / 65535 - 0.5
    return (uniform[:, 0] + uniform[:, 1] + uniform[:, 2] + uniform[:, 3]) * np.sqrt(3)


def dummy_deviation(is_embedding: bool, columns: int) -> float:
    """Return the standard deviation of a dummy matrix. Except in the embedding, it keeps the size of the inputs."""
    return 0.25 if is_embedding else 1 / np.sqrt(columns)


def dummy_pool(seed: int, name: str, shape: Shape, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Return the pool of numbers for a matrix, and where each row starts in it. A row is a window of the pool."""
    rows, columns = shape
    offsets = next_power_of_two(4 * rows)
    scale = dummy_deviation(name == EMBEDDING, columns)
    pool = (scale * bell_curve(seed, name, offsets + columns)).astype(np.float32).astype(dtype)
    return pool, np.arange(rows) * 2654435761 % offsets


def dummy_tensor(seed: int, name: str, shape: Shape, dtype: np.dtype, index: tuple[slice, ...]) -> np.ndarray:
    """Return the slice `index` of a dummy vector, matrix, or convolution of [channels 1 taps]."""
    if len(shape) == 3:
        return dummy_tensor(seed, name, (shape[0], shape[2]), dtype, (slice(None),))[:, None][index]
    if name.endswith(DECAY_RATES):  # some heads forget within a few tokens, and some within hundreds
        return (1.5 * bell_curve(seed, name, shape[0]) - 3).astype(np.float32).astype(dtype)[index]
    if len(shape) == 1:
        values = 0.1 * bell_curve(seed, name, shape[0]) + (0 if name.endswith("bias") else 1)
        return values.astype(np.float32).astype(dtype)[index]
    pool, starts = dummy_pool(seed, name, shape, dtype)
    windows = np.lib.stride_tricks.sliding_window_view(pool, shape[1])
    return windows[:, *index[1:]][starts[index[0]]]
