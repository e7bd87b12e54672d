"""MXFP4, of the OCP Microscaling formats: blocks of 32 four-bit floats that share a power of two."""

import numpy as np

from samesum.core.model.storage import Stored

BLOCK = 32
_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_VALUES = np.concatenate([_MAGNITUDES, -_MAGNITUDES])
_PAIRS = np.stack([np.tile(_VALUES, 16), np.repeat(_VALUES, 16)], axis=1)  # by byte: the low half comes first


def expanded(blocks: Stored, exponents: Stored) -> np.ndarray:
    """Decode bytes [N K/32 16] and their blocks' exponents [N K/32] into float32 [N K]."""
    powers = exponents.mapped().astype(np.int32)[:, :, None, None] - 127
    return np.ldexp(_PAIRS[blocks.mapped()], powers).reshape(len(powers), -1)
