"""TRL's `GRPOTrainer` with our sampler and logprobs."""

import inspect
import json
import tomllib
from dataclasses import fields

import pytest
import torch
import transformers
import trl
from datasets import Dataset
from peft import LoraConfig
from tokenizers.pre_tokenizers import ByteLevel
from trl.chat_template_utils import qwen3_chat_template

from samesum import InputError
from samesum.integrations.trl import GRPOConfig, GRPOTrainer, versions
from samesum.integrations.trl.settings import REFUSED_FIELDS
from tests.checkpoints import EXPERTS, GLM, PHI3, multimodal_mistral, random_model, save_tokenizer
from tests.commands import ROOT, as_external_ranks

TEMPLATE = "{% for m in messages %}{{ m.role[0] }} {{ m.content }}<eos>{% endfor %}{{ 'a ' * add_generation_prompt }}"
TEXTS = ["the sum", "of the same", "bits", "in order"]
CHATS = [[{"role": "user", "content": text}] for text in TEXTS]
FILTERS = {"temperature": 0.8, "top_k": 20, "top_p": 0.95, "min_p": 0.01, "repetition_penalty": 1.2}


@pytest.fixture(autouse=True)
def without_telemetry(monkeypatch):
    monkeypatch.setenv("CI", "1")


def save_policy(folder, **fields):
    random_model(num_hidden_layers=1, **fields).save_pretrained(folder)
    return str(save_tokenizer(folder, chat_template=TEMPLATE))


@pytest.fixture
def policy(tmp_path, borrowed_ranks):
    return save_policy(tmp_path / "policy")


class Reward:
    """Prefers high tokens, and keeps each batch of completions that it sees."""

    def __init__(self):
        self.batches = []

    def __call__(self, completion_ids, **_):
        self.batches.append(completion_ids)
        return [sum(tokens) / len(tokens) for tokens in completion_ids]


def new_trainer(policy, folder, settings, *, prompts=TEXTS, trainer_class=GRPOTrainer, **arguments):
    usual = {"max_steps": 2, "per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 4}
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
    config = GRPOConfig(str(folder), use_cpu=True, learning_rate=1e-3, **usual | quiet | settings)
    data = Dataset.from_dict({"prompt": prompts})
    return trainer_class(policy, Reward(), config, data, data, **arguments)


def logged(trainer, name):
    return [row[name] for row in trainer.state.log_history if name in row]


def assert_trains_on_policy(trainer):
    trainer.train()
    steps = trainer.args.max_steps
    assert logged(trainer, "sampling/sampling_logp_difference/max") == [0] * steps
    for end in ("min", "max"):
        assert logged(trainer, f"sampling/importance_sampling_ratio/{end}") == [1] * steps
    assert all(norm > 0 for norm in logged(trainer, "grad_norm"))


@pytest.mark.parametrize(
    "lora",
    [
        None,
        {"r": 20, "target_modules": "all-linear"},
        pytest.param({"init_lora_weights": "pissa"}, marks=pytest.mark.slow),
    ],
    ids=["full", "lora", "pissa"],
)
def test_ratios_are_exactly_1_with_a_kl_term_chats_and_filters(lora, policy, tmp_path):
    peft_config = LoraConfig(**lora) if lora else None
    settings = {"beta": 0.04, "entropy_coef": 0.01, **FILTERS}
    trainer = new_trainer(policy, tmp_path, settings, prompts=CHATS, peft_config=peft_config)
    assert_trains_on_policy(trainer)
    first_kl, second_kl = logged(trainer, "kl")
    assert first_kl == 0 < second_kl


def test_the_sampler_gets_the_selection_bias_of_the_routers(tmp_path, borrowed_ranks):
    policy = save_policy(tmp_path / "policy", **GLM, first_k_dense_replace=0)
    assert_trains_on_policy(new_trainer(policy, tmp_path, {"max_steps": 1}))


def test_the_sampler_unties_a_head_that_only_the_config_ties(tmp_path, borrowed_ranks):
    model = multimodal_mistral()
    model.config.tie_word_embeddings = True  # the default, for a config that does not say
    tokenizer = transformers.AutoTokenizer.from_pretrained(save_tokenizer(tmp_path / "tokenizer"))
    assert_trains_on_policy(new_trainer(model, tmp_path, {"max_steps": 1}, processing_class=tokenizer))


@pytest.mark.slow
def test_ratios_are_exactly_1_in_the_long_context_of_longrope(tmp_path, borrowed_ranks):
    policy = save_policy(tmp_path / "policy", **PHI3)
    peft_config = LoraConfig(target_modules="all-linear")
    assert_trains_on_policy(new_trainer(policy, tmp_path, {"vllm_max_model_length": 200}, peft_config=peft_config))


@pytest.mark.parametrize("share_prefixes", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_batch_computes_a_prompt_once(share_prefixes, policy, tmp_path):
    prompts = ["sum " * 30, "mus " * 30]
    settings = {"max_steps": 1, "gradient_accumulation_steps": 2, "beta": 0.04}
    settings["generation_kwargs"] = {"eos_token_id": []}
    trainer = new_trainer(policy, tmp_path, settings, prompts=prompts, share_prefixes=share_prefixes)
    rows_by_call = []
    for model in (trainer.model, trainer.ref_model):
        model.model.norm.register_forward_hook(lambda _module, _inputs, output: rows_by_call.append(output.shape[1]))
    assert_trains_on_policy(trainer)

    prompt_lengths = [len(trainer.processing_class(prompt).input_ids) for prompt in prompts]
    assert all(64 <= length < 128 for length in prompt_lengths)
    unshared_rows = sum(4 * (length + 3) for length in prompt_lengths)
    saved_rows = len(prompts) * 3 * 64 if share_prefixes else 0
    assert len(rows_by_call) == 4  # two batches, for each model
    assert sum(rows_by_call) == 2 * (unshared_rows - saved_rows)


def test_training_takes_the_rollouts_that_a_subclass_returns(policy, tmp_path):
    class WithoutAdvantages(GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            rollouts = super()._generate_and_score_completions(inputs)
            assert rollouts["advantages"].any()
            return rollouts | {"advantages": torch.zeros_like(rollouts["advantages"])}

    trainer = new_trainer(policy, tmp_path, {"max_steps": 1}, trainer_class=WithoutAdvantages)
    trainer.train()
    assert logged(trainer, "grad_norm") == [0]


def test_logprobs_and_entropies_are_close_to_those_of_trls_own_trainer(policy, tmp_path):
    ours = new_trainer(policy, tmp_path, {"bf16": False, "temperature": 0.8})
    theirs = trl.GRPOTrainer(policy, Reward(), ours.args, ours.train_dataset)
    ids = torch.arange(18).view(3, 6)
    mask = torch.tensor([[1] * 6, [1, 1, 1, 1, 0, 0], [1, 1, 1, 1, 1, 0]])
    actual, expected = (
        trainer._get_per_token_logps_and_entropies(trainer.model, ids, mask, 3, batch_size=2, compute_entropy=True)
        for trainer in (ours, theirs)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_the_turn_after_a_tools_reply_is_on_policy_too(tmp_path, borrowed_ranks, monkeypatch):
    def add(number: int) -> int:
        """Add one.

        Args:
            number: A number.
        """
        return number + 1

    def call_the_tool(*_, **__):
        call = {"type": "function", "function": {"name": "add", "arguments": {"number": 1}}}
        return {"role": "assistant", "content": "", "tool_calls": [call]}

    vocabulary = {text: token for token, text in enumerate(sorted(ByteLevel.alphabet()))}
    tokenizer = transformers.GPT2Tokenizer(vocabulary, [], eos_token="<|im_end|>", chat_template=qwen3_chat_template)
    model = random_model(num_hidden_layers=1, vocab_size=len(tokenizer), max_position_embeddings=1024)
    monkeypatch.setattr("trl.trainer.grpo_trainer.parse_response", call_the_tool)
    settings = {"max_steps": 1, "max_completion_length": 120, "max_tool_calling_iterations": 1, **FILTERS}
    settings["generation_kwargs"] = {"max_new_tokens": 3}
    trainer = new_trainer(model, tmp_path, settings, prompts=CHATS, processing_class=tokenizer, tools=[add])
    assert_trains_on_policy(trainer)
    assert logged(trainer, "tools/call_frequency") == [1]
    assert logged(trainer, "completions/max_length") == [2 * 3]


@pytest.mark.slow
def test_a_model_in_memory_takes_vllms_settings_and_samples_from_its_own_weights(policy, tmp_path):
    model = random_model(seed=1, num_hidden_layers=1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(policy)
    settings = {"use_vllm": True, "bf16": False, "max_steps": 1, "generation_kwargs": {"top_k": 1, "max_tokens": 3}}
    trainer = new_trainer(model, tmp_path, settings, processing_class=tokenizer, engine_options={"tp": 2})
    assert trainer.evaluate()["eval_sampling/sampling_logp_difference/max"] == 0

    untouched = random_model(seed=1, num_hidden_layers=1)
    prompts = [torch.tensor([tokenizer(text).input_ids]) for text in TEXTS]
    greedy = [untouched.generate(ids, max_new_tokens=3, eos_token_id=trainer.eos_token_ids) for ids in prompts]
    expected = [whole[0, ids.shape[1] :].tolist() for whole, ids in zip(greedy, prompts, strict=True)]
    completions = [tokens for batch in trainer.reward_funcs[0].batches for tokens in batch]
    assert sorted(completions) == sorted(4 * expected)

    model.model.layers[0].register_forward_hook(lambda _module, _inputs, output: 1.5 * output + 1)
    trainer = new_trainer(model, tmp_path, {"max_steps": 1}, processing_class=tokenizer)
    with pytest.warns(match="the model's logprobs differ from the sampler's"):
        trainer.train()


@pytest.mark.slow
def test_a_resumed_run_has_the_samples_and_weights_of_one_that_went_on(policy, tmp_path):
    settings = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4, "num_iterations": 2, "loss_type": "vespo"}
    whole = new_trainer(policy, tmp_path / "whole", settings)
    assert_trains_on_policy(whole)
    resumed = new_trainer(policy, tmp_path / "resumed", settings)
    resumed.train(resume_from_checkpoint=str(tmp_path / "whole" / "checkpoint-2"))
    assert resumed.reward_funcs[0].batches == whole.reward_funcs[0].batches[1:]
    assert all(map(torch.equal, resumed.model.parameters(), whole.model.parameters()))


@pytest.mark.slow
def test_two_processes_share_a_group_and_draw_the_samples_of_one(policy, tmp_path):
    program = f"""
        import json
        from tests.integrations.test_trl import FILTERS, LoraConfig, assert_trains_on_policy, new_trainer
        settings = dict(per_device_train_batch_size=2, beta=0.04, ddp_backend="gloo", **FILTERS)
        trainer = new_trainer({policy!r}, {str(tmp_path)!r}, settings, peft_config=LoraConfig())
        assert_trains_on_policy(trainer)
        print(json.dumps(trainer.reward_funcs[0].batches[0]))
    """
    places = [{"LOCAL_RANK": str(rank), "MASTER_ADDR": "127.0.0.1", "CI": "1"} for rank in range(2)]
    lines = as_external_ranks(program, *places)
    assert all(line.startswith("[[") for line in lines), lines
    group = [tokens for line in lines for tokens in json.loads(line)]
    alone = new_trainer(policy, tmp_path, {"max_steps": 1, **FILTERS})
    alone.train()
    assert [group] == alone.reward_funcs[0].batches
    assert len(set(map(tuple, group))) == 4


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"use_vllm": True, "vllm_mode": "server"}, {}, "vllm_mode='server' is not supported"),
        ({"vllm_tensor_parallel_size": 2}, {}, "vllm_tensor_parallel_size=2"),
        ({"cast_lm_head_to_fp32": True}, {}, "cast_lm_head_to_fp32=True"),
        ({"generation_kwargs": {"num_beams": 2}}, {}, "num_beams=2 in generation_kwargs"),
        ({"generation_kwargs": {"do_sample": False}}, {}, "do_sample=False in generation_kwargs"),
        ({"temperature": 0.0}, {}, "the temperature is 0.0"),
        ({"bf16": False, "bf16_full_eval": True}, {}, "bf16_full_eval is not supported"),
        ({}, {"rollout_func": print}, "rollout_func is not supported"),
        ({}, {"engine_options": {"dtype": "float32"}}, "drop dtype from engine_options"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(settings, arguments, message, policy, tmp_path):
    with pytest.raises(InputError, match=message):
        new_trainer(policy, tmp_path, settings, **arguments)


def test_the_routers_auxiliary_loss_is_refused(tmp_path):
    policy = save_policy(tmp_path / "policy", **EXPERTS)
    with pytest.raises(InputError, match=r"router_aux_loss_coef=0\.001 is not supported"):
        new_trainer(policy, tmp_path, {})


def test_each_setting_of_the_installed_trl_has_been_looked_at():
    """A release with another field or argument needs a decision on it, before the range of versions grows."""
    sampler = """temperature top_p top_k min_p repetition_penalty max_completion_length generation_kwargs use_vllm
        vllm_gpu_memory_utilization vllm_max_model_length router_aux_loss_coef"""
    only_with_refused_ones = """vllm_server_base_url vllm_server_host vllm_server_port vllm_server_timeout
        vllm_group_port ds3_gather_for_generation log_multimodal"""
    left_to_trl = """model_init_kwargs trust_remote_code disable_dropout num_generations num_generations_eval
        shuffle_dataset pad_to_multiple_of generation_batch_size steps_per_generation chat_template_kwargs beta
        num_iterations epsilon delta epsilon_high sapo_temperature_neg sapo_temperature_pos vespo_k_pos vespo_lambda_pos
        vespo_k_neg vespo_lambda_neg importance_sampling_level reward_weights multi_objective_aggregation scale_rewards
        loss_type mask_truncated_completions sync_ref_model ref_model_mixup_alpha ref_model_sync_steps
        top_entropy_quantile entropy_coef use_adaptive_entropy entropy_coef_min entropy_coef_max entropy_coef_delta
        entropy_target max_tool_calling_iterations vllm_importance_sampling_correction vllm_importance_sampling_mode
        vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min vllm_importance_sampling_cap
        off_policy_mask_threshold use_bias_correction_kl log_completions num_completions_to_print log_unique_prompts
        log_completions_hub_repo"""
    known = {*f"{sampler} {only_with_refused_ones} {left_to_trl}".split(), *REFUSED_FIELDS}
    inherited = {field.name for field in fields(transformers.TrainingArguments)}
    assert {field.name for field in fields(GRPOConfig)} == known | inherited

    arguments = """model reward_funcs args train_dataset eval_dataset processing_class reward_processing_classes
        callbacks optimizers quantization_config peft_config tools rollout_func environment_factory"""
    assert list(inspect.signature(trl.GRPOTrainer).parameters) == arguments.split()


def test_another_release_is_refused_with_the_requirement_of_the_extra(monkeypatch):
    [requirement] = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["trl"]
    monkeypatch.setattr(versions.metadata, "version", lambda _: "1.210.0")
    with pytest.raises(ImportError, match=f"does not fit TRL 1.210.0; run: pip install '{requirement}'"):
        versions.require_trl()
