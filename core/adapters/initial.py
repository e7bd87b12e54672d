"""The values that a new adapter starts from. They depend on the seed and the matrix's name, and on no library."""

import hashlib
import math

import numpy as np

from samesum.core.adapters.names import LORA_B
from samesum.core.model.shapes import Shape

_RANDOM_BITS = 24  # for each element


def initial_matrix(seed: int, name: str, shape: Shape) -> np.ndarray:
    """Return the first float32 values of the whole A or B of this name.

    B is zero. A is [rank K], and uniform between -1 / sqrt(K) and 1 / sqrt(K), as in PEFT. Its bits come from
    SHAKE-128, which a standard fixes, and each step after that is exact or rounded as IEEE 754 says.
    """
    if name.endswith(LORA_B):
        return np.zeros(shape, np.float32)
    stream = hashlib.shake_128(f"{seed} {name}".encode()).digest(4 * math.prod(shape))
    integers = np.frombuffer(stream, "<u4") >> (32 - _RANDOM_BITS)
    uniform = (2.0 * integers + 1) / 2**_RANDOM_BITS - 1  # symmetric about 0
    return (uniform / math.sqrt(shape[1])).astype(np.float32).reshape(shape)
