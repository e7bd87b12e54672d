"""`max_model_len` chooses LongRoPE's angles once, for the engine, the trainer, the patch and JAX alike."""

import warnings

import numpy as np
import peft
import pytest
import torch
import transformers

from samesum import Engine, InputError, LoRA, Trainer, integrations, jax_reference, torch_backend
from samesum.backends.transformers_model import load_model
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.model.family import read_spec
from samesum.families import LongRopeScaling
from samesum.testing import assert_same_bits
from tests.checkpoints import FIELDS, PHI3, logprobs_in, random_model
from tests.values import gaussian

pytestmark = pytest.mark.usefixtures("borrowed_ranks")
LONG = list(range(5, 145))  # past the short context of 128
SHORT = LONG[:20]
ON_CPU = {"device": "cpu", "dtype": "float32"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phi")
    random_model(**PHI3, num_hidden_layers=1).save_pretrained(folder)
    return folder


def in_transformers(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def test_the_short_context_is_the_default_up_to_its_last_token(folder):
    default, longest_short, shortest_long = (open_checkpoint(folder, max_model_len=n).spec for n in (None, 128, 129))
    assert default == longest_short and default.context == 128
    assert list(default.blocks[0].attention.rope.scaling.factors) == PHI3["rope_scaling"]["short_factor"]
    assert list(shortest_long.blocks[0].attention.rope.scaling.factors) == PHI3["rope_scaling"]["long_factor"]
    with pytest.raises(InputError, match="use 1 to the model's 512"):
        open_checkpoint(folder, max_model_len=513)
    with pytest.raises(InputError, match="max_model_len of up to 512"):
        Engine(folder, **ON_CPU).score([LONG])


@pytest.mark.parametrize("factors", [None, [1.0] * 8, [1.0] * 5 + [0], [1.0] * 5 + ["2"]])
def test_wrong_factors_are_refused(factors):
    with pytest.raises(InputError, match="factor"):
        read_spec(FIELDS | PHI3 | {"rope_scaling": PHI3["rope_scaling"] | {"long_factor": factors}})


def test_in_the_long_context_a_prefix_keeps_its_bits_in_the_engine_and_the_patch(folder):
    model = in_transformers(folder)
    with Engine(folder, max_model_len=200, **ON_CPU) as engine:
        [short] = engine.score([SHORT])
        [long] = engine.score([LONG])
    assert short.logprobs == long.logprobs[:19]
    np.testing.assert_allclose(long.logprobs, logprobs_in(model, LONG), atol=1e-3)
    assert np.abs(short.logprobs - logprobs_in(model, SHORT)).max() > 0.1  # transformers changes its angles

    patch, logprobs = integrations.transformers.patch, integrations.transformers.logprobs
    with pytest.raises(InputError, match="max_model_len of up to 512"):
        logprobs(patch(model), torch.tensor([LONG]))
    patch(patch(model, max_model_len=200))
    assert logprobs(model, torch.tensor([SHORT]))[0].tolist() == short.logprobs


@pytest.mark.slow
def test_jax_and_the_transformers_backend_take_the_long_angles_too(folder):
    scores = {}
    for backend in ("torch", "jax"):
        with Engine(folder, backend=backend, max_model_len=200, **ON_CPU) as engine:
            scores[backend] = engine.score([SHORT])[0].logprobs
    assert scores["jax"] == scores["torch"]
    model = load_model(open_checkpoint(folder, max_model_len=200), "float32")
    np.testing.assert_allclose(logprobs_in(model, SHORT), scores["torch"], atol=1e-3)


def trained(folder, run, **options):
    """Make a step and save it. Return the scores after it."""
    with Trainer(folder, lr=1e-2, **ON_CPU, **options) as trainer:
        trainer.step([SHORT], [np.ones(19)])
        trainer.save(run)
        return trainer.score([SHORT])


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, LoRA(r=2)], ids=["whole", "adapter"])
def test_a_run_keeps_the_long_context(folder, tmp_path, lora):
    expected = trained(folder, tmp_path, max_model_len=200, lora=lora)
    with Trainer.resume(tmp_path, device="cpu") as resumed, Engine(tmp_path, device="cpu") as engine:
        assert resumed.score([SHORT]) == engine.score([SHORT]) == expected
    if lora is None:
        np.testing.assert_allclose(logprobs_in(in_transformers(tmp_path), SHORT), expected[0].logprobs, atol=1e-3)
    else:
        with pytest.warns(UserWarning, match="LongRoPE's long context"):
            Engine(tmp_path, device="cpu", max_model_len=100)


def test_a_run_of_the_short_context_does_not_resume_in_the_long_one(folder, tmp_path):
    [score] = trained(folder, tmp_path)
    np.testing.assert_allclose(logprobs_in(in_transformers(tmp_path), SHORT), score.logprobs, atol=1e-3)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert Trainer.resume(tmp_path, device="cpu", max_model_len=100).steps == 1
    with pytest.raises(InputError, match="other angles"):
        Trainer.resume(tmp_path, device="cpu", max_model_len=200)


def test_a_patched_model_is_saved_with_its_angles_until_it_is_unpatched(folder, tmp_path):
    model = integrations.transformers.patch(in_transformers(folder), max_model_len=200)
    model.save_pretrained(tmp_path / "long")
    assert open_checkpoint(tmp_path / "long").spec.blocks == open_checkpoint(folder, max_model_len=200).spec.blocks
    integrations.transformers.unpatch(model).save_pretrained(tmp_path / "unpatched")
    assert open_checkpoint(tmp_path / "unpatched").spec == open_checkpoint(folder).spec


def test_an_adapter_of_a_patched_model_keeps_its_angles(folder, tmp_path):
    config = peft.LoraConfig(target_modules=["o_proj"], init_lora_weights=False)
    model = integrations.transformers.patch(peft.get_peft_model(in_transformers(folder), config), max_model_len=200)
    model.save_pretrained(tmp_path)
    with Engine(tmp_path, **ON_CPU) as engine, warnings.catch_warnings(action="error", category=UserWarning):
        engine.load_adapter("same", tmp_path)
        [score] = engine.score([SHORT])
    assert score.logprobs == integrations.transformers.logprobs(model, torch.tensor([SHORT]))[0].tolist()
    for source in (tmp_path, model):
        with pytest.warns(UserWarning, match="long context.*give max_model_len=200"):
            Engine(folder, **ON_CPU).load_adapter("other", source)


def test_loading_a_trainers_adapter_warns_of_other_angles(folder, tmp_path):
    with Trainer(folder, lora=LoRA(r=2), **ON_CPU) as trainer:
        trainer.save(tmp_path)
        state_dict = trainer.state_dict()
    for source in (tmp_path, state_dict):
        with pytest.warns(UserWarning, match="short context.*give max_model_len=128"):
            Engine(folder, max_model_len=200, **ON_CPU).load_adapter("other", source)


def test_the_function_rope_takes_the_scaling_in_both_backends():
    x = gaussian((3, 2, 4), "float32")
    scaling = LongRopeScaling(1.2, (1.5, 7.0))
    rotated = torch_backend.rope(torch.from_numpy(x), [0, 5, 900], scaling=scaling)
    assert_same_bits(rotated, jax_reference.rope(x, np.array([0, 5, 900]), scaling=scaling))
    assert_same_bits(rotated[0], x[0] * np.float32(1.2))
