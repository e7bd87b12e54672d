"""Chooses where the bits of an arithmetic are computed on this machine."""

from dataclasses import replace

from samesum.core.errors import InputError
from samesum.core.numerics.arithmetics import ARITHMETICS, BY_CAPABILITY, EXACT
from samesum.options import Options, default_device


def _arithmetic_of_gpu() -> str:
    """Name the arithmetic of this machine's GPU, as an origin does."""
    import torch

    capability = torch.cuda.get_device_capability()
    return BY_CAPABILITY.get(capability, str(capability))


def runner_for(arithmetic: str, options: Options) -> Options:
    """Return the options with a backend and a device that have this arithmetic.

    That is the PyTorch path where it can be: on the CPU for `exact`, or on a GPU of the same kind, unless the options
    ask for the CPU. Otherwise it is the JAX reference.
    """
    if options.backend == "transformers":
        raise InputError("transformers has other bits, so it cannot verify; use --backend torch or jax")
    if options.backend == "torch":
        if arithmetic == EXACT:
            return replace(options, device="cpu", arithmetic=None)
        if options.device != "cpu" and default_device() == "cuda" and _arithmetic_of_gpu() == arithmetic:
            return replace(options, device="cuda", arithmetic=None)
    if arithmetic not in ARITHMETICS:
        raise InputError(f"JAX cannot predict the arithmetic {arithmetic!r:.40}; verify on a card of that kind")
    return replace(options, backend="jax", device="cpu", arithmetic=arithmetic)
