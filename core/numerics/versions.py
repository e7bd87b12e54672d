"""The bits versions. They differ only in attention in 16 bits."""

import os
from typing import Any

from samesum.core.errors import InputError, whole_number
from samesum.core.numerics.constants import BITS_VERSION

VARIABLE = "SAMESUM_BITS_VERSION"

# The ways in which attention computes 2^x: by a polynomial of degree 6 or 3, or by the GPU's `ex2` instruction. With
# the instruction, the scale joins the subtraction of the largest score in one FMA, and the result is multiplied by the
# reciprocal of the weights' sum.
SEXTIC, CUBIC, INSTRUCTION = "sextic", "cubic", "instruction"


def chosen_version(requested: Any = None) -> int:
    """Return the bits version to use: the `requested` one, or else the environment's, or else the newest."""
    name = "the bits version"
    known = range(1, BITS_VERSION + 1)
    if requested is None:
        name = VARIABLE
        text = os.environ.get(VARIABLE, "").strip() or str(BITS_VERSION)
        requested = int(text) if text in map(str, known) else text
    if whole_number(requested) not in known:
        raise InputError(f"{name} is {requested!r:.40}; use {' or '.join(map(str, known))}")
    return int(requested)


def softmax_power(dtype: str, version: int) -> str:
    """Return how attention computes 2^x in this dtype and bits version."""
    if dtype == "float32":
        return SEXTIC
    return CUBIC if version == 1 else INSTRUCTION
