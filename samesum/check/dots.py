"""Finds out whether a row of the table of arithmetics gives a device's dot products."""

from typing import NamedTuple

import numpy as np
import torch

from samesum.core.cards import Card
from samesum.core.numerics.arithmetics import BY_CAPABILITY, EXACT, TENSOR_CORES
from samesum.core.numerics.compare import compare_bits
from samesum.core.numerics.fp8 import E4M3, TOKEN
from samesum.core.settings.settings import Settings
from samesum.testing.probes import gaussian
from samesum.torch_backend import Group, Ranks, ops, scaled_matmul
from samesum.torch_backend.arrays import to_numpy, to_torch
from samesum.torch_backend.kernels.device import card_of

TOKENS = (3, 200)  # a card may take other instructions for a small tile
DEPTH, COLUMNS = 512, 64


class Device(NamedTuple):
    """A rank's kind of device."""

    name: str
    number: int  # how many such devices the node has
    arithmetic: str | None  # what the table lists for its compute capability
    card: Card | None = None  # for a GPU


def describe_device(group: Group) -> Device:
    if group.device.type == "cpu":
        return Device("CPU", 1, EXACT)
    arithmetic = BY_CAPABILITY.get(torch.cuda.get_device_capability())
    return Device(torch.cuda.get_device_name(), torch.cuda.device_count(), arithmetic, card_of())


def _matches(ranks: Ranks, dtype: str, arithmetic: str) -> bool:
    """Return whether a matmul on the device has the bits that JAX predicts with `arithmetic`."""
    from samesum import jax_reference

    x = gaussian((max(TOKENS), DEPTH), dtype)
    weight = gaussian((COLUMNS, DEPTH), dtype, seed=1)
    ones = np.ones((max(TOKENS), 1), np.float32)

    def products(group: Group) -> list[np.ndarray]:
        a, b, scale = (to_torch(array, group.device) for array in (x, weight, ones))
        if dtype != E4M3:
            return [to_numpy(ops.logits(a[:tokens], b)) for tokens in TOKENS]
        return [
            to_numpy(scaled_matmul(a[:n], b.T, scale[:n], scale[:1], scheme=TOKEN, dtype=torch.float32)) for n in TOKENS
        ]

    if dtype == E4M3:
        expected = jax_reference.scaled_matmul(
            x, weight.T, ones, ones[:1], scheme=TOKEN, dtype="float32", arithmetic=arithmetic
        )
    else:
        expected = jax_reference.matmul(x, weight.T, arithmetic=arithmetic)
    [results] = ranks.run(products, world_size=1)
    return not any(compare_bits(result, np.asarray(expected)[: len(result)]).differing for result in results)


def arithmetic_of(device: Device, ranks: Ranks, settings: Settings, *, in_fp8: bool) -> tuple[str, str]:
    """Return the arithmetic for JAX to use, and why it will not predict the device's bits, or "" if it will.

    The CPU's and Hopper's arithmetics are known to be right on their devices. Any other is tried on a matmul.
    """
    arithmetic = settings.predicted or device.arithmetic
    dtypes = (settings.dtype, E4M3) if in_fp8 else (settings.dtype,)
    if arithmetic == device.arithmetic and arithmetic in (EXACT, "hopper"):
        return str(arithmetic), ""
    if arithmetic is None or (in_fp8 and arithmetic != EXACT and E4M3 not in TENSOR_CORES[arithmetic]):
        return "hopper", f"the table of arithmetics has no row for {device.name}{' in FP8' if in_fp8 else ''}"
    if all(_matches(ranks, dtype, arithmetic) for dtype in dtypes):
        return arithmetic, ""
    return arithmetic, f"the dot products of {device.name} are not those of {arithmetic}"
