"""`rope`, `attention` and `logprobs`: the same bits in both backends, and the values that PyTorch gives."""

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from samesum import InputError, jax_reference, torch_backend
from samesum.families import Llama3Scaling
from samesum.testing import assert_same_bits
from samesum.torch_backend.arrays import to_torch
from tests.values import gaussian

LENGTHS = [5, 0, 70, 1]
Q, K, V = (gaussian((76, heads, 64), "bfloat16", seed) for seed, heads in enumerate((6, 2, 2)))
HIDDEN, HEAD, TARGETS = gaussian((7, 40), "bfloat16"), gaussian((301, 40), "bfloat16", 1), [0, 300, 5, 5, 9, 200, 1]


def both(name, device, *arrays, arithmetic=None, **options):
    given = [to_torch(x, device) if isinstance(x, np.ndarray) else x for x in arrays]
    ours = getattr(torch_backend, name)(*given, **options)
    extra = {"arithmetic": arithmetic} if arithmetic else {}
    assert_same_bits(ours, getattr(jax_reference, name)(*arrays, **options, **extra))
    return ours.cpu().double()


def wide(x):
    return to_torch(x).double()


@pytest.mark.parametrize(
    ("dtype", "size", "scaling"), [("bfloat16", 64, None), ("float32", 6, Llama3Scaling(8, 1, 4, 64))]
)
def test_rope_turns_pairs_as_transformers_does(device, dtype, size, scaling):
    from transformers import LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

    x, positions = gaussian((5, 11, size), dtype), np.array([0, 900, 3, 3, 17], np.int32)
    turned = both("rope", device, x, positions, theta=5e5, scaling=scaling)
    factors = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
    fields = {"rope_theta": 5e5, **({"rope_type": "llama3", **factors} if scaling else {"rope_type": "default"})}
    angles = LlamaRotaryEmbedding(LlamaConfig(head_dim=size, rope_parameters=fields))(
        wide(x), to_torch(positions)[None]
    )
    expected = apply_rotary_pos_emb(wide(x)[None], wide(x)[None], *angles, unsqueeze_dim=2)[0][0]
    torch.testing.assert_close(turned, expected, atol=1e-4, rtol=2**-8 if dtype == "bfloat16" else 0)


@pytest.mark.parametrize("scale", [None, 0.05])
def test_attention_is_causal_within_each_sequence(device, arithmetic, scale):
    heads = both("attention", device, Q, K, V, lengths=LENGTHS, scale=scale, window=70, arithmetic=arithmetic)
    for own, *parts in zip(*(x.split(LENGTHS) for x in (heads, wide(Q), wide(K), wide(V))), strict=True):
        q, k, v = (x.transpose(0, 1) for x in parts)
        expected = scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
        torch.testing.assert_close(own.transpose(0, 1), expected, atol=0.02, rtol=0)
    alone = torch_backend.attention(*(to_torch(x[5:75], device) for x in (Q, K, V)), scale=scale)
    assert_same_bits(alone.double(), heads[5:75])


@pytest.mark.parametrize("window", [1, 3, 66])
def test_a_window_hides_the_earlier_keys(device, arithmetic, window):
    heads, ages = both("attention", device, Q, K, V, window=window, arithmetic=arithmetic), torch.arange(76)
    ages, (q, k, v) = ages[:, None] - ages, (wide(x).transpose(0, 1) for x in (Q, K, V))
    expected = scaled_dot_product_attention(q, k, v, (ages >= 0) & (ages < window), enable_gqa=True)
    torch.testing.assert_close(heads.transpose(0, 1), expected, atol=0.02, rtol=0)


def test_attention_takes_views_single_tokens_and_no_tokens(device, arithmetic):
    q, k, v = to_torch(np.concatenate([Q, K, V], axis=1)[:3], device).split([6, 2, 2], dim=1)
    assert_same_bits(torch_backend.attention(q, k, v, lengths=torch.ones(3, dtype=int)), V[:3].repeat(3, axis=1))
    assert both("attention", device, Q[:0], K[:0], V[:0], arithmetic=arithmetic).shape == (0, 6, 64)


@pytest.mark.parametrize("temperature", [1.0, 0.7, 30])
def test_logprobs_are_those_of_a_softmax(device, arithmetic, temperature):
    found = both("logprobs", device, HIDDEN, HEAD, TARGETS, temperature=temperature, arithmetic=arithmetic)
    expected = (wide(HIDDEN) @ wide(HEAD).T / temperature).log_softmax(1)[range(7), TARGETS]
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)
    assert both("logprobs", device, HIDDEN[:0], HEAD, [], arithmetic=arithmetic).shape == (0,)


@pytest.mark.parametrize("unit", [24, 7])
def test_linear_cuts_k_at_its_unit(device, arithmetic, unit):
    x, weight = gaussian((9, 9 * 24), "bfloat16"), gaussian((50, 9 * 24), "bfloat16", 1)
    cut = both("linear", device, x, weight, leaves=8, unit=unit, arithmetic=arithmetic)
    assert not torch.equal(cut, both("linear", device, x, weight, leaves=8, arithmetic=arithmetic))


@pytest.mark.parametrize(
    ("name", "arrays", "options", "cause"),
    [
        ("attention", (Q, K, V), {"lengths": [5, 70]}, "add up to 75, but there are 76 rows"),
        ("attention", (Q, K, V), {"lengths": [80, -4]}, "give a list of whole numbers"),
        ("attention", (Q, K, V), {"window": 0}, "the window is 0"),
        ("attention", (Q, K, V), {"scale": 0}, "scale is 0"),
        ("attention", (Q[:, :5], K, V), {}, "5 attention heads are no multiple of 2"),
        ("attention", (Q, K[:9], V[:9]), {}, "the same tokens"),
        ("attention", (Q, K, V.astype("float32")), {}, "v is float32"),
        ("rope", (Q[0], [0] * 6), {}, r"give \[tokens, heads, head size\]"),
        ("rope", (Q[:1, :, :3], [0]), {}, "must be even"),
        ("rope", (Q[:1], [-1]), {}, "position -1 is out of range"),
        ("rope", (Q[:1], [0.5]), {}, r"give integers \[1\]"),
        ("rope", (Q[:1], [0]), {"theta": 0}, "rope_theta is 0"),
        ("logprobs", (HIDDEN, HEAD, [-100] * 7), {}, "hold -100, which is out of range"),
        ("logprobs", (HIDDEN, HEAD, [1]), {}, r"give integers \[7\]"),
        ("logprobs", (HIDDEN, HEAD.T, TARGETS), {}, "the head is"),
        ("logprobs", (HIDDEN, HEAD, TARGETS), {"temperature": 0}, "the temperature is 0"),
        ("linear", (HIDDEN, HEAD), {"unit": 0}, "unit is 0"),
    ],
)
def test_both_backends_refuse_the_same_calls(name, arrays, options, cause):
    with pytest.raises(InputError, match=cause):
        getattr(jax_reference, name)(*arrays, **options)
    with pytest.raises(InputError, match=cause):
        getattr(torch_backend, name)(*(to_torch(x) if isinstance(x, np.ndarray) else x for x in arrays), **options)


def test_the_three_compile_into_one_graph(device):
    scaling = Llama3Scaling(8, 1, 4, 64)

    def block(q, k, v, head, positions, targets):
        q, k = (torch_backend.rope(x, positions, scaling=scaling) for x in (q, k))
        hidden = torch_backend.attention(q, k, v, lengths=[5, 71], scale=0.1)[:, 0, :40]
        return torch_backend.logprobs(hidden, head, targets, temperature=0.5)

    inputs = [to_torch(x, device) for x in (Q, K, V, HEAD, np.arange(76), np.arange(76))]
    assert_same_bits(torch.compile(block, backend="aot_eager", fullgraph=True)(*inputs), block(*inputs))


@pytest.mark.parametrize("scale", [None, 0.1])
def test_attention_keeps_its_bits_and_gradients_when_compiled_with_dynamic_shapes(scale):
    def results_of(attention):
        inputs = [to_torch(x[:7]).requires_grad_() for x in (Q, K, V)]
        heads = attention(*inputs, scale=scale)
        return heads, *torch.autograd.grad(heads.sum(), inputs)

    compiled = torch.compile(torch_backend.attention, backend="aot_eager", fullgraph=True, dynamic=True)
    for result, expected in zip(results_of(compiled), results_of(torch_backend.attention), strict=True):
        assert_same_bits(result, expected)
