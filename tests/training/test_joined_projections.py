"""A checkpoint whose projections are joined, as Phi's, loads, takes adapters and is saved as transformers has it."""

import numpy as np
import peft
import pytest
import transformers
from safetensors.numpy import save_file

from samesum import Engine, InputError, LoRA, Trainer
from samesum.backends.transformers_model import load_model
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.model.names import parts_of_joined
from samesum.core.model.storage import tensors_in
from samesum.core.training.saved import WEIGHTS
from samesum.testing import assert_same_bits
from samesum.torch_backend import nn
from tests.checkpoints import PHI3, logprobs_in, random_model, save_fp8

pytestmark = pytest.mark.usefixtures("borrowed_ranks")
TOKENS = list(range(5, 25))
ON_CPU = {"device": "cpu", "dtype": "float32"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phi")
    random_model(**PHI3, num_hidden_layers=1).save_pretrained(folder)
    return folder


def test_a_state_dict_of_transformers_loads_as_its_files_do(folder):
    state_dict = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
    saved = nn.CausalLM.from_pretrained(folder, device="cpu")
    loaded = nn.CausalLM(saved.spec, layout=saved.layout)
    nn.load_weights(loaded, state_dict)
    for pair in zip(loaded.parameters(), saved.parameters(), strict=True):
        assert_same_bits(*pair)
    with Engine(folder, load_format="dummy", **ON_CPU) as engine:
        engine.load_weights(state_dict)
        assert engine.score([TOKENS])[0].logprobs == saved.logprobs([TOKENS])[0].tolist()


@pytest.mark.slow
def test_a_run_from_dummy_weights_is_saved_joined(folder, tmp_path):
    with Trainer(folder, load_format="dummy", **ON_CPU) as trainer:
        trainer.save(tmp_path)
        [score] = trainer.score([TOKENS])
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for_diff = load_model(open_checkpoint(folder, load_format="dummy"), "float32")
    for model in (saved, for_diff):
        np.testing.assert_allclose(logprobs_in(model, TOKENS), score.logprobs, atol=1e-3)


def test_peft_loads_an_adapter_on_the_joined_modules_and_a_run_resumes_with_its_ranks(folder, tmp_path):
    lora = LoRA(r=5, alpha=7, target_modules=["qkv_proj", "gate_up_proj", "o_proj"], rank_pattern={"qkv_proj": 2})
    with Trainer(folder, lora=lora, lr=0.01, **ON_CPU) as trainer:
        [untrained] = trainer.score([TOKENS])
        trainer.step([TOKENS], [np.ones(19)])
        [trained] = trainer.score([TOKENS])
        trainer.save(tmp_path)
    assert np.abs(np.subtract(trained.logprobs, untrained.logprobs)).max() > 0.1
    model = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(folder), tmp_path)
    np.testing.assert_allclose(logprobs_in(model, TOKENS), trained.logprobs, atol=1e-3)
    with Trainer.resume(tmp_path, lora=lora, device="cpu") as resumed:
        assert resumed.score([TOKENS]) == [trained]


@pytest.mark.parametrize("lora", [LoRA(target_modules=["q_proj", "v_proj"]), LoRA(rank_pattern={"k_proj": 2})])
def test_an_adapter_that_peft_could_not_hold_is_refused(folder, lora):
    with pytest.raises(InputError, match="target qkv_proj, or give q_proj, k_proj, v_proj the same rank"):
        Trainer(folder, lora=lora, **ON_CPU)


@pytest.mark.parametrize("form", ["fp8, blocks", "fp8, static", "compressed-tensors, tokens"])
def test_joined_weights_in_fp8_split_with_their_scales(tmp_path, form):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 16, "num_key_value_heads": 8, "intermediate_size": 256}
    apart = open_checkpoint(save_fp8(tmp_path / "apart", form, **PHI3 | sizes))
    tensors = {name: np.array(stored.mapped()) for name, stored in tensors_in(apart.folder / WEIGHTS).items()}
    expected_scales = dict(apart.weight_scales)
    for module in ("model.layers.0.self_attn.qkv_proj", "model.layers.0.mlp.gate_up_proj"):
        parts = parts_of_joined(module)
        for kind in [name.rpartition(".")[2] for name in tensors if name.startswith(parts[0])]:
            values = [tensors.pop(f"{part}.{kind}") for part in parts]
            tensors[f"{module}.{kind}"] = np.concatenate(values) if values[0].ndim else values[0]
        if form == "fp8, static":  # the joined weight has one scale
            expected_scales |= dict.fromkeys(parts, expected_scales[parts[0]])
    save_file(tensors, save_fp8(tmp_path / "joined", form, **PHI3 | sizes) / WEIGHTS)
    joined = open_checkpoint(tmp_path / "joined")
    assert joined.input_scales == apart.input_scales
    for projection, scales in expected_scales.items():
        assert_same_bits(joined.weight_scales[projection], scales)
        assert_same_bits(*(checkpoint.read(f"{projection}.weight", "float32") for checkpoint in (joined, apart)))
