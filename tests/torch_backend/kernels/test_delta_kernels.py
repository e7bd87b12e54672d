"""The gated delta layer's kernels compile, and Triton's interpreter gets the CPU forms' bits from them."""

import re
import subprocess
import sys
from itertools import accumulate
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from samesum.torch_backend.kernels.lora_shrink import lora_shrink
from tests import sm90
from tests.delta_launches import REAL, launch_delta


@pytest.mark.large
@pytest.mark.parametrize("case", ["steps", "tree", "regrouping", "wide-steps", "wide-tree", "long"])
def test_the_interpreter_gets_the_bits_of_the_cpu_forms(case):
    program = [sys.executable, "-m", "tests.torch_backend.kernels.interpret_delta", case]
    subprocess.run(program, cwd=Path(__file__).parents[3], check=True, timeout=900)


def compiled_kernels(architecture, head_arguments, dtype):
    with sm90.compiling(architecture) as kernels:
        projected = launch_delta(head_arguments, dtype, rows=300)
        part_widths = [width // 8 for width in (2048, 2048, 4096, 4096, 32, 32) for _ in range(8)]
        if (architecture, head_arguments) == (90, REAL):  # An adapter's dh has a chain for each leaf of each part.
            b_transposed = projected[None, :16]
            lora_shrink(projected, b_transposed, torch.ones(1, 6), None, list(accumulate(part_widths, initial=0)))
    return kernels


@pytest.mark.large
@pytest.mark.parametrize(
    ("architecture", "head_arguments", "dtype"),
    [
        (90, REAL, torch.bfloat16),
        (90, ((1, 2, 2, 4), 3, 40, 24), torch.float32),
        (90, ((5, 6), 2, 8, 96), torch.float16),
        (80, REAL, torch.bfloat16),
    ],
)
def test_the_kernels_compile_without_spills_and_with_an_element_for_each_thread(architecture, head_arguments, dtype):
    kernels = compiled_kernels(architecture, head_arguments, dtype)
    assert {kernel.name for kernel in kernels if sm90.resources(kernel)[1]} == set()
    scans = [kernel for kernel in kernels if kernel.name.startswith("_scan")]
    assert {kernel.name for kernel in scans} == {"_scan", "_scan_columns_back", "_scan_rows"}
    for kernel in scans:
        # The exchanges are written in PTX, and are right only if element i belongs to thread i.
        code = kernel.asm["ttgir"]
        [layout] = set(re.findall(r"shfl\.sync.*-> tensor<\d+xf32, (#\w+)>", code))
        assert f"{layout} = #ttg.blocked<{{sizePerThread = [1], threadsPerWarp = [32], warpsPerCTA" in code
