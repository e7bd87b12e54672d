"""New weights from GPU tensors. On a CPU the buckets travel as bytes."""

from types import SimpleNamespace

import pytest
import torch

from samesum import Engine, InputError
from samesum.backends.on_ranks import OnRanks
from samesum.torch_backend.runtime import handover
from tests.checkpoints import EXPERTS, GPT_OSS, random_model, save_small

pytestmark = pytest.mark.usefixtures("borrowed_ranks")
PROMPTS, KEYS, NORM = [[5, 17, 200, 3]], "model.layers.0.self_attn.k_proj.weight", "model.norm.weight"


@pytest.fixture(autouse=True)
def _small_buckets(device, monkeypatch):
    monkeypatch.setattr(handover, "BUCKET_BYTES", 1 << 17)
    if device == "cpu":
        monkeypatch.setattr(OnRanks, "takes_directly", lambda _, x: isinstance(x, torch.Tensor))
        monkeypatch.setattr(handover, "SharedBytes", lambda n, _: SimpleNamespace(tensor=torch.zeros(n).byte()))


def on_host(weights):
    return {name: x.detach().cpu().numpy() for name, x in weights.items()}


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (EXPERTS | {"tie_word_embeddings": True}, {"tp": 3}),
        (GPT_OSS, {}),
        ({"attention_bias": True}, {"quantization": "fp8-block"}),
    ],
)
def test_they_give_the_bits_of_a_file_and_write_none(device, tmp_path, config, options):
    folder, model = save_small(tmp_path, **config), random_model(1, **config).to(device)
    with Engine(folder, device=device, **options) as direct, Engine(folder, device=device, **options) as by_file:
        before = direct.generate(PROMPTS, max_tokens=3)
        captures = direct.stats.captures
        direct.load_weights(model)
        by_file.load_weights(on_host(model.state_dict()))
        assert before != direct.generate(PROMPTS, max_tokens=3) == by_file.generate(PROMPTS, max_tokens=3)
        assert direct.stats.captures == captures and not direct._model._scratch
        assert any(by_file._model._scratch.path.iterdir())

        for engine in (direct, by_file):  # the queries and values beside these keys stay as they are
            engine.load_weights(on_host({KEYS: -model.state_dict()[KEYS]}))
        assert direct.score(PROMPTS) == by_file.score(PROMPTS)


def test_ranks_that_start_again_get_them_or_refuse(device, tmp_path, monkeypatch):
    monkeypatch.setattr(handover, "COPIED_BYTES", 4 * 72)
    weights = {NORM: torch.ones(72, device=device), KEYS: torch.randn(72, 48, device=device).T}
    with Engine(save_small(tmp_path), device=device) as engine:
        engine.load_weights(weights)
        expected = engine.score(PROMPTS)
        weights[NORM] += 1  # the engine has a copy of this one
        engine.close()
        assert engine.score(PROMPTS) == expected

        for change in (lambda: weights[KEYS].data.mul_(2), weights.clear):
            keys = weights[KEYS].cpu().clone()
            change()
            engine.close()
            with pytest.raises(InputError, match=f"{KEYS} have changed or gone since; call load_weights again"):
                engine.score(PROMPTS)
            weights[KEYS] = keys.to(device)
            engine.load_weights({KEYS: weights[KEYS]})
            assert engine.score(PROMPTS) == expected


def test_a_buffer_may_be_reused_and_a_refusal_changes_nothing(device, tmp_path):
    names, buffer = (NORM, "model.layers.0.input_layernorm.weight"), torch.ones(72, device=device)
    with Engine(save_small(tmp_path, tie_word_embeddings=True), device=device) as engine:
        engine.load_weights((name, buffer.add_(1)) for name in names)
        reused, table = engine.score(PROMPTS), torch.ones(211, 72, device=device)
        for others, cause in (
            ({KEYS: buffer}, "has shape"),
            ({KEYS: buffer.long()}, "dtype"),
            ({"lm_head.weight": table, "model.embed_tokens.weight": -table}, "this model ties them"),
        ):
            with pytest.raises(InputError, match=cause):
                engine.load_weights({NORM: buffer} | others)
        assert engine.score(PROMPTS) == reused
        engine.load_weights(on_host({names[0]: buffer - 1, names[1]: buffer}))
        assert engine.score(PROMPTS) == reused
