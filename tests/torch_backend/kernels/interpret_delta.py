"""Runs the gated delta layer's kernels in Triton's interpreter, in fp32, and compares them with the CPU forms.

Triton chooses its interpreter as it is imported, so this is a program of its own. It takes the name of a case.
"""

import os
import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from samesum.core.training.prefix_tree import PrefixTree
from samesum.testing import assert_same_bits
from samesum.torch_backend.kernels import chaining, launcher
from samesum.torch_backend.kernels.backward.matmul import gather_columns
from samesum.torch_backend.kernels.delta import backward, convolution, gated_norm, lanes, rule
from samesum.torch_backend.ops import delta, functions
from samesum.torch_backend.ops.matmuls.regrouping import regroup_columns
from tests import delta_layers


def true_fma(builder, *operands):
    """Stand in for the interpreter's FMA, which rounds twice."""
    a, b, c = (torch.from_numpy(np.array(operand.data)) for operand in operands)
    return interpreter.TensorHandle(functions.fma(a, b, c).numpy(), operands[2].dtype.scalar)


@contextmanager
def interpreted(line_count):
    """Make the ops run their kernels on CPU tensors. What a kernel does not write stays NaN."""
    norm = delta.gated_norm
    replacements = [
        (launcher, "run", lambda kernel, grid, *arguments, **options: kernel[grid](*arguments)),
        (chaining, "early", dict),
        (interpreter.InterpreterBuilder, "create_fma", true_fma),
        (tl.constexpr, "__len__", lambda constant: len(constant.value)),
        (lanes, "line_counts", lambda lines: (line_count,)),
        (delta.rule, "on_cpu", rule.scan),
        (delta.convolution, "on_cpu", convolution.convolve),
        (norm, "on_cpu", gated_norm.gated_norm),
        (delta.backward, "on_cpu", backward.backward),
        (delta_layers.ops, "gated_norm", gated_norm.gated_norm),
        (delta_layers.ops, "delta_convolution", delta.convolution.taking_head_arguments(convolution.convolve)),
    ]
    torch.use_deterministic_algorithms(True)  # which fills new tensors with NaN
    with ExitStack() as stack, np.errstate(all="ignore"):
        for owner, name, replacement in replacements:
            stack.enter_context(mock.patch.object(owner, name, replacement, create=owner is tl.constexpr))
        yield


def check_steps(line_count, *head_arguments):
    layer = delta_layers.random_layer(*head_arguments, torch.float32)
    first, second = (delta_layers.normal((9, layer.sizes.width), torch.float32, seed) for seed in (5, 6))
    expected = delta_layers.expected_in_steps(layer, first, second)
    with interpreted(line_count):
        assert_same_bits(delta_layers.in_steps(layer, first, second), expected)


def check_tree(line_count, tree, *head_arguments):
    layer = delta_layers.random_layer(*head_arguments, torch.float32)
    projected = delta_layers.normal((sum(tree.lengths), layer.sizes.width), torch.float32, seed=5)
    expected = delta_layers.on_tree(layer, projected, tree)
    with interpreted(line_count):
        for name, values in delta_layers.on_tree(layer, projected, tree).items():
            assert_same_bits(values, expected[name], what=name)


def check_regrouping():
    x = delta_layers.normal((70, 100), torch.float32, seed=0)
    cuts = [0, 30, 30, 65, 66, 70, 90, 99, 100]
    sources = regroup_columns(torch.arange(1.0, 101.0)[None], cuts, 2)[0].int() - 1
    with interpreted(4):
        assert_same_bits(gather_columns(x, sources), regroup_columns(x, cuts, 2))


# The kernels need no fork to lie at a multiple of 64, and the interpreter is slow.
SHORT_NESTED = PrefixTree(lengths=(10, 4, 4, 2, 1, 3), starts=(0, 8, 4, 8, 4, 0))
CASES = {
    "steps": lambda: check_steps(4, (1, 3), 2, 8, 8),
    "tree": lambda: check_tree(2, SHORT_NESTED, (0, 2), 2, 8, 8),
    "regrouping": check_regrouping,
    "wide-steps": lambda: check_steps(2, (1, 4), 2, 128, 72),
    "wide-tree": lambda: check_tree(4, SHORT_NESTED, (1, 2, 2, 4), 3, 40, 56),
    "long": lambda: check_tree(2, PrefixTree.unshared([270]), (0, 1), 1, 32, 32),
}

if __name__ == "__main__":
    CASES[sys.argv[1]]()
