"""A patched model of PEFT has the engine's logprobs with its adapter, and PEFT's gradients."""

import copy

import peft
import pytest
import torch

from samesum import Engine, InputError, integrations
from samesum.integrations.transformers.peft import Term, split_term
from samesum.testing import assert_same_bits
from tests.checkpoints import DEEPSEEK_V2, DEEPSEEK_V3, EXPERTS, GLM, GPT_OSS, PHI3, QWEN2_MOE, random_model

patch, unpatch, logprobs = (getattr(integrations.transformers, name) for name in ("patch", "unpatch", "logprobs"))
pytestmark = [pytest.mark.usefixtures("borrowed_ranks"), pytest.mark.filterwarnings("ignore::UserWarning")]
slow = pytest.mark.slow

TOKENS = [5, 17, 200, 0, 3, 9, 9, 4, 1, 8, 150]
DENSE = {"target_modules": "all-linear", "rank_pattern": {"k_proj": 20}, "use_rslora": True}
SPARSE = {
    "target_modules": ["q_proj", "v_proj"],
    "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj", "mlp.gate.weight"],
}
SHARED = SPARSE | {"target_modules": r".*(q_proj|shared_experts?\.\w+_proj|shared_expert_gate)"}
INTERLEAVED = SPARSE | {"target_parameters": ["experts.gate_up_proj", "experts.down_proj", "router.weight"]}
LATENTS = {"target_modules": ["q_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]}
MODELS = pytest.mark.parametrize(
    ("fields", "targets"),
    [
        pytest.param({"attention_bias": True}, DENSE, id="dense"),
        pytest.param(EXPERTS, SPARSE, id="experts"),
        pytest.param(PHI3, {"target_modules": "all-linear"}, id="phi3", marks=slow),
        pytest.param(QWEN2_MOE | {"decoder_sparse_step": 1}, SHARED, id="qwen2_moe", marks=slow),
        pytest.param(GLM | {"first_k_dense_replace": 0}, SHARED, id="glm", marks=slow),
        pytest.param(GPT_OSS, INTERLEAVED, id="gpt_oss", marks=pytest.mark.large),
        pytest.param(DEEPSEEK_V2, LATENTS, id="deepseek_v2", marks=pytest.mark.large),
        pytest.param(DEEPSEEK_V3, LATENTS, id="deepseek_v3", marks=pytest.mark.large),
    ],
)


def with_lora(model, **options):
    """Wrap a model in PEFT, with a B that is not zero."""
    return peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **options))


def scored(model, device="cpu"):
    return logprobs(model, torch.tensor([TOKENS], device=device))[0]


def gradients(model, loss):
    model.zero_grad()
    loss.sum().backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}


@MODELS
def test_an_fp32_adapter_over_bf16_weights_has_the_engines_logprobs(device, tmp_path, fields, targets):
    base = random_model(num_hidden_layers=1, **fields).bfloat16()
    base.save_pretrained(tmp_path)
    model = patch(with_lora(base.to(device), **targets))
    with Engine(tmp_path, tp=2, device=device, max_lora_rank=20) as engine:
        engine.load_adapter("learned", model)
        adapted, plain = engine.score([TOKENS, TOKENS], adapter=["learned", None])
    assert adapted.logprobs != plain.logprobs
    assert scored(model, device).tolist() == adapted.logprobs
    assert {grad.dtype for grad in gradients(model, scored(model, device)).values()} == {torch.float32}
    with torch.no_grad():
        assert scored(model, device).tolist() == adapted.logprobs
        with model.disable_adapter():
            assert scored(model, device).tolist() == plain.logprobs


@MODELS
@pytest.mark.parametrize("is_patched_first", [False, pytest.param(True, marks=slow)])
def test_in_fp32_the_loss_and_the_gradients_are_pefts(fields, targets, is_patched_first):
    ids = torch.tensor([TOKENS])
    base = random_model(**fields)
    model = with_lora(patch(base) if is_patched_first else base, task_type="CAUSAL_LM", **targets)
    loss = (model if is_patched_first else patch(model))(ids, labels=ids).loss
    actual = gradients(model, loss)
    expected_loss = unpatch(model)(ids, labels=ids).loss
    assert loss.item() == pytest.approx(expected_loss.item(), rel=1e-5)
    for name, expected in gradients(model, expected_loss).items():
        assert (actual[name] - expected).norm() < 1e-4 * expected.norm(), name


@slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_changes_no_bit(reentrant):
    model = patch(with_lora(random_model(**EXPERTS).bfloat16(), **SPARSE)).train()
    checkpointed = copy.deepcopy(model)
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    checkpointed.enable_input_require_grads()
    actual = gradients(checkpointed, scored(checkpointed))
    for name, expected in gradients(model, scored(model)).items():
        assert_same_bits(actual[name], expected, what=name)


@slow
@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
def test_ranks_with_the_same_sequence_get_one_ranks_gradient(cpu_ranks, wrapper):
    def job(group):
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard

        model = patch(with_lora(random_model(**EXPERTS), **SPARSE))
        expected_logprobs = scored(model)
        expected = gradients(model, expected_logprobs)
        if wrapper == "DDP":
            model = torch.nn.parallel.DistributedDataParallel(model, process_group=group.process_group)
        else:
            mesh = DeviceMesh.from_group(group.process_group, "cpu")
            for module in (*model.get_base_model().model.layers, model):
                fully_shard(module, mesh=mesh)
        actual_logprobs = scored(model)
        assert_same_bits(actual_logprobs, expected_logprobs)
        for name, grad in gradients(model, actual_logprobs).items():
            assert torch.equal(grad if wrapper == "DDP" else grad.full_tensor(), expected[name.removeprefix("module.")])

    cpu_ranks.run(job, world_size=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "q_proj has DoRA"),
        ({"lora_dropout": 0.1}, "q_proj has dropout"),
        ({"lora_bias": True}, "q_proj has lora_bias"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"target_modules": ["lm_head"]}, "lm_head has an adapter"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens is wrapped by PEFT's"),
    ],
)
def test_what_the_engine_does_not_apply_is_refused_by_name(options, message):
    model = with_lora(random_model(num_hidden_layers=1), **{"target_modules": ["q_proj"]} | options)
    with pytest.raises(InputError, match=message):
        patch(model.train())


def test_each_call_looks_at_the_adapters_again():
    model = patch(with_lora(random_model(num_hidden_layers=1), target_modules=["q_proj"], lora_dropout=0.1).eval())
    first = scored(model)
    model.add_adapter("second", peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    assert torch.equal(scored(model), first)
    model.set_adapter("second")
    assert not torch.equal(scored(model), first)
    model.base_model.set_adapter(["default", "second"])
    with pytest.raises(InputError, match="2 active adapters"):
        scored(model)
    model.set_adapter("second")
    model.merge_adapter()
    with pytest.raises(InputError, match="merged"):
        scored(model)
    model.unmerge_adapter()
    with pytest.raises(InputError, match="adapter_names"):
        model.eval()(torch.tensor([TOKENS]), adapter_names=["default"])


def test_another_method_of_peft_is_refused():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(InputError, match="PROMPT_TUNING"):
        patch(peft.get_peft_model(random_model(num_hidden_layers=1), config))
    with pytest.raises(InputError, match="PROMPT_TUNING"):
        scored(peft.get_peft_model(patch(random_model(num_hidden_layers=1)), config))


def test_an_adapter_on_deepseeks_absorbed_projection_is_refused():
    with pytest.raises(InputError, match=r"kv_b_proj is not supported.*exclude_modules"):
        patch(with_lora(random_model(**DEEPSEEK_V2, num_hidden_layers=1), target_modules=["kv_b_proj"]))


def test_a_block_diagonal_adapter_fills_the_groups_of_a_chain_as_in_the_engine():
    blocks = torch.rand(3, 4, 6) + 1  # the third would straddle a group of 16
    a = torch.randn(1, 18, 5)
    b = torch.block_diag(*blocks)[None].requires_grad_()
    parts = split_term(Term(a, b, 1.0), [4, 4, 4])
    for part, block_a, block_b in zip(parts, a[0].split(6), blocks, strict=True):
        assert torch.equal(part.a[0, :6], block_a) and torch.equal(part.b[0, :, :6], block_b)
    sum((part.b @ part.a).sum() for part in parts).backward()
    torch.testing.assert_close(b.grad[0], a.sum(2).expand(12, 18))  # the zeros learn too, as in PEFT

    dense = b.detach().clone()
    dense[0, 0, -1] = 1
    for part, rows in zip(split_term(Term(a, dense, 1.0), [4, 4, 4]), dense.split(4, dim=1), strict=True):
        assert torch.equal(part.a, a) and torch.equal(part.b, rows)
