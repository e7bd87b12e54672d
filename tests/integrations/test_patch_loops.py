"""A patched model goes on working in a training loop: under DDP and FSDP, in transformers' trainer, and in GRPO."""

import itertools
import re
from contextlib import nullcontext

import pytest
import torch
import transformers

from samesum import InputError
from samesum.experiments.examples import grpo
from samesum.integrations.transformers import logprobs, patch
from samesum.testing import assert_same_bits
from tests.checkpoints import (
    EXPERTS,
    random_model,
)
from tests.patched_models import SEQUENCES, assert_all_same, gradients, padded, scored

pytestmark = pytest.mark.usefixtures("borrowed_ranks")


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


def test_greedy_generation_works_without_a_cache_and_empty_batches_have_zero_gradients():
    model, ids = random_model(), torch.tensor([SEQUENCES[0]])
    expected = model.generate(ids, max_new_tokens=3, do_sample=False)
    assert torch.equal(patch(model).generate(ids, max_new_tokens=3, do_sample=False, use_cache=False), expected)
    with pytest.raises(InputError, match="keeps no KV cache"):
        model.generate(ids, max_new_tokens=3)
    assert not any(x.any() for x in gradients(model, logprobs(model, ids, torch.zeros_like(ids))).values())


@pytest.mark.slow
def test_grpo_is_exactly_on_policy_and_ends_with_the_same_weights_at_another_tp_size(device, smollm2, capsys):
    runs = []
    for tp in (1, 2):
        grpo.main(str(smollm2), steps=2, prompts=1, group=3, tokens=3, tp=tp, device=device)
        runs.append(capsys.readouterr().out)
    assert runs[0] == runs[1] and len(re.findall(r" (\d+) of \1 ratios are exactly 1", runs[0])) == 2
    untrained = transformers.AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    assert "checksum" in runs[0] and grpo.checksum(untrained) not in runs[0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_the_profiler_and_the_tracer_see_our_ops():
    model, x = patch(random_model().bfloat16()), torch.randn(2, 3, 72).bfloat16()
    with torch.profiler.profile() as profile:
        scored(model)
    ops = {f"samesum::{name}" for name in ("joined_linear", "linear", "norm", "attention", "swiglu")}
    assert ops <= {event.name for event in profile.events()}
    with torch.no_grad():
        assert_same_bits(torch.jit.trace(mlp := model.model.layers[0].mlp, x[0])(x[1]), mlp(x[1]))
