"""A digest of tensors that any layout can compute in parts, because it is a sum of integers and so has no order.

Each element gives the 64-bit word `key(name) + (position << 32) + bits`, where `position` is its index in the flattened
whole tensor. The digest is the sum of the mixed words, modulo 2^64. The mix is SplitMix64's, which maps no two words to
the same one, so a change of a single element always changes the digest. It is no cryptographic hash.
"""

import hashlib
from collections.abc import Iterable, Mapping

import numpy as np

MIX_SHIFTS = (30, 27, 31)
MIX_FACTORS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
_CHUNK = 1 << 15  # so many elements are mixed at a time, so that the temporaries stay in the cache


def word_at(name: str, position: int = 0) -> int:
    """Return the word that an element of the named tensor has at this position, before its bits are added."""
    key = int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little")
    return (key + (position << 32)) % 2**64


def total(parts: Iterable[int]) -> int:
    """Add up the digests of disjoint parts, such as those of the ranks."""
    return sum(parts) % 2**64


def _mixed_sum(words: np.ndarray) -> int:
    """Mix uint64 words in place, and return their sum modulo 2^64."""
    for shift, factor in zip(MIX_SHIFTS[:-1], MIX_FACTORS, strict=True):
        words ^= words >> np.uint64(shift)
        words *= np.uint64(factor)
    words ^= words >> np.uint64(MIX_SHIFTS[-1])
    return int(words.sum())


def digest_of_run(values: np.ndarray, first_word: int, *, first_column: int = 0, columns: int = 1, gap: int = 0) -> int:
    """Return the digest of consecutive elements of a flattened block of a tensor.

    Args:
        values: The elements [n], of up to 4 bytes each.
        first_word: The `word_at` the first one's position.
        first_column: Its column in the block.
        columns: The block's width.
        gap: How much wider the whole tensor is. If this is 0, the columns do not matter.
    """
    bits = values.view(f"u{values.itemsize}")
    sums = []
    for start in range(0, len(bits), _CHUNK):
        chunk = bits[start : start + _CHUNK]
        words = np.arange(start, start + len(chunk), dtype=np.uint64)
        if gap:
            words += (words + np.uint64(first_column)) // np.uint64(columns) * np.uint64(gap)
        words <<= np.uint64(32)
        words += np.uint64(first_word)
        words += chunk
        sums.append(_mixed_sum(words))
    return total(sums)


def digest_of_tensors(tensors: Mapping[str, np.ndarray]) -> int:
    """Return the digest of whole tensors, by name."""
    return total(digest_of_run(values.ravel(), word_at(name)) for name, values in tensors.items())
