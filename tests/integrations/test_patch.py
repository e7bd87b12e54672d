"""A patched model of transformers has the engine's logprobs."""

import itertools

import pytest
import torch
import transformers

from samesum import Engine
from samesum.integrations.transformers import logprobs, patch
from samesum.testing import assert_same_bits
from samesum.torch_backend.nn import CausalLM
from tests.checkpoints import (
    EXPERTS,
    multimodal_mistral,
    random_model,
)
from tests.patched_models import FAMILIES, SEQUENCES, gradients, padded, scored

pytestmark = pytest.mark.usefixtures("borrowed_ranks")


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_are_the_engines_with_any_padding_and_under_autocast(family, device, tmp_path):
    (masters := patch(random_model(**FAMILIES[family] | {"model_type": family}))).save_pretrained(tmp_path)
    ours = CausalLM.from_pretrained(tmp_path, dtype="bfloat16", device=device)
    with torch.autocast(device, torch.bfloat16), torch.no_grad():
        assert_same_bits(scored(masters.to(device), "left"), torch.cat(ours.logprobs(SEQUENCES)))

    (model := masters.bfloat16()).save_pretrained(tmp_path)
    expected = torch.cat(CausalLM.from_pretrained(tmp_path, device=device).logprobs(SEQUENCES, temperature=0.6))
    for side in ("left", "right"):
        assert_same_bits(scored(model, side, temperature=0.6), expected)
    ids = torch.tensor([list(itertools.chain(*SEQUENCES))], device=device)
    positions = torch.cat([torch.arange(len(own)) for own in SEQUENCES]).to(device)
    packed = logprobs(model, ids, position_ids=positions[None], temperature=0.6)[0]
    assert_same_bits(packed[positions[1:] > 0], expected)


@pytest.mark.slow
def test_a_multimodal_model_whose_decoder_is_of_another_family(tmp_path):
    model = patch(multimodal_mistral())
    model.save_pretrained(tmp_path)
    assert_same_bits(scored(model), torch.cat(CausalLM.from_pretrained(tmp_path, device="cpu").logprobs(SEQUENCES)))


@pytest.mark.parametrize("fields", [{"attention_bias": True, "mlp_bias": True, "model_type": "llama"}, EXPERTS])
def test_weights_in_float16_are_rounded_under_bfloat16_autocast(fields, tmp_path):
    (model := patch(random_model(**fields).half())).save_pretrained(tmp_path)
    ours = CausalLM.from_pretrained(tmp_path, dtype="bfloat16", device="cpu")
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_bits(found := scored(model), torch.cat(ours.logprobs(SEQUENCES)))
    assert all(x.dtype == torch.float16 and x.any() for x in gradients(model, found).values())


def test_a_sample_has_the_logprobs_that_it_was_drawn_with_after_a_step(tmp_path):
    (model := patch(random_model())).save_pretrained(tmp_path)
    with torch.autocast("cpu", torch.bfloat16), Engine(tmp_path, tp=3, dtype="bfloat16", device="cpu") as engine:
        scored(model).sum().backward()
        torch.optim.AdamW(model.parameters(), lr=0.01).step()
        engine.load_weights(model.named_parameters())
        [sample] = engine.generate([SEQUENCES[0]], max_tokens=5, temperature=1.3, logprobs_mode="processed_logprobs")
        found = logprobs(model, torch.tensor([SEQUENCES[0] + sample.token_ids]), temperature=1.3)
    assert found[0, -5:].tolist() == sample.logprobs


FILTERS = {"temperature": 1.3, "top_k": 20, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.5}


def test_logprobs_under_filters_and_entropies_are_the_engines_with_any_padding(device, tmp_path):
    (model := patch(random_model().bfloat16())).save_pretrained(tmp_path)
    with Engine(tmp_path, tp=2, device=device) as engine:
        samples = engine.generate(SEQUENCES, max_tokens=5, logprobs_mode="processed_logprobs", **FILTERS)
        sequences = [sample.prompt_token_ids + sample.token_ids for sample in samples]
        scores = engine.score(sequences, entropy=True, **FILTERS)
    for side in ("right", "left"):
        ids, mask = padded(side, sequences, device)
        processed, entropies = logprobs(model.to(device), ids, mask, entropy=True, **FILTERS)
        real = (mask[:, 1:] & mask[:, :-1]).bool()
        assert processed[real].tolist() == [value for score in scores for value in score.logprobs]
        assert entropies[real].tolist() == [value for score in scores for value in score.entropies]
        assert not entropies[~real].any()
    assert processed[:, -5:].tolist() == [sample.logprobs for sample in samples]


@pytest.mark.slow
def test_the_whole_smollm2(device, smollm2):
    model = patch(transformers.AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.bfloat16).to(device))
    with Engine(smollm2, tp=2, device=device) as engine:
        scores = engine.score(["The order of a sum decides its last bits.", "Hello there"])
    ids, mask = padded("left", [score.token_ids for score in scores], device)
    found = logprobs(model, ids, mask)
    assert found[mask[:, :-1].bool()].tolist() == scores[0].logprobs + scores[1].logprobs
    assert all(x.isfinite().all() and x.any() for x in gradients(model, found).values())
