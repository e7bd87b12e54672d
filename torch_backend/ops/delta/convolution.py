"""The first step of the gated delta layer: the convolution with SiLU, the norms of q and k, and beta and the decay."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from samesum.core.model.spec.gated_delta import TAPS
from samesum.core.numerics.constants import delta_query_scale
from samesum.torch_backend.delta import CARRIED, Convolved, Sizes, heads_of
from samesum.torch_backend.ops.delta.steps import HEAD_ARGUMENTS, exp, inverse_length, log_decay, silu
from samesum.torch_backend.ops.functions import fma, sigmoid
from samesum.torch_backend.ops.library import define, triton_form


def carried_inputs(cache: Tensor, sizes: Sizes, dtype: torch.dtype) -> Tensor:
    """Return a view [slots 3 channels] of the convolution's last inputs in each slot, the oldest first."""
    return cache[:, sizes.matrices :].view(dtype).unflatten(1, (CARRIED, sizes.channels))


def windows_of(projected: Tensor, cache: Tensor | None, histories: Tensor, sizes: Sizes) -> list[Tensor]:
    """Return the fp32 inputs [T channels] of each tap, the oldest first."""
    x = projected[:, : sizes.channels]
    earlier_rows, origins = histories.long().unbind(1)
    windows = []
    for delay in reversed(range(TAPS)):
        is_inside = earlier_rows >= delay
        is_carried = ~is_inside & (origins >= 0)
        window = torch.where(is_inside[:, None], x.roll(delay, 0), 0)
        offsets = earlier_rows[is_carried] - delay
        if cache is None:
            window[is_carried] = x[origins[is_carried] + offsets]
        else:
            window[is_carried] = carried_inputs(cache, sizes, x.dtype)[origins[is_carried], CARRIED + offsets]
        windows.append(window.float())
    return windows


def tap_chain(windows: list[Tensor], taps: Tensor) -> Tensor:
    """Multiply each window [T channels] by its tap, and sum the products as one chain of FMAs from +0."""
    chain = torch.zeros_like(windows[0])
    for window, tap in zip(windows, taps.flatten(1).unbind(1), strict=True):
        chain = fma(window, tap, chain)
    return chain


def on_cpu(
    projected: Tensor,
    gates: Tensor | None,
    taps: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    cache: Tensor | None,
    histories: Tensor,
    sizes: Sizes,
) -> Convolved:
    """Compute `delta_convolution`."""
    if not sizes.heads:
        return Convolved.empty(projected, sizes)
    convolved = silu(tap_chain(windows_of(projected, cache, histories, sizes), taps)).to(projected.dtype)
    by_head = convolved[:, : sizes.values_column].float().unflatten(1, (2 * sizes.key_heads, sizes.key_size))
    unit = by_head * inverse_length(by_head)
    unit[:, : sizes.key_heads] *= delta_query_scale(sizes.key_size)
    b, a = (projected[:, sizes.beta_column :] if gates is None else gates).float().tensor_split(2, dim=1)
    rates = torch.stack([sigmoid(b), exp(log_decay(a, a_log, dt_bias))], dim=2)
    return Convolved(convolved, pad(unit, (0, sizes.padded_keys - sizes.key_size)), rates)


on_gpu = triton_form("delta.convolution", "convolve")


def taking_head_arguments(form: Any) -> Any:
    """Wrap a form whose last argument is `Sizes`, so that it takes the op's arguments."""

    def with_sizes(*arguments: Any) -> tuple[Tensor, ...]:
        *tensors, head_borders, heads_per_key, key_size, value_size = arguments
        return tuple(form(*tensors, heads_of(head_borders, heads_per_key, key_size, value_size).sizes))

    return with_sizes


# Gives what the recurrence reads. It reads the inputs before a sequence's first row from the cache, and leaves it to
# `delta_rule` to replace those. `gates` [T 2H] has b and a, if `projected` ends before them.
delta_convolution = define(
    "delta_convolution(Tensor projected, Tensor? gates, Tensor taps, Tensor a_log, Tensor dt_bias, Tensor cache, "
    f"Tensor histories, {HEAD_ARGUMENTS}) -> (Tensor convolved, Tensor unit, Tensor rates)",
    cpu=taking_head_arguments(on_cpu),
    cuda=taking_head_arguments(on_gpu),
    fake=taking_head_arguments(lambda projected, *others: Convolved.empty(projected, others[-1])),
)
