"""FP8 in the model: shards, passes, checkpoints and calibration."""

import numpy as np
import pytest
import torch

from samesum import Passes
from samesum.backends import calibrate
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.numerics.fp8 import E4M3, SCHEMES
from samesum.core.scheduling.requests import Request
from samesum.core.scheduling.steps import CacheSize
from samesum.core.settings.settings import Settings
from samesum.torch_backend.nn import CausalLM
from samesum.torch_backend.runtime.runner import TorchRunner
from tests.checkpoints import EXPERTS, FP8_FORMATS, save_fp8, save_small
from tests.serving import on_jax, on_torch

REQUESTS = [Request(tuple(range(3, 14))), Request((200, 7), 2)]


@pytest.mark.parametrize("name", FP8_FORMATS)
def test_a_published_format_gives_the_bits_of_quantising_while_loading(cpu_ranks, name, tmp_path):
    stored = save_fp8(tmp_path, name, num_hidden_layers=1)
    while_loading = open_checkpoint(stored, load_format="dummy")
    assert while_loading.spec.quantization == FP8_FORMATS[name][0] and not while_loading.weight_scales
    expected = on_jax(while_loading, REQUESTS)
    assert on_jax(stored, REQUESTS) == on_torch(cpu_ranks, stored, REQUESTS, tp=3) == expected


def test_a_projection_that_the_checkpoint_left_in_16_bits_stays_so(cpu_ranks, tmp_path):
    down = "model.layers.0.mlp.down_proj"
    plain = open_checkpoint(save_small(tmp_path)).read(f"{down}.weight", "float32")
    mixed = save_fp8(tmp_path, "fp8, blocks", {f"{down}.weight": plain}, num_hidden_layers=1)
    assert open_checkpoint(mixed).scheme(down) is None
    assert on_torch(cpu_ranks, mixed, REQUESTS, tp=2) == on_jax(mixed, REQUESTS)


@pytest.mark.parametrize("rows", [384, 448])
def test_a_shard_that_cuts_a_scale_block_keeps_each_columns_scale(ranks, device, tmp_path, rows):
    """The two ranks share the keys' rows by whole heads of 64, and K of the down projection by whole blocks."""
    by_block, prefix = np.array([1, 2, 4, 8], np.float32)[: -(-rows // 128)], "model.layers.0."
    change = {
        f"{prefix}self_attn.k_proj.weight": np.ones((rows, 128), E4M3),
        f"{prefix}self_attn.k_proj.weight_scale_inv": by_block[:, None],
        f"{prefix}mlp.down_proj.weight": np.ones((128, rows), E4M3),
        f"{prefix}mlp.down_proj.weight_scale_inv": by_block[None],
    }
    heads = {"num_attention_heads": rows // 16, "num_key_value_heads": rows // 64, "head_dim": 64}
    fields = {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": rows, **heads}
    save_fp8(tmp_path, "fp8, blocks", change, **fields)

    def job(group):
        block = CausalLM.from_pretrained(tmp_path, group=group).blocks[0]
        attention, down = block.self_attn, block.mlp.down_proj
        ones = torch.ones(1, rows, dtype=torch.bfloat16, device=group.device)
        keys = attention.qkv_proj(ones[:, :128])[0, 64 * len(attention.heads) :].chunk(2)[0]
        return 64 * attention.kv_heads.start, keys.tolist(), down(ones[:, down.columns]).unique().tolist()

    results, by_row = ranks.run(job, world_size=2), by_block.repeat(128)[:rows]
    assert [first for first, _, _ in results] == [0, 192]
    for first, keys, total in results:
        assert keys == (128 * by_row[first : first + len(keys)]).tolist()
        assert total == [by_row.sum()]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_passes_quantise_before_they_gather_and_inside_the_norm(cpu_ranks, scheme):
    def job(group):
        settings = Settings(tp=2, passes=Passes(sp_min_token_num=5, fusion_max_token_num=4))
        runner = TorchRunner(open_checkpoint("tiny", quantization=scheme), settings, group, CacheSize(1, 64))
        names = ("quantize", "scaled_linear", "all_gather", "all_gather_matmul", "matmul_reduce_scatter")
        return [[form.code.count(f"samesum.{name}.") for name in names] for form, _ in runner.ranged._forms.values()]

    assert cpu_ranks.run(job, world_size=2)[0] == [[0, 6, 0, 0, 0], [1, 0, 1, 4, 4]]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_keeps_its_bits_at_any_tp_size_with_the_passes_on_and_off(cpu_ranks, scheme, tmp_path):
    model = open_checkpoint(save_small(tmp_path, num_hidden_layers=1), load_format="dummy", quantization=scheme)
    expected = on_jax(model, REQUESTS)
    for tp, passes in ((8, Passes(sp_min_token_num=2)), (4, Passes(fuse_allreduce_rms=False)), (1, Passes())):
        assert on_torch(cpu_ranks, model, REQUESTS, tp=tp, passes=passes) == expected


def test_calibration_gives_the_same_scales_on_both_backends_and_at_any_tp_size(tmp_path):
    checkpoint, prompts = (
        open_checkpoint(save_small(tmp_path, **EXPERTS, mlp_only_layers=[0]), quantization="fp8-tensor"),
        [(1, 2, 3), (200, 7)],
    )
    on_ranks, predicted = (
        calibrate(backend, checkpoint, Settings(tp=tp), prompts) for backend, tp in (("torch", 3), ("jax", 1))
    )
    scales = [each.input_scales for each in (on_ranks, predicted)]
    assert scales[0] == scales[1]
    assert len(set(scales[0].values())) == 8  # four inputs in each layer
