"""A patch follows later changes of its model, and refuses by name what would break its equality with the engine."""

from functools import partial

import pytest
import torch

from samesum import InputError
from samesum.integrations.transformers import logprobs, patch
from samesum.testing import assert_same_bits
from tests.checkpoints import (
    PHI3,
    random_model,
)
from tests.patched_models import padded, scored

pytestmark = pytest.mark.usefixtures("borrowed_ranks")


def test_dropout_on_the_residual_is_refused():
    with pytest.raises(InputError, match="resid_attn_dropout has dropout"):
        patch(random_model(**PHI3, num_hidden_layers=1, resid_pdrop=0.1))


def test_a_sequence_past_the_context_is_refused_as_the_engine_does():
    model = patch(random_model(max_position_embeddings=8))
    ids = torch.arange(16)[None]
    assert logprobs(model, ids, ids >= 8)[0, 8:].all()
    assert logprobs(model, ids, position_ids=ids % 8)[0, :7].all()
    for call in (partial(logprobs, model), model):
        with pytest.raises(InputError, match="9 tokens exceeds the context length of 8"):
            call(ids[:, :9])
    model.config.max_position_embeddings = 16
    assert logprobs(model, ids).all()


class Adapted(torch.nn.Linear):
    __module__ = "peft.tuners.lora.layer"


def replaced(path, module):
    return lambda model: model.set_submodule(path, module)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            replaced("model.layers.1.self_attn.q_proj", Adapted(72, 144)),
            r"layers\.1\.self_attn\.q_proj .*only plain LoRA",
        ),
        (replaced("model.layers.0.mlp.act_fn", torch.nn.Dropout()), "act_fn is a torch.nn.modules.dropout.Dropout"),
        (lambda model: setattr(model.model.layers[0].self_attn, "attention_dropout", 0.1), "self_attn has dropout"),
        (lambda model: model.model.layers[0].mlp.up_proj.register_forward_hook(print), "up_proj has a hook"),
        (lambda model: model.model.layers[0].mlp.up_proj.register_full_backward_pre_hook(print), "up_proj has a hook"),
        (lambda model: setattr(model.model.embed_tokens, "neftune_noise_alpha", 5), "embed_tokens has noise"),
        (lambda model: setattr(model.lm_head, "bias", torch.nn.Parameter(torch.ones(211))), "lm_head.bias has shape"),
        (lambda model: setattr(model.config, "is_causal", False), "is_causal"),
        (lambda model: setattr(model.model.norm, "forward", print), "norm has a forward of another library"),
    ],
)
def test_what_would_break_the_equality_is_refused_before_and_after_the_patch(change, message):
    change(model := random_model())
    with pytest.raises(InputError, match=message):
        patch(model)
    assert "forward" not in vars(model.lm_head)
    change(model := patch(random_model()))
    with pytest.raises(InputError, match=message):
        scored(model)


def test_models_and_inputs_that_it_cannot_take_are_named():
    with pytest.raises(InputError, match="olmo2"):
        patch(random_model(model_type="olmo2"))
    with pytest.raises(InputError, match="is not patched"):
        scored(model := random_model())
    ids = torch.tensor([[4, 5, 6]])
    for options, message in (
        ({"attention_mask": torch.ones(1, 1, 3, 3)}, r"attention_mask is float32\[1, 1, 3, 3\]"),
        ({"attention_mask": torch.tensor([[1, 0, 1]])}, "gap in row 0"),
        ({"attention_mask": torch.tensor([[1, 1, 2]])}, "other than 0 and 1"),
        ({"position_ids": torch.tensor([[0, 1, 5]])}, "jump in row 0"),
        ({"output_attentions": True}, "does not take output_attentions"),
        ({"input_ids": ids + 206}, "hold 211, which is out of range"),
    ):
        with pytest.raises(InputError, match=message):
            patch(model)(**{"input_ids": ids} | options)


def test_the_patch_follows_a_new_vocabulary_and_a_forward_that_was_reset():
    expected = scored(model := patch(random_model().bfloat16()))
    del model.model.norm.forward
    assert_same_bits(scored(model), expected)
    model.resize_token_embeddings(220, mean_resizing=False)
    assert logprobs(model, torch.tensor([[219, 218]])).all()


def test_a_patched_model_follows_a_later_change_of_its_config_and_keeps_its_bits_version():
    model = patch(random_model(model_type="mistral").bfloat16(), bits_version=1)
    before, model.config.sliding_window = scored(model), 2
    expected = scored(patch(random_model(model_type="mistral", sliding_window=2).bfloat16(), bits_version=1))
    assert not torch.equal(before, expected)
    assert_same_bits(scored(model), expected)
    assert_same_bits(scored(patch(model)), expected)
    with pytest.raises(InputError, match="no KV cache"):  # as prefix tuning gives one
        model(padded()[0].abs(), logprobs_with={}, past_key_values=object())


def test_an_array_on_the_config_changes_nothing():
    expected = scored(model := patch(random_model().bfloat16()))
    model.config.class_weights = torch.ones(3)
    for _ in range(2):
        assert_same_bits(scored(model), expected)
