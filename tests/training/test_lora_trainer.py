"""A trainer with an adapter, or with frozen tensors."""

import json
import shutil
import warnings

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from samesum import Engine, InputError, LoRA, Trainer
from samesum.backends.messages import CallFunction
from samesum.core.model.tensors import EMBEDDING, HEAD
from samesum.engine import loaded_model
from samesum.testing import assert_same_bits
from tests.adapter_files import save_random_adapter
from tests.checkpoints import EXPERTS, logprobs_in, save_small
from tests.peft_models import save_base, with_random_adapter
from tests.training.runs import assert_same_states, short, states

pytestmark = pytest.mark.usefixtures("borrowed_ranks")
TOKENS = list(range(5, 140, 9))
Q = "base_model.model.model.layers.0.self_attn.q_proj"
EXPERT_RANKS = {r"experts\.\d+\.\w+": 2, "o_proj": 18, "gate": 3}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_small(tmp_path_factory.mktemp("base"), num_hidden_layers=1, tie_word_embeddings=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trained", "backend"),
    [
        ({"lora": LoRA(r=5, rank_pattern={"o_proj": 18})}, "jax"),
        ({"frozen": ["*embed*", "*k_proj*", "*up_proj.weight"]}, "torch"),
    ],
    ids=["lora", "frozen"],
)
def test_a_run_that_resumes_on_another_layout_ends_in_the_same_bits(trained, backend, small, device, tmp_path):
    options = small("dense", device) | trained | {"pack_tokens": 27}
    with Trainer(**options, backend=backend) as trainer:
        expected = [trainer.step(*short(seed)) for seed in range(3)]
        expected_states = states(trainer)
    with Trainer(**options, tp=2, dp=2) as trainer:
        steps = [trainer.step(*short(seed)) for seed in range(2)]
        trainer.save(tmp_path / "run")
    with Trainer.resume(tmp_path / "run", device=device, tp=3, recompute=True, max_num_batched_tokens=32) as trainer:
        assert [*steps, trainer.step(*short(2))] == expected
        assert_same_states(states(trainer), expected_states)


def test_it_samples_with_what_it_learns_and_an_engine_gets_the_same_bits(base, device, tmp_path):
    with Trainer(base, lora=LoRA(r=3), lr=1e-2, device=device) as trainer:
        untrained = trainer.score([TOKENS])
        for _ in range(2):
            options = {"max_tokens": 3, "temperature": 0.8, "logprobs_mode": "processed_logprobs"}
            [sample] = trainer.generate([list(range(70))], **options)
            step = trainer.step([sample.prompt_token_ids + sample.token_ids], [np.ones(72)], temperature=0.8)
            assert step.logprobs[0][-3:] == sample.logprobs
        trained = trainer.score([TOKENS])
        assert trainer.score([TOKENS], adapter=False) == untrained != trained
        trainer.save(tmp_path)
        torch.save(trainer.state_dict(), tmp_path / "state.pt")
    with Engine(tmp_path, device=device) as engine:
        engine.load_adapter("copy", torch.load(tmp_path / "state.pt", weights_only=True))
        assert engine.score([TOKENS] * 3, adapter=[None, "copy", False]) == [*trained, *trained, *untrained]
    with Trainer.resume(tmp_path, device=device) as trainer:
        assert trainer.score([TOKENS]) == trained


@pytest.mark.parametrize(
    ("case", "fields"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True, "rank_pattern": {"v_proj": 5}}),
        pytest.param(
            "qwen3_moe",
            {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj", "gate.weight"]},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_three_steps_in_float32_match_peft_with_adamw(case, fields, tmp_path, device):
    peft = pytest.importorskip("peft")
    model = with_random_adapter(save_base(case, tmp_path / "base"), **fields)
    model.save_pretrained(tmp_path / "adapter")
    first = {name: tensor.clone() for name, tensor in peft.get_peft_model_state_dict(model).items()}
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    recipe = {"lr": 1e-3, "weight_decay": 0.1, "eps": 1e-5}
    optimizer = torch.optim.AdamW(parameters, **recipe)
    with Trainer(tmp_path / "adapter", dtype="float32", device=device, **recipe) as trainer:
        for seed in range(3):
            optimizer.zero_grad()
            for tokens, weights in zip(*short(seed), strict=True):
                logits = model(torch.tensor([tokens])).logits[0, :-1]
                logprobs = logits.log_softmax(-1)[range(len(weights)), tokens[1:]]
                (-logprobs @ torch.tensor(weights, dtype=torch.float32)).backward()
            norm = torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            assert trainer.step(*short(seed)).grad_norm == pytest.approx(norm.item(), rel=1e-3)
        trainer.save(tmp_path / "run")
    theirs = peft.get_peft_model_state_dict(model)
    reloaded = peft.PeftModel.from_pretrained(save_base(case, tmp_path / "again"), tmp_path / "run")
    ours = peft.get_peft_model_state_dict(reloaded)
    assert ours.keys() == theirs.keys()
    for name, values in theirs.items():
        assert (ours[name] - values).norm() < 0.01 * (values - first[name]).norm(), name


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    ["llama", "qwen3_moe", "mixtral", "granitemoe", "qwen2_moe", "glm4_moe", "gemma3", "mistral3"]
    + [pytest.param(case, marks=pytest.mark.large) for case in ("gpt_oss", "deepseek_v3")],
)
def test_peft_loads_a_save_and_gives_its_logprobs(case, tmp_path):
    peft = pytest.importorskip("peft")
    model = save_base(case, tmp_path / "base")
    patterns = EXPERT_RANKS if case not in ("llama", "gemma3", "mistral3") else {r"1\.mlp\.up_proj": 2}
    lora = LoRA(r=5, alpha=7, use_rslora=True, rank_pattern=patterns, alpha_pattern={r"0\.self_attn\.q_(a_)?proj": 1.5})
    with Trainer(tmp_path / "base", lora=lora, dtype="float32", device="cpu") as trainer:
        [untrained] = trainer.score([TOKENS])
        trainer.step([TOKENS], [np.ones(len(TOKENS) - 1)], lr=0.01)
        [trained] = trainer.score([TOKENS])
        trainer.save(tmp_path / "run")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*_pattern keys did not match")  # those that are there for vLLM
        warnings.filterwarnings("error", ".*missing adapter keys")
        loaded = peft.PeftModel.from_pretrained(model, tmp_path / "run")
    assert np.abs(trained.logprobs - logprobs_in(loaded, TOKENS)).max() < 1e-3
    assert np.abs(np.subtract(trained.logprobs, untrained.logprobs)).max() > 0.1
    with Engine(tmp_path / "run", dtype="float32", device="cpu") as engine:
        assert engine.score([TOKENS]) == [trained]


def test_load_weights_replaces_the_adapter_beside_a_loaded_one_and_refuses_what_does_not_fit(base, tmp_path):
    folder = save_random_adapter(tmp_path / "other", base, seed=0, r=3, target_modules=["q_proj"])
    tensors = load_file(folder / "adapter_model.safetensors")
    with Trainer(base, lora=LoRA(r=3, alpha=4, target_modules=["q_proj"]), max_loras=2, device="cpu") as trainer:
        trainer.load_adapter("other", folder)
        learned, other = trainer.score([TOKENS] * 2, adapter=[None, "other"])
        assert learned != other
        trainer.load_weights(tensors)
        assert trainer.score([TOKENS] * 2, adapter=[None, "other"]) == [other, other]
        for weights, message in [
            ({EMBEDDING: np.zeros((211, 72), "f4")}, "of the model itself"),
            ({name.replace("q_proj", "k_proj"): values[:48] for name, values in tensors.items()}, "no adapter in this"),
            (tensors | {f"{Q}.lora_A.weight": np.full((3, 72), 3.4e38, "f4")}, "not finite in bfloat16"),
        ]:
            with pytest.raises(InputError, match=message):
                trainer.load_weights(weights)
        for name, values in trainer.state_dict("masters").items():
            assert_same_bits(values, tensors[name])


def test_a_failure_on_a_rank_keeps_the_learned_adapter_and_an_error_saves_it(base, tmp_path, monkeypatch):
    def fail(_):
        raise InputError("too little memory")

    monkeypatch.chdir(tmp_path)
    with pytest.raises(ZeroDivisionError), Trainer(base, lora=LoRA(r=2), lr=1e-2, device="cpu") as trainer:
        trainer.step(*short(0))
        trained = trainer.score([TOKENS])
        with pytest.raises(InputError):
            loaded_model(trainer).backend.send(CallFunction(fail))
        assert trainer.score([TOKENS]) == trained != trainer.score([TOKENS], adapter=False)
        raise ZeroDivisionError
    with Trainer.resume(next(tmp_path.glob("*rescued*")), device="cpu") as trainer:
        assert trainer.score([TOKENS]) == trained


def test_a_resume_follows_a_base_model_that_has_moved_and_refuses_one_that_has_changed(base, tmp_path):
    first_place = shutil.copytree(base, tmp_path / "first")
    with Trainer(first_place, lora=LoRA(r=2), device="cpu") as trainer:
        trainer.save(tmp_path / "run")
    with pytest.raises(InputError, match="other ranks, alphas or targets"):
        Trainer.resume(tmp_path / "run", lora=LoRA(r=3), device="cpu")
    embedding = load_file(base / "model.safetensors")[EMBEDDING]
    embedding[100, 30] += 1
    save_small(first_place, {EMBEDDING: embedding}, num_hidden_layers=1, tie_word_embeddings=True)
    with pytest.raises(InputError, match="is not the base model"), pytest.warns(match="trained on other weights"):
        Trainer.resume(tmp_path / "run", device="cpu")
    config = tmp_path / "run" / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": str(base)}))
    with pytest.warns(match="adapter_config.json has changed"):
        assert Trainer.resume(tmp_path / "run", device="cpu").steps == 0


def test_a_saved_adapter_keeps_its_dtype_and_never_replaces_its_base_model(base, tmp_path):
    with Trainer(base, device="cpu") as trainer:
        trainer.save(tmp_path / "tuned")
    (tmp_path / "link").symlink_to("tuned")
    with Trainer(tmp_path / "link", lora=LoRA(r=2), dtype="float32", device="cpu") as trainer:
        trainer.save(tmp_path / "adapter")
        with pytest.raises(InputError, match="holds the adapter's base model"):
            trainer.save(tmp_path / "tuned", overwrite=True)
    assert (tmp_path / "tuned" / "model.safetensors").exists()
    for dtype, expected in [("auto", "float32"), ("bfloat16", "bfloat16")]:
        assert loaded_model(Engine(tmp_path / "adapter", dtype=dtype, device="cpu")).settings.dtype == expected


def test_an_adapter_of_a_cut_preset_with_experts_opens_again_with_those_layers(tmp_path):
    lora = LoRA(r=2, target_modules=["gate", "down_proj"])
    with Trainer("tiny-moe", layers=1, lora=lora, device="cpu") as trainer:
        trainer.save(tmp_path / "first")
    with Trainer(tmp_path / "first", device="cpu") as trainer:
        trainer.save(tmp_path / "second")
    model = loaded_model(Engine(tmp_path / "second", device="cpu"))
    assert model.checkpoint.spec.layers == 1
    assert list(model.adapters.default.terms) == list(lora.resolve(model.checkpoint.spec))


def test_frozen_tensors_stay_have_no_states_and_are_saved_even_once_their_files_are_gone(base, tmp_path):
    model = shutil.copytree(base, tmp_path / "model")
    with Trainer(model, frozen=["lm_head.*", "*.gate_proj.*"], lr=1e-2, weight_decay=0.1, device="cpu") as trainer:
        before = trainer.state_dict()
        trainer.step(*short(0))
        shutil.rmtree(model)
        after = trainer.state_dict()
        unchanged = {name for name in before if torch.equal(before[name], after[name])}
        assert unchanged == {EMBEDDING, HEAD, "model.layers.0.mlp.gate_proj.weight"}
        assert trainer.state_dict("first_moments").keys() == before.keys() - unchanged
        trainer.load_weights(after)
        with pytest.raises(InputError, match="is frozen"):
            trainer.load_weights({EMBEDDING: 2 * after[EMBEDDING]})
        trainer.save(tmp_path / "run")
        scores = trainer.score([TOKENS])
    with Engine(tmp_path / "run", device="cpu") as engine:
        assert engine.score([TOKENS]) == scores
    for options, message in [({"frozen": []}, "drop frozen"), ({"lora": LoRA()}, "has no adapter")]:
        with pytest.raises(InputError, match=message):
            Trainer.resume(tmp_path / "run", device="cpu", **options)


def test_what_could_not_run_or_be_loaded_is_refused_at_the_start(tmp_path):
    base = save_small(tmp_path, **EXPERTS)
    for options, message in [
        ({"lora": LoRA(target_modules=["up_proj"])}, "gate_proj and up_proj of all of a layer's experts"),
        ({"lora": LoRA(rank_pattern={r"3\.down_proj": 2})}, "down_proj of all of a layer's experts"),
        ({"lora": LoRA(r=20), "max_lora_rank": 16}, "max_lora_rank is 16"),
        ({"lora": LoRA(), "lora_modules": {"a": tmp_path}}, "give max_loras=2"),
        ({"lora": {"r": 2}}, "use samesum.LoRA"),
    ]:
        with pytest.raises(InputError, match=message):
            Trainer(base, device="cpu", **options)


def test_the_command_trains_an_adapter_and_resumes_it(base, samesum, tmp_path):
    (tmp_path / "data.jsonl").write_text(json.dumps({"input_ids": TOKENS}))
    flags = ["train", "data.jsonl", "--model", base, "--device", "cpu", "--lr", 0.01, "--lora-target-modules", "q_proj"]
    assert "belong to --lora-r" in samesum(*flags, "--out", "whole").err
    assert "has the adapter after step 2" in samesum(*flags, "--lora-r", 2, "--out", "whole", "--steps", 2).out
    assert samesum(*flags, "--lora-r", 2, "--out", "parts", "--steps", 1).status == 0
    assert "other ranks" in samesum(*flags, "--lora-r", 3, "--out", "parts", "--steps", 2).err
    assert samesum(*flags, "--lora-r", 2, "--out", "parts", "--steps", 2).status == 0
    whole, parts = ((tmp_path / run / "adapter_model.safetensors").read_bytes() for run in ("whole", "parts"))
    assert whole == parts


def test_plan_counts_the_slots_and_only_what_is_trained(samesum):
    def plan(*flags):
        return json.loads(samesum("plan", "--model", "llama-3.1-8b", "--json", *flags).out)

    values = 41_943_040  # as PEFT counts them for rank 16 on all of this model's projections
    plain = plan("--train")
    [full] = plain["training"]["ranks"]
    [adapted] = plan("--lora-r", 16)["training"]["ranks"]
    assert adapted["weight_bytes"] - full["weight_bytes"] == 2 * values
    assert adapted["optimizer_bytes"] + adapted["gradient_bytes"] == 16 * values
    [frozen] = plan("--frozen", "*embed_tokens*")["training"]["ranks"]
    assert full["optimizer_bytes"] - frozen["optimizer_bytes"] == 12 * 128256 * 4096
    with_slots = plan("--max-loras", 8, "--max-lora-rank", 20)
    assert with_slots["ranks"][0]["adapter_bytes"] == 8 * 2 * 2 * values
    assert with_slots["predictions"]["sequences_that_fit"] < plain["predictions"]["sequences_that_fit"]
