import json

import numpy as np
import pytest

from samesum import InputError
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.model.fp8_formats import stored_scheme
from samesum.core.scheduling.memory import model_bytes
from tests.checkpoints import FP8_FORMATS, save_fp8, save_small

UP = "model.layers.1.mlp.up_proj"
TOKENS = FP8_FORMATS["compressed-tensors, tokens"][1]


def with_group(**change):
    return TOKENS | {"config_groups": {"group_0": TOKENS["config_groups"]["group_0"] | change}}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "gptq", "bits": 4}, "quant_method 'gptq'"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, r"weight_block_size = \[64, 64\]"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "scale_fmt": "ue8m0"}, "ue8m0"),
        ({"quantization": {"quant_algo": "NVFP4"}}, "NVFP4"),
        (TOKENS | {"format": "pack-quantized"}, "pack-quantized"),
        (with_group(input_activations=None), "weight-only"),
        (with_group(weights={"type": "int", "num_bits": 8}), "type = 'int'"),
    ],
)
def test_another_format_is_refused_by_name(config, cause):
    with pytest.raises(InputError, match=cause):
        stored_scheme(config)


@pytest.mark.parametrize("kind", ["weight_scale", "input_scale"])
@pytest.mark.parametrize(
    ("scale", "cause"),
    [
        (None, "missing"),
        (0, "holds 0"),
        (np.nan, "holds nan"),
        (np.inf, "holds inf"),
        (-1, "holds -1"),
        ([1, 1], r"\[2"),
    ],
)
def test_a_bad_scale_is_named(tmp_path, kind, scale, cause):
    change = {f"{UP}.{kind}": None if scale is None else np.array(scale, np.float32)}
    with pytest.raises(InputError, match=f"tensor {UP}.{kind}.*{cause}"):
        open_checkpoint(save_fp8(tmp_path, "fp8, static", change))


def test_block_scales_of_the_wrong_shape_are_named(tmp_path):
    with pytest.raises(InputError, match=rf"{UP}.weight_scale_inv: fp8-block needs scales \[3, 1\]"):
        open_checkpoint(save_fp8(tmp_path, "fp8, blocks", {f"{UP}.weight_scale_inv": np.ones((1, 3), np.float32)}))


def test_modelopts_own_file_is_read(tmp_path):
    fields = json.loads((path := save_fp8(tmp_path, "modelopt, static") / "config.json").read_text())
    path.write_text(json.dumps(fields | {"quantization_config": None}))
    with pytest.raises(InputError, match="dtype 'F8_E4M3'"):
        open_checkpoint(tmp_path)
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert open_checkpoint(tmp_path).spec.quantization == "fp8-tensor"


def test_a_checkpoint_keeps_its_scheme(tmp_path):
    with pytest.raises(InputError, match="stored in fp8-block, not fp8-token"):
        open_checkpoint(save_fp8(tmp_path, "fp8, blocks"), quantization="fp8-token")
    with pytest.raises(InputError, match="no weight is stored as F8_E4M3"):
        open_checkpoint(save_small(tmp_path, quantization_config=FP8_FORMATS["fp8, blocks"][1]))


def test_the_memory_check_counts_a_byte_for_each_projection_weight():
    config = open_checkpoint("llama-3.1-8b", quantization="fp8-block").spec
    assert model_bytes(config, "bfloat16", 0) == 2 * 8_030_261_248 - 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
