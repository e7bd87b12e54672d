"""The bits versions. They differ only in attention in 16 bits."""

import os
from typing import Any

from samesum.core.errors import InputError, whole_number
from samesum.core.numerics.constants import BITS_VERSION

VARIABLE = "SAMESUM_BITS_VERSION"

# Attention's 2^x. With the instruction, the scale joins the subtraction of the largest score in one FMA, and the
# result is multiplied by the reciprocal of the weights' sum.
SEXTIC, CUBIC, INSTRUCTION = "sextic", "cubic", "instruction"


def chosen_version(given: Any = None) -> int:
    """Return the bits version to use: the one that is `given`, or else the environment's, or else the newest."""
    name = "the bits version"
    known = range(1, BITS_VERSION + 1)
    if given is None:
        name = VARIABLE
        text = os.environ.get(VARIABLE, "").strip() or str(BITS_VERSION)
        given = int(text) if text in map(str, known) else text
    if whole_number(given) not in known:
        raise InputError(f"{name} is {given!r:.40}; use {' or '.join(map(str, known))}")
    return int(given)


def softmax_power(dtype: str, version: int) -> str:
    """Return how attention computes 2^x in this dtype and bits version."""
    if dtype == "float32":
        return SEXTIC
    return CUBIC if version == 1 else INSTRUCTION
