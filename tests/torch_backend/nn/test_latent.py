"""Latent attention has the reference's bits, in prefill and in decode."""

import numpy as np
import pytest
import torch

from samesum import InputError, Passes, families
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.scheduling.requests import Request
from samesum.jax_reference import ieee
from samesum.jax_reference.model.attention import Rules, attention
from samesum.testing import assert_same_bits
from samesum.torch_backend import nn, ops
from samesum.torch_backend.arrays import to_torch
from tests.checkpoints import DEEPSEEK_V2, DEEPSEEK_V3, save_fp8, save_small
from tests.serving import on_jax, on_torch
from tests.values import gaussian

REQUESTS = [Request(tuple(range(3, 12))), Request((200, 7), 3)]


@pytest.mark.parametrize(
    ("dtype", "heads", "rank", "end"),
    [
        ("bfloat16", 3, 144, 16),
        pytest.param("bfloat16", 20, 512, 64, marks=pytest.mark.slow),
        pytest.param("float16", 2, 48, 12, marks=pytest.mark.slow),
    ],
)
def test_attention_across_segments_with_stale_pages_and_padding(device, arithmetic, dtype, heads, rank, end):
    """One step decodes at 1,030 and has a chunk that crosses 512."""
    keys, q = gaussian((1030, rank + end), dtype), gaussian((8, heads, rank + end), dtype, 1)
    cache = torch.full((26 * 64, rank + end), torch.nan, dtype=getattr(torch, dtype), device=device)
    cache[:1030], cache[17 * 64 :][:515] = to_torch(keys, device), to_torch(keys[:515], device)
    extents = torch.tensor([[0, 1, 1030], [1, 1, 0], [2, 6, 515]], dtype=torch.int32)
    pages = torch.tensor([range(17), [0] * 17, [*range(17, 26), *[0] * 8]], dtype=torch.int32, device=device)
    given = (to_torch(q, device), cache.view(26, 64, -1), extents.to(device), extents, pages)
    found = ops.latent_attention(*given, rank, 0.125, 2)
    for rows, length in ((slice(0, 1), 1030), (slice(2, 8), 515)):
        k = keys[:length, None].astype(np.float64)
        with ieee.float64_on_cpu():
            expected = attention(q[rows].astype(np.float64), k, k[..., :rank], 0.125, Rules.of(dtype, arithmetic, 2))
        assert_same_bits(found[rows], expected.astype(np.float32).astype(dtype))


@pytest.mark.slow
def test_a_block_fp8_checkpoint_with_its_prediction_layer(ranks, device, tmp_path):
    fields, name = DEEPSEEK_V3 | {"v_head_dim": 64, "kv_lora_rank": 144}, "model.layers.0.self_attn.kv_b_proj.weight"
    values, scales = gaussian((9 * 84, 144), "float8_e4m3fn"), np.arange(1, 13, dtype="f").reshape(6, 2) / 99
    extra = {name: values, f"{name}_scale_inv": scales, "model.layers.2.eh_proj.weight": np.ones((2, 2), "f")}
    model = open_checkpoint(save_fp8(tmp_path, "fp8, blocks", extra, **fields))
    assert model.read(name, "float32")[700, 130] == np.float32(values[700, 130]) * scales[5, 1]
    expected = on_jax(model, REQUESTS, device=device)
    for options in (
        {"tp": 1},
        {"tp": 2, "dp": 2, "enable_expert_parallel": True, "passes": Passes(sp_min_token_num=2)},
    ):
        assert on_torch(ranks, model, REQUESTS, device=device, **options) == expected


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["fp8-tensor", "fp8-token"])
def test_the_other_schemes_on_ranks_without_heads(cpu_ranks, tmp_path, scheme):
    fields = DEEPSEEK_V2 | {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
    model = open_checkpoint(save_small(tmp_path, **fields), load_format="dummy", quantization=scheme)
    assert on_torch(cpu_ranks, model, REQUESTS, tp=3) == on_jax(model, REQUESTS)


def test_each_layer_names_the_other():
    latent = families.LatentSpec(kv_rank=16, query_rank=None, rope_size=4, value_size=8)
    for layer, given, other in ((nn.Attention, latent, "LatentAttention"), (nn.LatentAttention, None, "Attention")):
        with pytest.raises(InputError, match=f"use {other}"):
            layer(8, families.AttentionSpec(heads=2, kv_heads=1, head_size=8, latent=given))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"attention_bias": True}, "attention_bias"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"moe_layer_freq": 2}, "moe_layer_freq"),
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"topk_method": "greedy"}, "topk_method"),
        ({"n_group": 5}, "5 equal groups"),
        ({"n_group": 12}, "groups of two"),
        ({"topk_group": 5}, "topk_group"),
        ({"num_experts_per_tok": 7}, "at most 6"),
        ({"kv_lora_rank": 40}, "kv_lora_rank"),
        ({"n_shared_experts": "2"}, "n_shared_experts"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, change, cause):
    with pytest.raises(InputError, match=cause):
        save_small(tmp_path, **DEEPSEEK_V3 | change)
