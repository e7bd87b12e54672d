"""A patched model with gated delta layers has the engine's logprobs, and the gradients of transformers and of PEFT."""

import copy

import peft
import pytest
import torch

from samesum import Engine, InputError
from samesum.integrations.transformers import logprobs, patch
from tests.hybrids import HYBRIDS, random_hybrid

pytestmark = [pytest.mark.usefixtures("borrowed_ranks"), pytest.mark.filterwarnings("ignore::UserWarning")]
large = pytest.mark.large

PROMPT = [7 * index % 190 for index in range(64)]
SEQUENCES = [[*PROMPT, 1, 2, 3], [*PROMPT, 4, 5, 6]]
DELTA_PROJECTIONS = r".*linear_attn\.(in_proj_\w+|out_proj)"


def with_lora(model):
    config = peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, target_modules=DELTA_PROJECTIONS)
    return peft.get_peft_model(model, config)


def gradients(model, scores):
    scores.sum().backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


@large
@pytest.mark.parametrize("family", HYBRIDS)
def test_the_logprobs_are_the_engines_with_and_without_an_adapter(family, device, tmp_path):
    base = random_hybrid(family).bfloat16()
    base.save_pretrained(tmp_path)
    model = patch(with_lora(base.to(device)))
    tokens = PROMPT[:12]
    with Engine(tmp_path, tp=2, device=device) as engine:
        engine.load_adapter("learned", model)
        adapted, plain = engine.score([tokens, tokens], adapter=["learned", None])
    ids = torch.tensor([tokens], device=device)
    assert logprobs(model, ids)[0].tolist() == adapted.logprobs != plain.logprobs
    with model.disable_adapter(), torch.no_grad():
        assert logprobs(model, ids)[0].tolist() == plain.logprobs


@pytest.mark.parametrize(
    ("family", "adapted"),
    [
        pytest.param("qwen3_5", False, marks=pytest.mark.slow),
        pytest.param("qwen3_5_moe", True, marks=large),
        pytest.param("qwen3_next", False, marks=large),
        pytest.param("qwen3_next", True, marks=large),
    ],
)
def test_in_fp32_the_gradients_over_a_shared_prompt_are_those_of_transformers(family, adapted):
    model = with_lora(random_hybrid(family)) if adapted else random_hybrid(family)
    patched = patch(copy.deepcopy(model), share_prefixes=True)
    patched.gradient_checkpointing_enable({"use_reentrant": False})
    ids = torch.tensor(SEQUENCES)
    expected_scores = model(ids, use_cache=False).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    scores = logprobs(patched.train(), ids)
    torch.testing.assert_close(scores, expected_scores, rtol=0, atol=1e-3)

    expected = gradients(model, expected_scores)
    actual = gradients(patched, scores)
    assert actual.keys() == expected.keys()
    for name, grad in expected.items():
        if "linear_attn" in name:
            assert (actual[name] - grad).norm() < 2e-3 * grad.norm(), name


def test_a_hook_on_the_convolution_is_refused():
    model = random_hybrid("qwen3_next")
    model.model.layers[0].linear_attn.conv1d.register_forward_hook(lambda *_: None)
    with pytest.raises(InputError, match="conv1d has a hook"):
        patch(model)


def test_a_rounded_a_log_is_restored_if_it_is_frozen_and_brings_a_warning_if_not(tmp_path):
    saved = random_hybrid("qwen3_5")
    saved.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="has rounded the fp32 A_log"):
        patch(type(saved).from_pretrained(tmp_path, dtype=torch.bfloat16))
    model = patch(with_lora(type(saved).from_pretrained(tmp_path, dtype=torch.bfloat16)))
    with Engine(tmp_path, dtype="bfloat16", device="cpu") as engine:
        engine.load_adapter("learned", model)
        [score] = engine.score([PROMPT[:20]], adapter="learned")
    assert logprobs(model, torch.tensor([PROMPT[:20]]))[0].tolist() == score.logprobs
