"""A family is a function from a config to a spec, ours or a user's."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import transformers

import samesum
from samesum import Engine, InputError, families
from samesum.core.model import family
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.model.family import read_spec
from samesum.core.scheduling.requests import Request
from samesum.testing import assert_same_bits
from tests.checkpoints import FIELDS, logprobs_in, random_model, save_small
from tests.serving import on_jax, on_torch

BUILT_IN = ("gemma3_text", "gpt_oss", "granitemoe", "llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe")
BUILT_IN += ("granite", "ministral", "ministral3", "phi3", "smollm3")
TOKENS = tuple(range(5, 60))
SEED_OSS = """
from samesum.families import Family

def read(config):
    return config.model([config.block(config.attention(qkv_bias=True), config.mlp())] * config.layers)

FAMILY = Family(model_type="seed_oss", architecture="SeedOss", read=read)
"""


@pytest.fixture(autouse=True)
def _forgets_registered_families(monkeypatch):
    monkeypatch.setattr(family, "_registered", {})


def register_llama_with(change):
    def read(config):
        return config.model([change(config.block(config.attention(), config.mlp(bias=True)))] * config.layers)

    families.register(families.Family(model_type="mine", architecture="Mine", read=read))


@pytest.mark.parametrize("model_type", BUILT_IN)
def test_a_field_that_is_left_out_means_what_it_does_in_transformers(model_type):
    given = {"num_hidden_layers": 30, "hidden_size": 1024, "intermediate_size": 8, "num_attention_heads": 32}
    given |= {"vocab_size": 9, "use_sliding_window": True}
    filled = transformers.AutoConfig.for_model(model_type, **given).to_dict()
    assert read_spec(given | {"model_type": model_type}) == read_spec(filled)


def test_only_its_own_file_and_the_presets_name_a_family():
    sources = [path for folder in ("core", "jax_reference", "torch_backend") for path in _python_files(folder)]
    # Formats of tool calls have the names of vLLM's parsers, and follow from the chat template, not from the family.
    sources = [path for path in sources if not path.match("text/replies/formats.py")]
    assert len(sources) > 100
    naming = [path for path in sources if re.search(rf"[\"']({'|'.join(BUILT_IN)})[\"']", path.read_text())]
    assert sorted(path.stem for path in naming) == sorted([*BUILT_IN, "presets"])


def _python_files(folder):
    return (Path(samesum.__file__).parent / folder).resolve().rglob("*.py")


def test_another_package_adds_a_family_through_an_entry_point(tmp_path, monkeypatch):
    model = random_model(model_type="seed_oss")
    model.save_pretrained(folder := tmp_path / "model")
    with pytest.raises(InputError, match=r"model_type 'seed_oss' is not supported.*register a family"):
        Engine(folder)
    (tmp_path / "my_seed.py").write_text(SEED_OSS)
    (info := tmp_path / "my_seed-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: my-seed\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[samesum.families]\nseed_oss = my_seed:FAMILY\n")
    monkeypatch.syspath_prepend(tmp_path)
    [score] = Engine(folder, backend="jax", device="cpu", dtype="float32").score([TOKENS])
    np.testing.assert_allclose(score.logprobs, logprobs_in(model, TOKENS), atol=1e-4)


def test_the_ranks_run_a_family_that_only_the_caller_knows(cpu_ranks, tmp_path):
    register_llama_with(lambda block: replace(block, residual_scale=0.3))
    scaled = save_small(tmp_path / "scaled", model_type="mine")
    [ours], [reference] = on_torch(cpu_ranks, scaled, [Request(TOKENS)], tp=3), on_jax(scaled, [Request(TOKENS)])
    assert_same_bits(np.float32(ours.logprobs), np.float32(reference.logprobs))

    model = transformers.AutoModelForCausalLM.from_pretrained(
        save_small(tmp_path / "plain", mlp_bias=True), dtype="float32"
    )
    for name, parameter in model.named_parameters():
        if "o_proj" in name or "down_proj" in name:
            parameter.data *= 0.3
    [wide] = on_jax(scaled, [Request(TOKENS)], dtype="float32")
    np.testing.assert_allclose(wide.logprobs, logprobs_in(model, TOKENS), atol=1e-4)


LATENT = families.LatentSpec(kv_rank=16, query_rank=None, rope_size=4, value_size=8)


@pytest.mark.parametrize(
    ("attention", "block", "cause"),
    [
        ({"latent": LATENT, "kv_heads": 1, "window": 5}, {}, "latent attention with window"),
        ({}, {"output_norms": True, "residual_scale": 2}, "output_norms"),
    ],
)
def test_a_part_that_no_backend_has_is_refused_by_name(tmp_path, attention, block, cause):
    register_llama_with(lambda given: replace(given, attention=replace(given.attention, **attention), **block))
    (tmp_path / "config.json").write_text(json.dumps(FIELDS | {"model_type": "mine"}))
    with pytest.raises(InputError, match=f"{cause}.* not supported"):
        open_checkpoint(tmp_path, load_format="dummy")


def test_blocks_may_differ_in_every_size(cpu_ranks, samesum, tmp_path):
    first = families.BlockSpec(
        attention=families.AttentionSpec(heads=4, kv_heads=1, head_size=24, qk_norm_eps=1e-3, rope=families.Rope(50)),
        mixer=families.ExpertsSpec(count=3, chosen=2, width=40),
    )
    read = lambda config: config.model([first, config.block(config.attention(), config.mlp())])  # noqa: E731
    families.register(families.Family(model_type="mine", architecture="Mine", read=read))
    folder, requests = save_small(tmp_path / "model", model_type="mine"), [Request(TOKENS), Request(TOKENS[:3], 3)]
    assert on_torch(cpu_ranks, folder, requests, tp=3) == on_jax(folder, requests)
    [rank] = json.loads(samesum("plan", folder, "--json").out)["ranks"]
    assert rank["kv_bytes_per_token"] == 2 * 2 * (1 * 24 + 3 * 16)
