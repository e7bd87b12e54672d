"""The engine, the trainer and the patch for transformers drive the same layers."""

from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch

from samesum import Passes, integrations
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.scheduling.steps import CacheSize, Chunk
from samesum.core.settings.settings import Settings
from samesum.core.training.learner import PassInputs
from samesum.core.training.packs import packs_of
from samesum.testing import assert_same_bits
from samesum.torch_backend import ops
from samesum.torch_backend.nn import CausalLM, Layout, RMSNorm
from samesum.torch_backend.nn.linear import Linear
from samesum.torch_backend.runtime.runner import TorchRunner
from samesum.torch_backend.training.learner import TorchLearner
from tests.checkpoints import GEMMA, random_model

TOKENS = (5, 17, 200, 3, 9, 9, 4, 1, 150)
CACHE = CacheSize(pages=8, longest=64)


def with_another_term():
    """Add its product to every linear layer's product again. Doubling rounds nothing, so no TP size changes a bit."""
    multiply = Linear._multiply
    return mock.patch.object(Linear, "_multiply", lambda *arguments: ops.plus(*[multiply(*arguments)] * 2))


def step_inputs(sequences, *, recompute=False):
    packs = packs_of(sequences, [np.ones(len(tokens) - 1, "f4") for tokens in sequences], 1024)
    return PassInputs(packs, recompute=recompute)


def test_a_term_in_the_linear_layer_reaches_the_engine_the_trainer_and_the_patch(cpu_ranks, tmp_path):
    model = random_model()
    model.save_pretrained(tmp_path)
    checkpoint = open_checkpoint(tmp_path)
    settings = Settings(dtype="bfloat16", tp=2, passes=Passes(sp_min_token_num=1))

    def job(group):
        with with_another_term():
            runner = TorchRunner(checkpoint, settings, group, CACHE)
            scored = runner.step([Chunk(0, TOKENS[:-1], TOKENS[1:], (0,))])
            learner = TorchLearner(runner, settings)
            by_pack = learner.accumulate(step_inputs([TOKENS]))
        return scored.logprobs, by_pack.get(0), learner.finish_sum()

    from_engine, from_trainer, squares = cpu_ranks.run(job, world_size=2)[0]
    integrations.transformers.patch(model)
    with torch.autocast("cpu", torch.bfloat16):
        [without_term] = integrations.transformers.logprobs(model, torch.tensor([TOKENS]))
        with with_another_term():
            [from_patch] = integrations.transformers.logprobs(model, torch.tensor([TOKENS]))
    assert not torch.equal(from_patch, without_term)
    assert_same_bits(from_engine, from_patch)
    assert_same_bits(from_trainer.logprobs, from_patch)

    from_patch.sum().backward()
    patch_squares = sum(weight.grad.double().square().sum() for weight in model.parameters())
    assert squares * 2.0**-149 == pytest.approx(patch_squares.item(), rel=1e-6)


@pytest.mark.parametrize("fields", [{}, GEMMA | {"model_type": "gemma3_text"}], ids=["llama", "gemma"])
@pytest.mark.parametrize("overlap", [False, True])
def test_under_sp_a_rank_saves_only_its_rows_of_the_residual_stream(cpu_ranks, tmp_path, fields, overlap):
    random_model(**fields).save_pretrained(tmp_path)
    checkpoint = open_checkpoint(tmp_path)
    settings = Settings(dtype="bfloat16", tp=2, passes=Passes(sp_min_token_num=1, fuse_gemm_comms=overlap))
    rows = 256

    def job(group):
        shapes = []

        def note(tensor):
            shapes.append(tuple(tensor.shape))
            return tensor

        learner = TorchLearner(TorchRunner(checkpoint, settings, group, CACHE), settings)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            learner.accumulate(step_inputs([list(range(33))] * (rows // 32)))
        return shapes

    width = checkpoint.spec.width
    shapes = cpu_ranks.run(job, world_size=2)[0]
    assert (rows, width) not in shapes
    assert shapes.count((rows // 2, width)) >= 4 * checkpoint.spec.layers


def test_a_trainer_that_is_made_in_inference_mode_has_the_same_gradients(cpu_ranks):
    checkpoint = open_checkpoint("tiny", layers=1)

    def squares(group, mode):
        with mode():
            learner = TorchLearner(TorchRunner(checkpoint, Settings(), group, CACHE), Settings())
            learner.accumulate(step_inputs([TOKENS], recompute=True))
            return learner.finish_sum()

    [(usual, in_inference_mode)] = cpu_ranks.run(
        lambda group: (squares(group, nullcontext), squares(group, torch.inference_mode)), world_size=1
    )
    assert usual == in_inference_mode > 0


def test_a_parameter_can_ask_for_a_gradient_in_fp32():
    norm = RMSNorm(40, layout=Layout())
    torch.nn.init.ones_(norm.weight)
    x = torch.linspace(-1, 2, 300 * 40).view(300, 40).bfloat16()
    [rounded] = torch.autograd.grad(norm(x).sum(), norm.weight)
    norm.weight.grad_dtype = torch.float32
    [wide] = torch.autograd.grad(norm(x).sum(), norm.weight)
    assert_same_bits(wide.bfloat16(), rounded)
    assert not torch.equal(wide, rounded.float())


def test_a_module_that_takes_x_alone_can_stand_in_for_a_projection():
    model = CausalLM.from_pretrained("tiny", layers=1)
    [expected] = model.logprobs([TOKENS])
    block = model.blocks[0]
    block.mlp.down_proj = torch.nn.Sequential(block.mlp.down_proj)
    block.self_attn.o_proj = torch.nn.Sequential(block.self_attn.o_proj)
    assert_same_bits(model.logprobs([TOKENS])[0], expected)
