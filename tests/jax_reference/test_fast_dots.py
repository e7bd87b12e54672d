"""The fast form of a tensor core's chains has the bits of the plain one."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from samesum.core.numerics.arithmetics import TENSOR_CORES
from samesum.core.numerics.formats import finfo
from samesum.jax_reference import dots, fast_dots, functional, ieee, matmul
from samesum.testing import assert_same_bits
from tests.values import gaussian

ROWS, DEPTH, COLUMNS = 24, 75, 301  # the depth ends in part of a group, and the last tile overlaps its neighbour
LARGE = pytest.mark.large


def operand(kind, rows, dtype, seed):
    """Return [rows DEPTH] values of one awkward kind."""
    rng = np.random.default_rng(seed)
    info = finfo(dtype)
    values = rng.standard_normal((rows, DEPTH))
    if kind == "spread":  # in the narrower formats, this reaches the subnormals
        values = np.sign(values) * rng.uniform(1, 1.7, values.shape)
        values *= 2.0 ** rng.integers(max(info.minexp - 3, -50), min(info.maxexp, 50), values.shape)
    elif kind == "cancelling":  # pairs of products cancel, and leave the small ones
        values[:, 1:-1:2] = values[:, :-1:2] * (-1) ** seed
        values[:, 4::7] *= 2.0**-8
    elif kind == "least":  # a cancelled sum falls below the least alignment, and must survive groups of zeros
        values = np.sign(values) * rng.uniform(1, 1.1, values.shape) * max(2.0**-50, float(info.smallest_normal))
        values[:, 2:] = 0
    elif kind == "largest significands":  # whose sum with the accumulator would overflow int32
        values = np.full_like(values, 2 - float(info.eps))
        values[:, :15] = 0
        values[:, 15] = 1.375
    elif kind == "sparse":
        values *= rng.random(values.shape) < 0.1
    elif kind == "any bits":
        values = values.astype(dtype)
        some = values[: rows // 4].view(f"uint{info.bits}")
        some[:] = rng.integers(0, 1 << info.bits, some.shape)
    return values.astype(dtype)


@pytest.mark.parametrize(
    ("arithmetic", "dtype", "form"),
    [
        ("hopper", "bfloat16", "rows"),
        ("hopper", "float8_e4m3fn", "transposed"),
        pytest.param("hopper", "bfloat16", "transposed", marks=LARGE),
        pytest.param("hopper", "bfloat16", "float64", marks=LARGE),
        pytest.param("hopper", "float16", "rows", marks=LARGE),
        pytest.param("hopper", "float8_e4m3fn", "rows", marks=LARGE),
        pytest.param("ampere", "bfloat16", "rows", marks=LARGE),
        pytest.param("ampere", "float16", "transposed", marks=LARGE),
        pytest.param("ada", "float8_e4m3fn", "rows", marks=LARGE),
    ],
)
def test_each_element_has_the_plain_forms_bits_or_is_marked_as_out_of_range(arithmetic, dtype, form, monkeypatch):
    monkeypatch.setattr(fast_dots, "_tile", lambda *_: 160)
    options = {"dtype": dtype, "transposed": form == "transposed"}
    fast = jax.jit(partial(fast_dots.product_in_range, core=TENSOR_CORES[arithmetic][dtype], **options))
    plain = jax.jit(partial(dots.plain_dot_with_weight, arithmetic=arithmetic, **options))
    zeros = np.zeros((ROWS, COLUMNS))
    any_acc = np.random.default_rng(2).integers(0, 1 << 32, zeros.shape, np.uint32).view(np.float32)

    for kind in ("gaussian", "spread", "cancelling", "least", "largest significands", "sparse", "any bits"):
        with ieee.float64_on_cpu(), np.errstate(invalid="ignore"):
            x = operand(kind, ROWS, dtype, 0).astype(np.float64)
            weight = operand(kind, COLUMNS, dtype, 1)
            weight = weight.astype(np.float64) if form == "float64" else weight.view(f"uint{8 * weight.itemsize}")
            weight = weight.T if form == "transposed" else weight
            for acc in (zeros, any_acc.astype(np.float64)):
                actual = np.asarray(fast(x, weight, acc=acc)) + 0.0
                expected = np.asarray(plain(x, weight, acc=acc))
                in_range = ~np.isnan(actual)
                assert in_range.all() if acc is zeros and kind != "any bits" else 0.3 < in_range.mean() < 1, kind
                assert np.array_equal(actual[in_range].view(np.int64), expected[in_range].view(np.int64)), kind


@pytest.fixture
def large_operands():
    """Return a [2 M K] and b [K N] that take the fast form. The second a has values that are out of its range."""
    a = gaussian((2, 64, 512), "bfloat16")
    b = gaussian((512, 512), "bfloat16", 1)
    assert 64 * b.size >= dots.FAST_FORM_FROM
    a[1, :3] = np.array([[2.0**-130], [np.inf], [2.0**126]])
    return a, b


def in_the_plain_form(a, b):
    """Multiply so few rows at a time that none takes the fast form."""
    return np.concatenate([matmul(rows, b) for rows in np.split(a, 2)])


def test_a_product_that_is_out_of_range_is_left_to_the_plain_form_even_under_vmap(large_operands):
    a, b = large_operands
    expected = np.stack([in_the_plain_form(rows, b) for rows in a])
    assert_same_bits(jax.jit(jax.vmap(matmul, (0, None)))(a, b), expected)


@LARGE
@pytest.mark.parametrize("transform", ["eager", "scan", "shard_map"])
def test_the_fast_form_runs_under_a_users_transforms(large_operands, transform):
    a, b = large_operands
    expected = np.stack([in_the_plain_form(rows, b) for rows in a])
    if transform == "eager":
        actual = np.stack([matmul(rows, b) for rows in a])
    elif transform == "scan":
        _, actual = jax.lax.scan(lambda _, rows: (None, matmul(rows, b)), None, jnp.asarray(a))
    else:
        mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("x",))
        spec = PartitionSpec("x")
        sharded = jax.shard_map(lambda rows: matmul(rows[0], b)[None], mesh=mesh, in_specs=spec, out_specs=spec)
        actual = jax.jit(sharded)(a)
    assert_same_bits(actual, expected)


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float8_e4m3fn", marks=LARGE)])
def test_a_matrix_that_is_copied_in_slabs_gives_the_bits_of_the_whole(dtype, monkeypatch):
    a = gaussian((3, 96), dtype)
    b = gaussian((96, 5), dtype, 1)
    acc = gaussian((3, 5), "float32", 2)
    whole = matmul(a, b, acc=acc)
    monkeypatch.setattr(functional, "_SLAB_BYTES", 100)
    assert_same_bits(matmul(a, b, acc=acc), whole)
