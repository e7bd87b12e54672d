"""A patched model of transformers: the engine's logprobs, in a training loop that goes on working."""

import copy
import gc
import itertools
import re
from contextlib import nullcontext
from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from flax import nnx

from samesum import Engine, InputError, integrations
from samesum.experiments.examples import grpo
from samesum.jax_reference import Transformer
from samesum.testing import assert_same_bits
from samesum.torch_backend.nn import CausalLM
from tests.checkpoints import (
    DEEPSEEK_V2,
    DEEPSEEK_V3,
    EXPERTS,
    GEMMA,
    GLM,
    GPT_OSS,
    GRANITE,
    MINISTRAL,
    MINISTRAL3,
    PHI3,
    QWEN2_MOE,
    SMOLLM3,
    multimodal_mistral,
    random_model,
)

patch, unpatch, logprobs = (getattr(integrations.transformers, name) for name in ("patch", "unpatch", "logprobs"))
pytestmark = pytest.mark.usefixtures("borrowed_ranks")

SPARSE = {"num_local_experts": 5, "intermediate_size": 40}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 6},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": EXPERTS | {"mlp_only_layers": [0]},
    "mixtral": SPARSE,
    "granitemoe": SPARSE
    | {"residual_multiplier": 0.3, "embedding_multiplier": 3.0, "logits_scaling": 6.0, "attention_bias": True},
    "gemma3_text": GEMMA,
    "phi3": PHI3,
    "smollm3": SMOLLM3,
    "granite": GRANITE,
    "ministral": MINISTRAL,
    "ministral3": MINISTRAL3,
    "qwen2_moe": QWEN2_MOE,
    "glm4_moe": GLM,
    "gpt_oss": GPT_OSS,
    "deepseek_v2": DEEPSEEK_V2,
    "deepseek_v3": DEEPSEEK_V3,
}
SEQUENCES = [[5, 17, 200, 0, 3, 9, 9, 4, 1, 8, 150], [7], [8, 2, 8, 2]]


def padded(side="right", sequences=SEQUENCES, device="cpu"):
    """The padding is no token of the vocabulary."""
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, sequences)), True, -100, side).to(device)
    return ids, (ids >= 0).long()


def scored(model, side="right", **options):
    ids, mask = padded(side, device=next(model.parameters()).device)
    found, real = logprobs(model, ids, mask, **options), (mask[:, 1:] & mask[:, :-1]).bool()
    assert found.shape == real.shape and not found[~real].any()
    return found[real]


def gradients(model, loss):
    model.zero_grad()
    loss.sum().backward()
    return {name: x.grad for name, x in model.named_parameters()}


def assert_all_same(found, expected):
    assert found.keys() == expected.keys()
    for name, x in found.items():
        assert_same_bits(x, expected[name], what=name)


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


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_loss_and_gradients_follow_transformers_and_the_patch_can_be_undone(family):
    model, (ids, mask) = random_model(**FAMILIES[family] | {"model_type": family, "pad_token_id": 8}), padded()
    given = {"input_ids": ids.clamp(min=0), "attention_mask": mask, "labels": ids, "output_hidden_states": True}
    before, parameters = model(**given), dict(model.named_parameters())
    expected = gradients(model, before.loss)

    after = patch(model)(**given)
    assert all(x is parameters[name] for name, x in model.named_parameters())
    for ours, theirs in zip((after.logits, *after.hidden_states), (before.logits, *before.hidden_states), strict=True):
        assert (ours - theirs)[mask.bool()].norm() < 1e-5 * theirs[mask.bool()].norm()
    for found in (gradients(model, after.loss), gradients(model, -scored(model).mean())):
        for name, x in expected.items():
            assert (found[name] - x).norm() < 1e-4 * x.norm() + 1e-7, name
    assert torch.equal(unpatch(model)(**given).logits, before.logits)


def test_dropout_on_the_residual_is_refused():
    with pytest.raises(InputError, match="resid_attn_dropout has dropout"):
        patch(random_model(**PHI3, num_hidden_layers=1, resid_pdrop=0.1))


@pytest.mark.slow
def test_a_multimodal_model_whose_decoder_is_of_another_family(tmp_path):
    model = patch(multimodal_mistral())
    model.save_pretrained(tmp_path)
    assert_same_bits(scored(model), torch.cat(CausalLM.from_pretrained(tmp_path, device="cpu").logprobs(SEQUENCES)))


@pytest.mark.slow
def test_gradients_have_jaxs_bits(device, arithmetic, tmp_path):
    (model := random_model(num_hidden_layers=1, **EXPERTS).bfloat16()).save_pretrained(tmp_path)
    found, reference = gradients(model, scored(patch(model.to(device)), "left")), Transformer(tmp_path)
    grads = nnx.grad(lambda own: jnp.concatenate(own.logprobs(SEQUENCES, arithmetic=arithmetic)).sum())(reference)
    expected = nnx.merge(nnx.graphdef(reference), grads).state_dict()
    for joined, parts in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
        own = [expected.pop(f"model.layers.0.mlp.experts.{e}.{x}_proj.weight") for e in range(11) for x in parts]
        expected[f"model.layers.0.mlp.experts.{joined}"] = np.stack(own).reshape(11, -1, own[0].shape[1])
    assert_all_same(found, expected)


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


def test_the_entropys_gradient_is_that_of_the_unpatched_model():
    model = random_model()
    ids = torch.tensor(SEQUENCES[:1])
    expected = gradients(model, torch.distributions.Categorical(logits=model(ids).logits[:, :-1] / 0.3).entropy())
    _, entropies = logprobs(patch(model), ids, temperature=0.3, top_k=3, entropy=True)
    for name, grad in gradients(model, entropies).items():
        assert (grad - expected[name]).norm() < 1e-3 * expected[name].norm(), name


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_changes_no_bit(reentrant):
    model = patch(random_model(**EXPERTS).bfloat16()).train()
    expected, calls, other = gradients(model, scored(model)), [], copy.deepcopy(model)
    other.gradient_checkpointing_enable({"use_reentrant": reentrant})
    other.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    assert_all_same(gradients(other, scored(other)), expected)
    assert len(calls) == 2


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
def test_ranks_with_their_own_sequences_get_the_mean_gradient(wrapper, cpu_ranks):
    def job(group):
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        def score(model, rank, autocast=True):
            with torch.autocast("cpu", torch.bfloat16) if autocast else nullcontext():
                return logprobs(model, *padded(sequences=SEQUENCES[rank:]))

        model = patch(random_model(tie_word_embeddings=wrapper == "DDP", **EXPERTS))
        expected, by_rank = score(model, group.rank), [gradients(model, score(model, rank)) for rank in range(2)]
        if wrapper == "DDP":
            found = score(
                kept := torch.nn.parallel.DistributedDataParallel(model, process_group=group.process_group), group.rank
            )
        else:
            mesh, policy = (
                DeviceMesh.from_group(group.process_group, "cpu"),
                MixedPrecisionPolicy(torch.bfloat16, torch.float32),
            )
            for module in (*model.model.layers, model.model.embed_tokens, model.lm_head, model):
                fully_shard(module, mesh=mesh, mp_policy=policy)
            found = score(kept := model, group.rank, autocast=False)
        assert_same_bits(found, expected)
        for name, x in gradients(kept, found).items():
            mean = sum(own[name.removeprefix("module.")] for own in by_rank) / 2
            assert ((x if wrapper == "DDP" else x.full_tensor()) - mean).norm() <= (
                wrapper != "DDP"
            ) * 0.01 * mean.norm()

    cpu_ranks.run(job, world_size=2)


def test_fsdps_output_dtype_changes_no_logprob_and_no_gradient_or_is_refused(cpu_ranks):
    def job(group):
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        def sharded(units, param_dtype, output_dtype):
            model = patch(random_model())
            policy = MixedPrecisionPolicy(param_dtype, torch.float32, output_dtype)
            for name in ("model.layers.0", "model.layers.1", *units, ""):
                fully_shard(model.get_submodule(name), mesh=mesh, mp_policy=policy)
            return model

        def results(model):
            values = scored(model)
            return {name: x.full_tensor() for name, x in gradients(model, values / 3).items()} | {"logprobs": values}

        mesh = DeviceMesh.from_group(group.process_group, "cpu")
        expected = results(sharded((), torch.bfloat16, None))
        for units in ((), ("model",), ("model.embed_tokens", "model.norm", "lm_head")):
            for output_dtype in (torch.bfloat16, torch.float32):
                assert_all_same(results(sharded(units, torch.bfloat16, output_dtype)), expected)
        with pytest.raises(InputError, match=r"compute in float32, .* rounded to bfloat16, as by FSDP2's output_dtype"):
            scored(sharded((), None, torch.bfloat16))

    cpu_ranks.run(job, world_size=2)


def test_the_loss_leaves_out_the_tokens_that_nothing_predicts():
    model = patch(random_model())
    expected = pytest.approx(-scored(model).mean().item(), rel=1e-6)
    ids, mask = padded("left")
    assert model(ids, mask, labels=ids).loss.item() == expected
    assert torch.equal(ids, padded("left")[0])
    shifted = torch.nn.functional.pad(ids[:, 1:], (0, 1), value=-100)
    assert model(ids, mask, labels=ids, shift_labels=shifted).loss.item() == expected
    packed = torch.tensor([list(itertools.chain(*SEQUENCES))])
    positions = torch.cat([torch.arange(len(sequence)) for sequence in SEQUENCES])[None]
    assert model(packed, position_ids=positions, labels=packed).loss.item() == expected


def test_transformers_trainer_has_the_same_loss_with_padding_on_either_side(tmp_path):
    def loss(side):
        def collate(sequences):
            ids, mask = padded(side, sequences)
            return {"input_ids": ids, "attention_mask": mask, "labels": ids}

        options = {"save_strategy": "no", "report_to": "none", "remove_unused_columns": False, "disable_tqdm": True}
        arguments = transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=True, **options)
        return transformers.Trainer(patch(random_model()), arguments, collate, SEQUENCES).train().training_loss

    assert loss("left") == pytest.approx(loss("right"), rel=1e-6)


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


@pytest.mark.slow
def test_the_whole_smollm2(device, smollm2):
    model = patch(transformers.AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.bfloat16).to(device))
    with Engine(smollm2, tp=2, device=device) as engine:
        scores = engine.score(["The order of a sum decides its last bits.", "Hello there"])
    ids, mask = padded("left", [score.token_ids for score in scores], device)
    found = logprobs(model, ids, mask)
    assert found[mask[:, :-1].bool()].tolist() == scores[0].logprobs + scores[1].logprobs
    assert all(x.isfinite().all() and x.any() for x in gradients(model, found).values())


def test_greedy_generation_works_without_a_cache_and_empty_batches_have_zero_gradients():
    model, ids = random_model(), torch.tensor([SEQUENCES[0]])
    expected = model.generate(ids, max_new_tokens=3, do_sample=False)
    assert torch.equal(patch(model).generate(ids, max_new_tokens=3, do_sample=False, use_cache=False), expected)
    with pytest.raises(InputError, match="keeps no KV cache"):
        model.generate(ids, max_new_tokens=3)
    assert not any(x.any() for x in gradients(model, logprobs(model, ids, torch.zeros_like(ids))).values())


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


@pytest.mark.slow
def test_grpo_is_exactly_on_policy_and_ends_with_the_same_weights_at_another_tp_size(device, smollm2, capsys):
    runs = []
    for tp in (1, 2):
        grpo.main(str(smollm2), steps=2, prompts=1, group=3, tokens=3, tp=tp, device=device)
        runs.append(capsys.readouterr().out)
    assert runs[0] == runs[1] and len(re.findall(r" (\d+) of \1 ratios are exactly 1", runs[0])) == 2
    untrained = transformers.AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    assert "checksum" in runs[0] and grpo.checksum(untrained) not in runs[0]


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


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_the_profiler_and_the_tracer_see_our_ops():
    model, x = patch(random_model().bfloat16()), torch.randn(2, 3, 72).bfloat16()
    with torch.profiler.profile() as profile:
        scored(model)
    ops = {f"samesum::{name}" for name in ("joined_linear", "linear", "norm", "attention", "swiglu")}
    assert ops <= {event.name for event in profile.events()}
    with torch.no_grad():
        assert_same_bits(torch.jit.trace(mlp := model.model.layers[0].mlp, x[0])(x[1]), mlp(x[1]))


def test_a_backward_pass_leaves_no_tensor_for_the_garbage_collector():
    model, counts = patch(random_model().bfloat16()), []
    gc.disable()
    try:
        for _ in range(3):
            scored(model).sum().backward()
            counts.append(sum(type(x) is torch.Tensor for x in gc.get_objects()))
    finally:
        gc.enable()
    assert counts[1] == counts[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields",
    [GPT_OSS | {"num_local_experts": 4, "swiglu_limit": 99.0}, DEEPSEEK_V2, DEEPSEEK_V3],
    ids=["gpt_oss", "v2", "v3"],
)
def test_in_bfloat16_the_gradients_of_sinks_and_latents_err_at_most_twice_as_much_as_transformers(fields):
    model = random_model(**fields, num_hidden_layers=1).bfloat16()  # no rounding changes a route or a clamp
    model.set_experts_implementation("eager")
    ids = torch.arange(5, 205, 2)[None]

    def gradients_of(model):
        return gradients(model, model(ids).logits.double().log_softmax(-1)[0, :-1].gather(1, ids[:, 1:].T))

    true = gradients_of(copy.deepcopy(model).double())
    theirs = gradients_of(copy.deepcopy(model))
    ours = gradients_of(patch(model))
    for name in (name for name in true if ".self_attn." in name and "bias" not in name):
        our_error, their_error = ((grads[name] - true[name]).norm() for grads in (ours, theirs))
        assert our_error < min(2 * their_error, 0.1 * true[name].norm()), name
