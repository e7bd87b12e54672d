"""A patched model's gradients follow those of transformers, and have JAX's bits."""

import copy
import gc

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

from samesum.integrations.transformers import logprobs, patch, unpatch
from samesum.jax_reference import Transformer
from tests.checkpoints import (
    DEEPSEEK_V2,
    DEEPSEEK_V3,
    EXPERTS,
    GPT_OSS,
    random_model,
)
from tests.patched_models import FAMILIES, SEQUENCES, assert_all_same, gradients, padded, scored

pytestmark = pytest.mark.usefixtures("borrowed_ranks")


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_loss_and_gradients_follow_transformers_and_the_patch_can_be_undone(family):
    model, (ids, mask) = random_model(**FAMILIES[family] | {"model_type": family, "pad_token_id": 8}), padded()
    given = {"input_ids": ids.clamp(min=0), "attention_mask": mask, "labels": ids, "output_hidden_states": True}
    before, parameters = model(**given), dict(model.named_parameters())
    expected = gradients(model, before.loss)

    after = patch(model)(**given)
    assert all(x is parameters[name] for name, x in model.named_parameters())
    for ours, theirs in zip((after.logits, *after.hidden_states), (before.logits, *before.hidden_states), strict=True):
        assert (ours - theirs)[mask.bool()].norm() < 1e-5 * theirs[mask.bool()].norm()
    for found in (gradients(model, after.loss), gradients(model, -scored(model).mean())):
        for name, x in expected.items():
            assert (found[name] - x).norm() < 1e-4 * x.norm() + 1e-7, name
    assert torch.equal(unpatch(model)(**given).logits, before.logits)


@pytest.mark.slow
def test_gradients_have_jaxs_bits(device, arithmetic, tmp_path):
    (model := random_model(num_hidden_layers=1, **EXPERTS).bfloat16()).save_pretrained(tmp_path)
    found, reference = gradients(model, scored(patch(model.to(device)), "left")), Transformer(tmp_path)
    grads = nnx.grad(lambda own: jnp.concatenate(own.logprobs(SEQUENCES, arithmetic=arithmetic)).sum())(reference)
    expected = nnx.merge(nnx.graphdef(reference), grads).state_dict()
    for joined, parts in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
        own = [expected.pop(f"model.layers.0.mlp.experts.{e}.{x}_proj.weight") for e in range(11) for x in parts]
        expected[f"model.layers.0.mlp.experts.{joined}"] = np.stack(own).reshape(11, -1, own[0].shape[1])
    assert_all_same(found, expected)


def test_the_entropys_gradient_is_that_of_the_unpatched_model():
    model = random_model()
    ids = torch.tensor(SEQUENCES[:1])
    expected = gradients(model, torch.distributions.Categorical(logits=model(ids).logits[:, :-1] / 0.3).entropy())
    _, entropies = logprobs(patch(model), ids, temperature=0.3, top_k=3, entropy=True)
    for name, grad in gradients(model, entropies).items():
        assert (grad - expected[name]).norm() < 1e-3 * expected[name].norm(), name


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_changes_no_bit(reentrant):
    model = patch(random_model(**EXPERTS).bfloat16()).train()
    expected, calls, other = gradients(model, scored(model)), [], copy.deepcopy(model)
    other.gradient_checkpointing_enable({"use_reentrant": reentrant})
    other.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    assert_all_same(gradients(other, scored(other)), expected)
    assert len(calls) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields",
    [GPT_OSS | {"num_local_experts": 4, "swiglu_limit": 99.0}, DEEPSEEK_V2, DEEPSEEK_V3],
    ids=["gpt_oss", "v2", "v3"],
)
def test_in_bfloat16_the_gradients_of_sinks_and_latents_err_at_most_twice_as_much_as_transformers(fields):
    model = random_model(**fields, num_hidden_layers=1).bfloat16()  # no rounding changes a route or a clamp
    model.set_experts_implementation("eager")
    ids = torch.arange(5, 205, 2)[None]

    def gradients_of(model):
        return gradients(model, model(ids).logits.double().log_softmax(-1)[0, :-1].gather(1, ids[:, 1:].T))

    true = gradients_of(copy.deepcopy(model).double())
    theirs = gradients_of(copy.deepcopy(model))
    ours = gradients_of(patch(model))
    for name in (name for name in true if ".self_attn." in name and "bias" not in name):
        our_error, their_error = ((grads[name] - true[name]).norm() for grads in (ours, theirs))
        assert our_error < min(2 * their_error, 0.1 * true[name].norm()), name


def test_a_backward_pass_leaves_no_tensor_for_the_garbage_collector():
    model, counts = patch(random_model().bfloat16()), []
    gc.disable()
    try:
        for _ in range(3):
            scored(model).sum().backward()
            counts.append(sum(type(x) is torch.Tensor for x in gc.get_objects()))
    finally:
        gc.enable()
    assert counts[1] == counts[2]
