"""The compiler leaves a collective's sum in its order. This reads the order from the PTX, and needs no GPU."""

import re

import pytest
import torch

from samesum.core.numerics import trees
from samesum.torch_backend.kernels.collectives import staged
from tests import sm90

pytestmark = pytest.mark.slow
ELEMENTS_IN_A_THREAD = 8


def unordered(tree):
    """An add's two operands may swap."""
    return frozenset(map(unordered, tree)) if isinstance(tree, tuple) else tree


def last_sum(ptx, ranks):
    """Follow the kernel's last loads, which are each rank's terms in turn, to the tree of its last add."""
    values = {}
    loads_left = ptx.count("ld.global.b16")
    for line in ptx.splitlines():
        registers = re.findall(r"%rs?\d+", line)
        if "ld.global.b16" in line:
            loads_left -= 1
            values[registers[0]] = ranks - 1 - loads_left // ELEMENTS_IN_A_THREAD
        elif re.search(r"mov.b32\s+%r\d+, \{", line):
            values[registers[0]] = [values.get(half) for half in registers[1:]]
        elif re.search(r"mov.b32\s+\{%rs", line):
            values[registers[0]], values[registers[1]] = values[registers[2]]
        elif "cvt.f32.bf16" in line:
            values[registers[0]] = values[registers[1]]
        elif "add.rn.f32" in line:
            tree = values[registers[0]] = (values[registers[1]], values[registers[2]])
    return tree


@pytest.mark.parametrize(("ranks", "tree"), [(4, trees.fold(range(4))), (8, trees.rotation(8, 3))])
def test_a_chain_of_adds_is_not_reversed_in_rows_that_are_no_whole_vectors(ranks, tree):
    terms = torch.empty(ranks, 1000, dtype=torch.bfloat16)
    with sm90.compiling() as kernels:
        staged.reduce_scatter(terms, terms[0], trees.Sum(tree, narrow=False), sm90.workspace(ranks))
    assert unordered(last_sum(kernels[0].asm["ptx"], ranks)) == unordered(tree)
