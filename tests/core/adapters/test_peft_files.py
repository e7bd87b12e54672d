"""Reading PEFT's adapters. What we read is compared with what PEFT merges into the weights."""

import json
import warnings

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from samesum import Engine, InputError, LoRA
from samesum.core.model.checkpoint import open_checkpoint
from samesum.engine import loaded_model
from tests.checkpoints import DEEPSEEK_V3, EXPERTS, save_small, save_tokenizer
from tests.peft_models import CASES, save_case

Q = "base_model.model.model.layers.0.self_attn.q_proj"


def version(engine, name=None):
    return loaded_model(engine).adapters.chosen(name)


@pytest.mark.parametrize("case", CASES)
def test_the_terms_add_up_to_what_peft_merges(case, tmp_path):
    model = save_case(case, tmp_path)
    engine = Engine(tmp_path / "adapter", device="cpu")
    engine.load_adapter("in memory", model)
    assert version(engine, "in memory") == version(engine)

    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    base, merged = open_checkpoint(tmp_path / "base"), open_checkpoint(tmp_path / "merged")
    terms = dict(version(engine).terms)
    for name in base.files:
        change = merged.read(name, "float32") - base.read(name, "float32")
        a, b, scale = terms.pop(name.removesuffix(".weight"), (np.zeros((1, 1)), np.zeros((1, 1)), 0))
        assert np.abs(change - scale * (b @ a)).max() < 1e-6, name
    assert not terms


def write_adapter(folder, tensors=(), **fields):
    folder.mkdir(exist_ok=True)
    matrices = {f"{Q}.lora_A.weight": np.ones((2, 72), "f4"), f"{Q}.lora_B.weight": np.ones((144, 2), "f4")}
    matrices = {name: values for name, values in (matrices | dict(tensors)).items() if values is not None}
    save_file(matrices, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 6} | fields))
    return folder


def pair(module, rank, outputs, inputs):
    return {
        f"{module}.lora_A.weight": np.ones((rank, inputs), "f4"),
        f"{module}.lora_B.weight": np.arange(outputs * rank, dtype="f4").reshape(outputs, rank) % 7,
    }


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_small(tmp_path_factory.mktemp("base"), **EXPERTS)


@pytest.mark.parametrize(
    ("tensors", "fields", "message"),
    [
        ({}, {"use_dora": True}, "DoRA is not supported"),
        ({}, {"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({}, {"bias": "all"}, "biases"),
        ({}, {"lora_bias": True}, "lora_bias"),
        ({}, {"init_lora_weights": "pissa_niter_4"}, "changes the base weights"),
        ({}, {"alora_invocation_tokens": [1, 2]}, "alora_invocation_tokens"),
        ({}, {"a_later_feature": {"on": 1}}, "a_later_feature"),
        ({}, {"peft_type": "IA3"}, "only LORA"),
        ({}, {"task_type": "SEQ_CLS"}, "CAUSAL_LM"),
        ({}, {"r": 3}, r"has shape \[2, 72\], but .* imply \[3, 72\]"),
        (pair(Q, 17, 144, 72), {"r": 17}, "rank is 17, and max_lora_rank is 16"),
        (pair(Q, 2, 128, 72), {}, r"lora_B.weight has shape \[128, 2\]"),
        (pair("model.layers.0.mlp.experts", 22, 80, 73), {}, r"experts.lora_A.weight has shape \[22, 73\]"),
        (pair("model.layers.2.self_attn.q_proj", 2, 144, 72), {}, "no projection model.layers.2"),
        (pair("model.layers.0.self_attn.qkv_proj", 2, 240, 72), {}, "q_proj has two adapters"),
        (pair("base_model.model.lm_head", 2, 211, 72), {}, "embedding or the head"),
        ({"model.embed_tokens.lora_embedding_A": np.ones((2, 211), "f4")}, {}, "embedding or the head"),
        ({f"{Q}.lora_magnitude_vector": np.ones(144, "f4")}, {}, "lora_magnitude_vector is no lora_A"),
        ({"model.embed_tokens.weight": np.ones((211, 72), "f4")}, {}, "a weight of the model itself"),
        ({f"{Q}.lora_B.weight": None}, {}, "lora_B.weight is missing"),
        ({f"{Q}.lora_A.weight": np.ones((2, 72), "i4")}, {}, "dtype"),
        ({f"{Q}.lora_A.weight": np.full((2, 72), 1e5, "f4")}, {}, "not finite in float16"),
        ({f"{Q}.lora_B.weight": np.full((144, 2), np.nan, "f4")}, {}, "lora_B of .* not finite"),
    ],
)
def test_what_we_do_not_apply_is_refused_by_name_and_changes_nothing(base, tmp_path, tensors, fields, message):
    engine = Engine(base, device="cpu", dtype="float16", lora_modules={"a": write_adapter(tmp_path / "good")})
    before = version(engine, "a")
    with pytest.raises(InputError, match=message):
        engine.load_adapter("a", write_adapter(tmp_path / "bad", tensors, **fields))
    assert version(engine, "a") is before


def test_an_adapter_on_the_absorbed_projection_is_refused(tmp_path):
    engine = Engine(save_small(tmp_path, **DEEPSEEK_V3), device="cpu")
    with pytest.raises(InputError, match="adapter on kv_b_proj"):
        engine.load_adapter("a", pair("model.layers.0.self_attn.kv_b_proj", 2, 396, 48), lora=LoRA(r=2))


def test_a_pickled_adapter_is_not_read(base, tmp_path):
    (write_adapter(tmp_path) / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    with pytest.raises(InputError, match="pickled"):
        Engine(base, device="cpu").load_adapter("a", tmp_path)


def test_a_state_dict_needs_its_alpha_once_and_is_copied(base, tmp_path):
    engine = Engine(base, device="cpu", dtype="float32", lora_modules=[f"folder={write_adapter(tmp_path)}"])
    tensors = load_file(tmp_path / "adapter_model.safetensors")
    with pytest.raises(InputError, match="does not hold its alpha"):
        engine.load_adapter("a", tensors)
    engine.load_adapter("a", tensors, lora=LoRA(r=2, alpha=6))
    first = version(engine, "a")
    assert first == version(engine, "folder")
    tensors[f"{Q}.lora_B.weight"] *= 2
    engine.load_adapter("a", tensors)
    assert version(engine, "a") != first
    assert [(term.b.max(), term.scale) for v in (first, version(engine, "a")) for term in v.terms.values()] == [
        (1, 3),
        (2, 3),
    ]
    engine.unload_adapter("a")
    assert engine.adapters == ["folder"]
    with pytest.raises(InputError, match="no adapter 'a'; use folder"):
        engine.score([[1, 2]], adapter="a")


def test_a_model_of_peft_gives_the_scales_that_it_has_now(tmp_path):
    model = save_case("qwen3_moe", tmp_path)
    engine = Engine(tmp_path / "adapter", device="cpu")
    engine.load_adapter("same", model)
    assert version(engine, "same") == version(engine)
    for module in model.modules():
        if hasattr(module, "set_scale"):
            module.set_scale("default", 0.5)
    engine.load_adapter("half", model)
    expected = {name: term.scale / 2 for name, term in version(engine).terms.items()}
    assert {name: term.scale for name, term in version(engine, "half").terms.items()} == expected
    with pytest.raises(InputError, match="drop lora"):
        engine.load_adapter("a", model, lora=LoRA())
    with pytest.raises(InputError, match=r"peft_config\['default'\]"):
        engine.load_adapter("a", {}, lora=model.peft_config)


@pytest.mark.parametrize(
    ("file", "text"), [("chat_template.jinja", "{{ 1 }}"), ("tokenizer_config.json", '{"chat_template": "{{ 1 }}"}')]
)
def test_a_chat_template_beside_an_adapter_is_used_or_warned_of(file, text, tmp_path):
    base = save_tokenizer(save_small(tmp_path / "base"), chat_template="{{ 0 }}")
    folder = write_adapter(tmp_path / "adapter", base_model_name_or_path=str(base))
    (folder / file).write_text(text)
    engine = Engine(folder, device="cpu")
    assert engine.tokenizer.chat_template == "{{ 1 }}"
    with warnings.catch_warnings(action="error"):
        engine.load_adapter("again", folder)
    with pytest.warns(match="adapter a has a chat template of its own"):
        Engine(base, device="cpu").load_adapter("a", folder)


def test_experts_may_come_apart_under_mixtrals_names_and_projections_joined(tmp_path):
    engine = Engine(save_small(tmp_path, model_type="mixtral", num_local_experts=3), device="cpu")
    tensors = pair("model.layers.1.block_sparse_moe.experts.2.w3", 4, 300, 72)
    tensors |= pair("model.layers.1.self_attn.qkv_proj", 2, 240, 72)
    engine.load_adapter("a", tensors, lora=LoRA(r=2, alpha=8, rank_pattern={"w3": 4}))
    terms = {name.removeprefix("model.layers.1."): term for name, term in version(engine, "a").terms.items()}
    assert terms["mlp.experts.2.up_proj"].scale == 2
    assert np.array_equal(
        terms["self_attn.k_proj"].b, tensors["model.layers.1.self_attn.qkv_proj.lora_B.weight"][144:192]
    )
    assert len(terms) == 4


def test_an_adapter_as_the_model_gets_slots_of_its_rank_and_is_cut_with_its_base(base, tmp_path):
    tensors = pair(Q, 20, 144, 72) | pair("model.layers.1.self_attn.q_proj", 20, 144, 72)
    folder = write_adapter(tmp_path, tensors, r=20, base_model_name_or_path=str(base))
    engine = Engine(folder, device="cpu", layers=1)
    assert loaded_model(engine).settings.max_lora_rank == 20
    assert list(version(engine).terms) == ["model.layers.0.self_attn.q_proj"]
    with pytest.raises(InputError, match="max_lora_rank is 16"):
        Engine(folder, device="cpu", max_lora_rank=16)
    with pytest.raises(InputError, match=r"base_model_name_or_path in the adapter_config.json .* no model '/gone'"):
        Engine(write_adapter(tmp_path, base_model_name_or_path="/gone"), device="cpu")
    with pytest.raises(InputError, match="has no base_model_name_or_path"):
        Engine(write_adapter(tmp_path), device="cpu")
