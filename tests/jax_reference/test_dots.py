from fractions import Fraction
from pathlib import Path

import jax
import numpy as np
import pytest

from samesum import InputError
from samesum.experiments.tools.record_hardware import DOT_DTYPES, DOT_KINDS, dot_operand
from samesum.jax_reference import matmul
from samesum.jax_reference.dots import TENSOR_CORE_TILE
from samesum.testing import assert_same_bits
from tests.values import gaussian


@pytest.mark.parametrize("kind", DOT_KINDS)
@pytest.mark.parametrize("dtype", DOT_DTYPES)
def test_hopper_has_the_bits_recorded_on_an_h100(dtype, kind):
    a, b = (dot_operand(dtype, kind, side)[:32] for side in "ab")
    recorded = np.load(Path(__file__).parents[1] / "data/tensor_cores.npz")[f"{dtype}-{kind}"]
    assert_same_bits(matmul(a, b.T), recorded + np.float32(0))
    if kind == "gaussian":
        assert (matmul(a, b.T, arithmetic="exact") != recorded).mean() > 0.5


def test_hopper_cuts_small_products_that_exact_keeps():
    a, b = np.array([[2.0**13] + [2.0**-13] * 15], "bfloat16"), np.ones((16, 1), "bfloat16")
    assert matmul(a, b)[0, 0] == 2**13
    assert matmul(a, b, arithmetic="exact")[0, 0] == 2**13 + 2**-9


def test_a_column_has_the_same_bits_in_any_tile_and_inside_a_callers_jit():
    a, b = gaussian((3, 20), "bfloat16"), gaussian((20, 7), "bfloat16", 1)
    copies = TENSOR_CORE_TILE // 7 + 1
    assert_same_bits(matmul(a, np.tile(b, copies)), np.tile(jax.jit(matmul)(a, b), copies))


def test_an_fma_in_fp32_rounds_once():
    """The product is 2^-24 - 2^-70. In float64 the sum would become a tie, and then round up to even."""
    a, b = np.array([[1 + 2**-23, 1 + 2**-23]], "f"), np.array([[1], [2**-24 - 2**-47]], "f")
    assert matmul(a, b)[0, 0] == np.float32(1 + 2**-23)


def test_exact_is_the_rounded_sum_of_fractions():
    a, b = gaussian((3, 70), "bfloat16"), gaussian((70, 300), "bfloat16", 1)
    rational = np.vectorize(lambda x: Fraction(float(x)), otypes=[object])
    assert_same_bits(matmul(a, b, arithmetic="exact"), (rational(a) @ rational(b)).astype(np.float32))


@pytest.mark.parametrize(
    ("b", "arithmetic", "cause"),
    [
        (np.ones((4, 2), "f"), "hopper", r"\[2, 3\] by \[4, 2\]"),
        (np.ones((3, 2), "float16"), "hopper", "float32 by float16"),
        (np.ones((3, 2), "f"), "volta", "'volta'"),
    ],
)
def test_bad_arguments_are_refused(b, arithmetic, cause):
    with pytest.raises(InputError, match=cause):
        matmul(np.ones((2, 3), "f"), b, arithmetic=arithmetic)


@pytest.mark.parametrize(
    ("arithmetic", "extra"), [("ampere", 0), ("ada", 0), ("hopper", 2**-22), ("blackwell", 2**-22)]
)
def test_a_card_keeps_as_many_bits_below_the_largest_term_as_the_table_says(arithmetic, extra):
    """Each product is 2^-25 of the accumulator."""
    a, b = np.full((1, 8), 2.0**-25, "bfloat16"), np.ones((8, 1), "bfloat16")
    assert matmul(a, b, acc=np.ones((1, 1), "f"), arithmetic=arithmetic)[0, 0] == 1 + extra


@pytest.mark.parametrize(("arithmetic", "dtype", "group"), [("ampere", "float16", 8), ("ada", "float8_e4m3fn", 16)])
def test_a_small_term_is_cut_only_in_the_group_of_a_large_one(arithmetic, dtype, group):
    a = np.array([[256, -256] + [0] * (group - 2) + [2.0**-9]], dtype)
    b = np.array([[256]] * group + [[2.0**-9]], dtype)
    assert (matmul(a, b, arithmetic=arithmetic)[0, 0], matmul(a, b)[0, 0]) == (2.0**-18, 0)


@pytest.mark.parametrize("arithmetic", ["ampere", "hopper"])
def test_a_chain_goes_on_from_its_accumulator(arithmetic):
    a, b = gaussian((3, 48), "bfloat16"), gaussian((48, 5), "bfloat16", 1)
    first = matmul(a[:, :32], b[:32], arithmetic=arithmetic)
    assert_same_bits(matmul(a[:, 32:], b[32:], acc=first, arithmetic=arithmetic), matmul(a, b, arithmetic=arithmetic))
    assert_same_bits(matmul(a[:, :0], b[:0], acc=first, arithmetic=arithmetic), first)
    with pytest.raises(InputError, match=r"acc is bfloat16\[3, 5\]; give float32"):
        matmul(a, b, acc=first.astype("bfloat16"))


def test_a_card_without_a_row_for_fp8_is_refused():
    x = np.ones((2, 2), "float8_e4m3fn")
    with pytest.raises(InputError, match="'blackwell' has no float8_e4m3fn; use ada or hopper"):
        matmul(x, x, arithmetic="blackwell")
