"""Each kind of token mixer answers for itself, and the rest of `core` asks nothing else of it."""

import math
from dataclasses import replace

import pytest

from samesum.core.cost.plan import make_plan
from samesum.core.cost.steps import predict
from samesum.core.diff.model_ops import OPS, recordable_tokens
from samesum.core.model.kernels import Step
from samesum.core.model.presets import PRESETS
from samesum.core.model.shards import Shard
from samesum.core.model.spec import BlockSpec, CacheForm, GroupedQueryMixer, LatentMixer
from samesum.core.model.spec.token_mixers import KINDS
from samesum.core.model.tensors import tensor_shapes
from samesum.core.scheduling.memory import model_bytes, step_bytes
from samesum.core.settings.settings import Settings
from tests.costs import made_up
from tests.specs import WINDOWED

MODELS = ("tiny", "tiny-latent", "deepseek-v2-lite")


def test_a_block_gives_the_kind_of_its_token_mixer_and_of_its_cache():
    mixers = [block.token_mixer for block in (PRESETS["tiny"].blocks[0], WINDOWED, PRESETS["tiny-latent"].blocks[0])]
    assert [(type(mixer), mixer.cache_form) for mixer in mixers] == [
        (GroupedQueryMixer, CacheForm.TOKEN_PAGES),
        (GroupedQueryMixer, CacheForm.WINDOW_PAGES),
        (LatentMixer, CacheForm.TOKEN_PAGES),
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_diff_keeps_the_order_of_each_kinds_ops(kind):
    assert tuple(op for op in OPS if op in kind.OPS) == kind.OPS
    assert set(kind.PROJECTION_OPS.values()) <= set(kind.OPS)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("shard", [Shard(), Shard(3, 2)], ids=["whole", "a shard"])
def test_the_cost_models_projections_have_the_weights_that_fp8_applies_to(model, shard):
    spec = PRESETS[model]
    mixer = spec.blocks[0].token_mixer
    shapes = mixer.tensor_shapes(spec.width, shard)
    weights = sum(math.prod(shapes.get(f"self_attn.{name}.weight", (0,))) for name in mixer.FP8_PROJECTIONS)
    assert sum(matmul.outputs * matmul.inputs for matmul in mixer.projections(spec.width, shard).values()) == weights


@pytest.mark.parametrize("model", MODELS)
def test_shapes_memory_costs_plan_and_diff_read_only_the_token_mixer(model):
    spec = replace(PRESETS[model], blocks=PRESETS[model].blocks[-1:])
    [block] = spec.blocks

    class BlockOfAnotherKind(BlockSpec):
        token_mixer = block.token_mixer

    other_block = BlockOfAnotherKind(**vars(block))
    object.__setattr__(other_block, "attention", None)
    settings = Settings(tp=3)

    def answers(spec):
        return {
            "shapes": list(tensor_shapes(spec)),
            "memory": (model_bytes(spec, "bfloat16", 100), step_bytes(spec, settings)),
            "cost": predict(spec, settings, Step(2, 30, 100), made_up()),
            "plan": make_plan(spec, settings),
            "diff": recordable_tokens(spec, settings.tp),
        }

    assert answers(replace(spec, blocks=[other_block])) == answers(spec)
