"""Compiles what a launcher would launch, for Hopper or another card, on a machine with no GPU."""

import os
import subprocess
import tempfile
from contextlib import contextmanager
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas

from samesum.core.cards import Card
from samesum.torch_backend.kernels import device, launcher, tiles
from samesum.torch_backend.kernels.collectives.workspace import Buffer, Workspace
from samesum.torch_backend.kernels.compiler_options import compiler_options

CARDS = {
    80: Card("A100", 80),
    89: Card("L40S", 89),
    90: Card("H100", 90),
    100: Card("B200", 100),
    120: Card("RTX 5090", 120),
}
SMS = {80: 108, 89: 142, 90: 132, 100: 148, 120: 170}


class Driver:
    """Stands in for Triton's driver, which tells the compiler its target."""

    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)

    def get_current_device(self):
        return f"sm{self.architecture}"

    def get_current_stream(self, device):
        return 0


@contextmanager
def choosing_for(architecture):
    """Make the launchers choose the kernels and tiles that they would on a card of this architecture."""
    with (
        mock.patch.object(device, "card", lambda: CARDS[architecture]),
        mock.patch.object(tiles, "count_sms", lambda: SMS[architecture]),
    ):
        try:
            yield
        finally:
            tiles.specialised_tile.cache_clear()  # it has remembered choices for that number of SMs


@contextmanager
def compiling(architecture=90):
    """Yields the list of compiled kernels. Launchers can be called with CPU tensors."""
    kernels = []

    def compile_only(kernel, grid, *args, variant=None, **options):
        for argument in args:
            if type(argument).__name__ == "TensorDescriptor":
                argument.__post_init__()  # Triton's checks, which `kernels.descriptors` leaves out
        kernels.append(kernel.run(*args, grid=grid, warmup=True, **compiler_options(), **options))
        assert kernels[-1].metadata.shared <= CARDS[architecture].shared_memory, (kernel, options)

    with (
        mock.patch.object(triton.runtime.driver, "_active", Driver(architecture)),
        mock.patch.object(launcher, "run", compile_only),
        choosing_for(architecture),
    ):
        yield kernels


def workspace(ranks, rank=1, stage_bytes=1 << 20):
    def allocate(size):
        return Buffer([torch.empty(size, dtype=torch.uint8) for _ in range(ranks)])

    return Workspace(allocate, rank, ranks, 132 // ranks, stage_bytes)


def cuobjdump(kernel, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True)


def resources(kernel):
    """Registers a thread and bytes of stack, which are spills."""
    text = cuobjdump(kernel, "-res-usage")
    fields = dict(word.split(":") for word in text.split() if word.startswith(("REG:", "STACK:")))
    return int(fields["REG"]), int(fields["STACK"])


def serialises_wgmma(kernel):
    """ptxas then waits after every instruction, which costs about a fifth of the speed."""
    with tempfile.NamedTemporaryFile("w", suffix=".ptx") as file:
        file.write(kernel.asm["ptx"])
        file.flush()
        command = [get_ptxas(90).path, "-v", "--gpu-name=sm_90a", file.name, "-o", os.devnull]
        return "serialized" in subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
