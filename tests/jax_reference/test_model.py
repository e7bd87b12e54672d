import numpy as np
import pytest
from flax import nnx

from samesum import BITS_VERSION
from samesum.core.numerics.compare import compare_bits
from samesum.core.numerics.tolerances import relative_errors, unit_roundoff
from samesum.experiments.tools.record_hardware import digest
from samesum.jax_reference import Transformer, float64_logits

TOKENS = [(37 * i + 5) % 1003 for i in range(16)]
# A change of these digests is a change of the model's bits, and needs a new BITS_VERSION.
PINNED = {
    1: {
        "exact": "2b2c693276d092b5e095e3de",
        "hopper": "d0f70d4d9e6de5d80c18bcaa",
        "experts in FP8": "562c4418b0f7e9c7795d7d46",
    },
    2: {
        "exact": "1690c164c96faa092f5f3f14",
        "hopper": "e95cee7d6d6d38f1b1be01d0",
        "experts in FP8": "81a27a87491d36d5211db7ed",
    },
}


@pytest.fixture(scope="module")
def model():
    return Transformer("tiny")


@pytest.mark.parametrize("version", PINNED)
@pytest.mark.parametrize("arithmetic", ["exact", "hopper"])
def test_the_bits_are_pinned_and_close_to_float64(arithmetic, version):
    model = Transformer("tiny", bits_version=version)
    logits = model(TOKENS, arithmetic=arithmetic)
    assert relative_errors(logits, float64_logits(model, TOKENS)).max() < 4 * unit_roundoff("bfloat16")
    assert digest(logits) == PINNED[version][arithmetic]


@pytest.mark.parametrize("version", range(1, BITS_VERSION + 1))
def test_the_bits_of_experts_and_fp8_are_pinned(version):
    model = Transformer("tiny-moe", layers=1, quantization="fp8-block", bits_version=version)
    assert digest(model(TOKENS, arithmetic="exact")) == PINNED[version]["experts in FP8"]


def test_batch_mode_depends_on_the_tp_size(model):
    one, four = (model(TOKENS, arithmetic="exact", invariance="batch", tp=tp) for tp in (1, 4))
    assert compare_bits(one, four).differing


def test_the_model_is_an_nnx_module_whose_state_is_its_weights(model):
    copy = nnx.clone(model)
    copy.head.set_value(2 * copy.head.get_value())
    np.testing.assert_array_equal(copy(TOKENS, arithmetic="exact"), 2 * model(TOKENS, arithmetic="exact"))
