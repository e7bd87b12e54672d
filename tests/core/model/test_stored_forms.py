"""Each form in which transformers loads a checkpoint gives its logprobs, or is refused by name."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from samesum import Engine, InputError, jax_reference
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.scheduling.requests import Request
from tests.checkpoints import EXPERTS, FP8_FORMATS, logprobs_in, random_model, save_small, save_tokenizer
from tests.serving import on_torch

TOKENS = tuple((7 * i * i + 3) % 100 for i in range(40))
HEAD, EMBEDDING, UP = "lm_head.weight", "model.embed_tokens.weight", "model.layers.1.mlp.up_proj.weight"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GRANITE = {"model_type": "granitemoe", "num_local_experts": 5, "num_experts_per_tok": 5, "attention_multiplier": 0.1}


class Saved:
    """A checkpoint as transformers saved it, to be edited."""

    def __init__(self, folder, **fields):
        random_model(**fields).save_pretrained(folder)
        self.folder, self.weights = folder, load_file(folder / "model.safetensors")

    def config(self, *dropped, **changed):
        fields = json.loads((self.folder / "config.json").read_text()) | changed
        self.json("config.json", {name: value for name, value in fields.items() if name not in dropped})

    def json(self, name, fields):
        (self.folder / name).write_text(json.dumps(fields))

    def save(self, weights, name="model.safetensors"):
        (self.folder / name).parent.mkdir(exist_ok=True)
        save_file({key: x for key, x in weights.items() if x is not None}, self.folder / name, {"format": "pt"})

    def shards(self, files, weight_map=None, name="model.safetensors.index.json"):
        for file, weights in files.items():
            self.save(weights, file)
        named = {key: file for file, weights in files.items() for key in weights} | (weight_map or {})
        self.json(name, {"metadata": {}, "weight_map": {key: file for key, file in named.items() if file}})

    def doubled(self):
        return {name: 2 * x for name, x in self.weights.items()}

    def only_shards(self, *arguments):
        (self.folder / "model.safetensors").unlink()
        self.shards(*arguments)


def named_file(saved):
    saved.save(saved.doubled(), "other/weights.safetensors")
    saved.config(transformers_weights="other/weights.safetensors")


def named_index(saved):
    saved.shards({"a.safetensors": saved.doubled()}, name="mine.safetensors.index.json")
    saved.config(transformers_weights="mine.safetensors.index.json")


def tied(change):
    def edit(saved):
        saved.config(tie_word_embeddings=True)
        saved.save(saved.weights | change(saved.weights))

    return edit


def renamed(rename):
    return lambda saved: saved.save({rename(name): x for name, x in saved.weights.items()})


def edited(*dropped, **fields):
    return lambda saved: saved.config(*dropped, **fields)


def fused(saved):
    saved.save({name: x.numpy() for name, x in load(saved.folder).state_dict().items()})


# Each with its fields, its edit, and the words of its warning.
FORMS = {
    "a stale index beside one file": ({}, lambda s: s.shards({"a.safetensors": s.doubled()}), None),
    "a tensor that the index leaves out": ({}, lambda s: s.only_shards({"a.safetensors": s.weights}, {UP: None}), None),
    "a file that the config names": ({}, named_file, None),
    "an index that the config names": ({}, named_index, None),
    "a tied head that differs": ({}, tied(lambda _: {}), "lm_head.weight differs"),
    "a tied head stored twice": ({}, tied(lambda weights: {HEAD: weights[EMBEDDING].copy()}), None),
    "a tied head with no embedding": ({}, tied(lambda _: {EMBEDDING: None}), None),
    "no prefix": ({}, renamed(lambda name: name.removeprefix("model.")), None),
    "a second prefix": ({}, renamed(lambda name: f"model.{name}"), None),
    "a base model": ({"tie_word_embeddings": True}, lambda s: load(s.folder).model.save_pretrained(s.folder), None),
    "a tensor with no use": ({}, lambda s: s.save(s.weights | {"value.weight": s.weights[UP]}), "value.weight"),
    "biases that the config denies": ({"attention_bias": True}, edited(attention_bias=False), "k_proj.bias"),
    "more layers than the config has": ({}, edited(num_hidden_layers=1), "model.layers.1"),
    "code of its own": ({}, edited(auto_map={"AutoModelForCausalLM": "mine.Model"}), "auto_map"),
    "theta at the top": ({}, edited("rope_parameters", rope_theta=50.0), None),
    "theta in two places": (
        {},
        edited(rope_parameters={"rope_type": "default", "rope_theta": 9.0}, rope_theta=50),
        None,
    ),
    "theta beside the parameters": ({}, edited(rope_parameters={"rope_type": "default"}, rope_theta=50.0), None),
    "rope_scaling beside the parameters": ({}, edited(rope_scaling=LLAMA3, rope_theta=50.0), None),
    "the original context at the top": (
        {},
        edited(rope_parameters=LLAMA3 | {"original_max_position_embeddings": 64}, original_max_position_embeddings=16),
        None,
    ),
    "a window that is off": (
        {"model_type": "qwen2"},
        edited("layer_types", sliding_window=4, max_window_layers=0),
        None,
    ),
    "no window": (EXPERTS, edited(use_sliding_window=True, sliding_window=None), None),
    "the experts' count under its other name": (EXPERTS, edited("num_local_experts", num_experts=11), None),
    "experts as they lie in memory": (EXPERTS, fused, None),
    "granite's experts as they lie in memory": (GRANITE, fused, None),
}


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, trust_remote_code=False)


def ours(ranks, model):
    return on_torch(ranks, model, [Request(TOKENS)], dtype="float32")[0].logprobs


@pytest.mark.parametrize("form", FORMS)
def test_it_gives_the_logprobs_of_transformers(cpu_ranks, tmp_path, form):
    fields, edit, warning = FORMS[form]
    edit(Saved(tmp_path, **fields))
    with warnings.catch_warnings(record=True, action="always") as caught:
        checkpoint = open_checkpoint(tmp_path)
    assert [warning in str(each.message) for each in caught] == ([True] if warning else [])
    np.testing.assert_allclose(ours(cpu_ranks, checkpoint), logprobs_in(load(tmp_path), TOKENS), rtol=0, atol=1e-3)


@pytest.mark.parametrize("stale", ["a.safetensors", "z.safetensors"])
def test_of_two_copies_the_one_that_the_index_names_counts(cpu_ranks, tmp_path, stale):
    saved, expected = Saved(tmp_path), logprobs_in(load(tmp_path), TOKENS)
    rest = {name: x for name, x in saved.weights.items() if name != HEAD}
    files = {"m.safetensors": rest, stale: {UP: 2 * rest[UP], HEAD: saved.weights[HEAD]}}
    saved.only_shards(files, {UP: "m.safetensors"})
    with pytest.warns(UserWarning, match=f"several files hold {UP}"):
        np.testing.assert_allclose(ours(cpu_ranks, tmp_path), expected, rtol=0, atol=1e-3)
    saved.shards(files, {UP: None})
    with pytest.raises(InputError, match="names none of them"):
        open_checkpoint(tmp_path)


def adapter_alone(saved):
    (saved.folder / "config.json").rename(saved.folder / "adapter_config.json")


REFUSED = {
    "adapter_config.json": lambda s: s.json("adapter_config.json", {"peft_type": "LORA", "r": 4, "lora_alpha": 8}),
    "adapter": adapter_alone,
    "distributed checkpoint": lambda s: s.save(s.weights, "shard-00001-model-00001-of-00001.safetensors"),
    "transformers_weights": edited(transformers_weights="../model.safetensors"),
    "has no other.safetensors": edited(transformers_weights="other.safetensors"),
    "configuration_files": edited(configuration_files=["config.5.0.json"]),
    "per_layer_config": edited(per_layer_config={"1": {"intermediate_size": 8}}),
    "both stand for": lambda s: s.save(s.weights | {UP.removeprefix("model."): s.weights[UP]}),
    "pickled": lambda s: s.only_shards({}, {UP: "pytorch_model.bin"}),
    "has no b.safetensors": lambda s: s.only_shards({"a.safetensors": s.weights}, {UP: "b.safetensors"}),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_it_is_refused_by_name(tmp_path, cause):
    REFUSED[cause](Saved(tmp_path))
    with pytest.raises(InputError, match=cause):
        open_checkpoint(tmp_path)


@pytest.mark.filterwarnings("error")
def test_the_layers_that_are_cut_off_need_no_warning(tmp_path):
    assert open_checkpoint(save_small(tmp_path), layers=1).spec.layers == 1


@pytest.mark.parametrize("layout", ["apart", "fused"])
def test_granite_in_fp8(cpu_ranks, tmp_path, layout):
    saved, stored, dequantized = Saved(tmp_path, **GRANITE), {}, {}
    for name, weight in saved.weights.items():
        stored[name] = dequantized[name] = weight
        if name.endswith(("_proj.weight", "_linear.weight")):
            rows = weight.reshape(-1, weight.shape[-1])
            values, scales = map(np.array, jax_reference.quantize_weight(rows, scheme="fp8-token"))
            stored[name], stored[f"{name}_scale"] = values.reshape(weight.shape), scales.reshape(*weight.shape[:-1], 1)
            dequantized[name] = stored[name].astype(np.float32) * stored[f"{name}_scale"]
    for name in [name for name in stored if "_linear." in name] if layout == "apart" else ():
        layer, _, kind = name.rsplit(".", 2)
        projections = ("gate", "up") if "input_linear" in name else ("down",)
        for expert, whole in enumerate(stored.pop(name)):
            for projection, part in zip(projections, np.split(whole, len(projections)), strict=True):
                stored[f"{layer}.experts.{expert}.{projection}_proj.{kind}"] = part.copy()
    saved.save(dequantized)
    expected = logprobs_in(load(tmp_path), TOKENS)
    saved.save(stored)
    saved.config(quantization_config=FP8_FORMATS["compressed-tensors, tokens"][1])
    with warnings.catch_warnings(action="error"):
        model = jax_reference.Transformer(checkpoint := open_checkpoint(tmp_path), dtype="float32")
    in_float64 = torch.tensor(jax_reference.float64_logits(model, TOKENS)).log_softmax(-1)
    np.testing.assert_allclose(in_float64[range(39), list(TOKENS[1:])], expected, rtol=0, atol=1e-3)
    assert np.std(ours(cpu_ranks, checkpoint) - expected) < 0.3 * np.std(expected)


def test_added_tokens_are_those_of_the_auto_tokenizer(tmp_path):
    path = save_tokenizer(save_small(tmp_path, vocab_size=101)) / "tokenizer_config.json"
    added = {"added_tokens_decoder": {"100": {"content": "<tool>", "special": True}}}
    path.write_text(json.dumps(json.loads(path.read_text()) | added))
    tokens = Engine(tmp_path, device="cpu").encode("the cat<tool> sat")
    assert tokens == transformers.AutoTokenizer.from_pretrained(tmp_path).encode("the cat<tool> sat") and 100 in tokens


def test_a_tokenizers_own_code_is_never_run(samesum):
    folder = save_tokenizer(save_small(Path("model")))
    (folder / "mine.py").write_text("open('ran', 'w')")
    fields = {"tokenizer_class": "Mine", "auto_map": {"AutoTokenizer": ["mine.Mine", "mine.Mine"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(fields))
    status, _, err = samesum("generate", "--model", folder, "--prompt", "a", "--device", "cpu")
    assert status == 2 and "custom code" in err and not Path("ran").exists()


@pytest.mark.parametrize(
    ("file", "settings", "call", "named"),
    [
        ("generation_config.json", {"repetition_penalty": 2.0}, (), "repetition_penalty=2.0"),
        ("config.json", {"no_repeat_ngram_size": 2}, (), "no_repeat_ngram_size=2"),
        ("generation_config.json", {"do_sample": True, "temperature": 0.7}, (), "do_sample=True, temperature=0.7"),
        ("generation_config.json", {"temperature": 0.7, "top_k": 5}, ("--temperature", 1), "applied: top_k=5"),
        ("generation_config.json", {"repetition_penalty": 1.0, "top_k": 5, "bos_token_id": 1}, (), None),
    ],
)
def test_a_generation_setting_that_is_not_applied_is_named(samesum, file, settings, call, named):
    folder = save_small(Path("model"), num_hidden_layers=1, **(settings if file == "config.json" else {}))
    (folder / file).exists() or (folder / file).write_text(json.dumps(settings))
    Path("p.jsonl").write_text("[1, 2]")
    flags = ("--model", folder, "--prompts", "p.jsonl", "--backend", "jax", "--device", "cpu", "--max-tokens", 1)
    status, _, err = samesum("generate", *flags, *call)
    assert status == 0 and (err.startswith("warning: ") and named in err if named else not err)


def test_a_dtype_that_the_config_leaves_out_is_reported(tmp_path):
    engine = Engine(save_small(tmp_path, num_hidden_layers=1, dtype=None), backend="jax", device="cpu")
    with pytest.warns(UserWarning, match="weights in float32 .* runs in bfloat16"):
        engine.score([[1, 2]])
