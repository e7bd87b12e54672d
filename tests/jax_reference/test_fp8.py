import numpy as np
import pytest

from samesum import InputError
from samesum import jax_reference as ref
from samesum.core.numerics.fp8 import E4M3, SCHEMES
from samesum.core.numerics.tolerances import TAIL, compare_within, unit_roundoff
from tests.values import gaussian


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_is_close_to_the_plain_product(scheme):
    x, weight = gaussian((5, 300), "bfloat16"), gaussian((200, 300), "bfloat16", 1)
    a, a_scale = ref.quantize(x, scheme=scheme, scale=0.01 if scheme == "fp8-tensor" else None, leaves=2)
    b, b_scale = ref.quantize_weight(weight, scheme=scheme)
    product = np.asarray(ref.scaled_matmul(a, b.T, a_scale, b_scale.T, scheme=scheme, leaves=2))
    true = x.astype(np.float64) @ weight.astype(np.float64).T
    assert not compare_within(product, true, TAIL * unit_roundoff(E4M3) / 2).differing


def test_a_token_has_a_scale_for_each_leaf_or_block():
    x = np.repeat(np.array([[448, 896, 0, 224]], "bfloat16"), 64, axis=1)
    assert np.asarray(ref.quantize(x, scheme="fp8-token", leaves=2)[1]).tolist() == [[2, 0.5]]
    assert np.asarray(ref.quantize(x, scheme="fp8-token")[1]).tolist() == [[2]]
    assert np.asarray(ref.quantize(x[:, :200], scheme="fp8-block")[1]).tolist() == [[2, 0.5]]


def test_restarting_the_chain_keeps_the_terms_that_one_chain_drops():
    """The tensor cores keep 13 bits below the largest term, which here is 2^16."""
    a = np.ones((1, 256), E4M3)
    a[0, 0] = 256
    assert ref.matmul(a, a.T).item() == 2**16
    assert ref.scaled_matmul(a, a.T, 1.0, 1.0, scheme="fp8-tensor", dtype="float32").item() == 2**16 + 128


def test_scales_of_the_wrong_shape_or_kind_are_refused():
    a = np.ones((3, 256), E4M3)
    for call, cause in (
        (lambda: ref.quantize(np.ones(4, "f"), scheme="fp8-tensor"), "takes a static scale"),
        (lambda: ref.quantize(np.ones(4, "f"), scheme="fp8-block", scale=1.0), "takes no static scale"),
        (lambda: ref.scaled_matmul(a, a.T, np.ones((2, 1)), 1.0, scheme="fp8-token"), r"a_scale has shape \[2, 1\]"),
        (lambda: ref.scaled_matmul(a, a.T, 1.0, 1.0, scheme="fp8-block"), r"needs scales \[1, 2\]"),
    ):
        with pytest.raises(InputError, match=cause):
            call()
