"""The convolution and the recurrence of the gated delta layer in plain float64, as they are defined."""

from typing import Any

import numpy as np
from jax import lax

from samesum.jax_reference.arrays import xp
from samesum.jax_reference.staging import is_staging


def silu(x: Any) -> Any:
    """Return x times its sigmoid, which is written with tanh so that it cannot overflow."""
    return x / 2 * (1 + xp.tanh(x / 2))


def plain_convolution(x: Any, taps: Any, positions: np.ndarray) -> Any:
    """Convolve each channel of x [T C] with its taps [C width]. No row reads one before its sequence's position 0."""
    delays = range(taps.shape[1])
    return sum(taps[:, -1 - delay] * xp.roll(x, delay, axis=0) * (positions >= delay)[:, None] for delay in delays)


def _take_token(state: Any, token: tuple[Any, ...]) -> tuple[Any, Any]:
    """Return the state [heads K V] after one token, and the token's result [heads V]."""
    q, k, v, beta, decay = token
    state = decay[:, None, None] * state
    correction = beta[:, None] * (v - xp.einsum("hkv,hk->hv", state, k))
    state = state + k[:, :, None] * correction[:, None]
    return state, xp.einsum("hkv,hk->hv", state, q)


def plain_rule(q: Any, k: Any, v: Any, beta: Any, decay: Any, positions: np.ndarray) -> Any:
    """Normalise q and k [T key_heads K], and run the gated delta rule over v [T heads V] -> [T heads V]."""

    def unit_by_value_head(x: Any) -> Any:
        unit = x / xp.sqrt((x * x).sum(axis=2, keepdims=True) + 1e-6)
        return unit.repeat(v.shape[1] // x.shape[1], axis=1)

    key_size = k.shape[2]
    decay = decay * (positions > 0)[:, None]  # a new sequence forgets the one before it
    tokens = (unit_by_value_head(q) * key_size**-0.5, unit_by_value_head(k), v, beta, decay)
    state = xp.zeros((v.shape[1], key_size, v.shape[2]))
    if is_staging():
        return lax.scan(_take_token, state, tokens)[1]
    results = []
    for token in zip(*tokens, strict=True):
        state, result = _take_token(state, token)
        results.append(result)
    return np.stack(results)
