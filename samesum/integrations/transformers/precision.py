"""Keeps FSDP2's `output_dtype` from changing a patched model's bits.

FSDP2 casts every floating-point tensor that a sharded module returns. Logprobs get past that cast as the real parts
of complex numbers. Hidden states that it has widened are narrowed again, and those that it has rounded are refused.
"""

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from samesum.core.errors import InputError
from samesum.core.numerics.formats import dtype_name


def is_sharded(module: nn.Module) -> bool:
    """Return whether FSDP2 has sharded this module, or any within it."""
    return any(isinstance(submodule, FSDPModule) for submodule in module.modules())


def hidden_from_casts(logprobs: Tensor) -> Tensor:
    """Return float32 logprobs as complex numbers. `.real` gives back their bits, and passes on their gradient's."""
    return torch.complex(logprobs, torch.zeros_like(logprobs))


class LayerDtype:
    """The dtype that the layers compute in during one forward pass. It is no dataclass, which FSDP2 would copy."""

    def __init__(self) -> None:
        self.dtype: torch.dtype | None = None  # each attention sets it to that of its input

    def restored(self, hidden_states: Tensor) -> Tensor:
        """Return a module's result in the dtype that it was computed in."""
        if self.dtype is None or hidden_states.dtype == self.dtype:
            return hidden_states
        if hidden_states.dtype != torch.float32:
            computed, returned = dtype_name(self.dtype), dtype_name(hidden_states.dtype)
            raise InputError(
                f"the layers compute in {computed}, and a module's result was rounded to {returned}, as by FSDP2's "
                "output_dtype; leave that unset, or make it the param_dtype"
            )
        return hidden_states.to(self.dtype)
