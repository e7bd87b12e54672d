"""Adapters in the reference's forward pass."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from samesum import LoRA, jax_reference
from samesum.core.adapters.dummy import dummy_adapter
from samesum.core.model.checkpoint import Checkpoint, open_checkpoint
from samesum.core.model.shards import cut_points
from samesum.core.scheduling.steps import Chunk
from samesum.core.settings.settings import Settings
from samesum.jax_reference import Transformer
from samesum.jax_reference.model.float64 import float64_scores
from samesum.jax_reference.model.runner import ReferenceRunner
from samesum.testing import assert_same_bits
from tests.specs import DENSE, GROUPED, SPEC

PROMPTS = [(5, 149, 5, 7, 0), (9, 8, 7, 6), (3, 1, 4, 1, 5), (2, 7, 1, 8)]
# A rank of more than one group, and a scale that is no power of two.
EVERYWHERE = LoRA(r=3, alpha=5, rank_pattern={"o_proj": 19})
SOMEWHERE = LoRA(r=2, target_modules=r".*(v_proj|[0-3]\.up_proj|down_proj)")
ONE_LAYER = replace(SPEC, blocks=(DENSE,))


def adapter_for(model, lora, seed=1):
    return dummy_adapter(model.spec, lora.resolve(model.spec), seed)


def scores(runner, prompts, slots):
    """Return each token's hidden state and logprob, prompt by prompt, from one step."""
    chunks = [Chunk(0, x[:-1], x[1:], (), adapter=slot) for x, slot in zip(prompts, slots, strict=True)]
    output = runner.step(chunks, keep_hidden=True)
    rows = np.column_stack([output.hidden.astype(np.float32), output.logprobs])
    return np.split(rows, np.cumsum([len(prompt) - 1 for prompt in prompts])[:-1])


@pytest.mark.parametrize(
    ("changes", "arithmetic"),
    [
        ({"blocks": (GROUPED,)}, "exact"),
        pytest.param({}, "hopper", marks=pytest.mark.slow),
    ],
    ids=["experts", "hopper"],
)
def test_a_row_has_the_bits_of_its_own_adapter_and_with_none_or_a_zero_b_those_of_the_base(changes, arithmetic):
    model = Transformer(Checkpoint("small", replace(ONE_LAYER, **changes)), dtype="bfloat16")
    runner = ReferenceRunner(model, Settings(predicted=arithmetic))
    base = scores(runner, PROMPTS, [0, 0, 0, 0])
    adapter = adapter_for(model, EVERYWHERE)
    runner.set_adapter(1, adapter)
    runner.set_adapter(2, adapter_for(model, SOMEWHERE, seed=2))
    runner.set_adapter(3, {name: term._replace(b=0 * term.b) for name, term in adapter.items()})

    mixed = scores(runner, PROMPTS, [1, 0, 2, 3])
    for index, slot in ((0, 1), (2, 2)):
        [alone] = scores(runner, [PROMPTS[index]], [slot])
        assert_same_bits(mixed[index], alone)
        assert (alone[:, -1] != base[index][:, -1]).all()
    assert_same_bits(mixed[1], base[1])
    assert_same_bits(mixed[3], base[3])

    runner.set_adapter(1, None)
    assert_same_bits(scores(runner, PROMPTS[:1], [1])[0], base[0])


@pytest.mark.slow
@pytest.mark.parametrize(("invariance", "tp", "parts"), [("full", 3, 8), ("batch", 3, 3)])
def test_each_part_of_a_row_parallel_projection_goes_on_over_its_own_h(invariance, tp, parts):
    block = replace(DENSE, mixer=replace(DENSE.mixer, width=264, bias=False), residual_scale=1)
    model = Transformer(Checkpoint("small", replace(SPEC, blocks=(block,))), dtype="bfloat16")
    settings = Settings(predicted="hopper", invariance=invariance, tp=tp)
    runner = ReferenceRunner(model, settings)
    [(name, term)] = adapter_for(model, LoRA(r=19, alpha=5, target_modules=["down_proj"])).items()
    runner.set_adapter(1, {name: term})
    with runner.recording(np.arange(4)) as activations:
        scores(runner, PROMPTS[:1], [1])
    recorded = {activation.op: activation.values for activation in activations}

    x = recorded["swiglu"]
    weight = np.asarray(model.state_dict()[f"{name}.weight"])
    a = term.a.astype(x.dtype)
    b = term.b.astype(x.dtype)
    partials = []
    for start, stop in pairwise(cut_points(264, 32, parts)):
        h = np.asarray(jax_reference.matmul(x[:, start:stop], a[:, start:stop].T)) * np.float32(term.scale)
        chain = jax_reference.matmul(x[:, start:stop], weight[:, start:stop].T)
        partials.append(np.asarray(jax_reference.matmul(h.astype(x.dtype), b.T, acc=chain)).astype(x.dtype))
    assert_same_bits(recorded["mlp_sum"], jax_reference.all_reduce(np.stack(partials), order=settings.reduction))


@pytest.mark.slow
def test_logprobs_with_latent_attention_and_experts_are_those_of_float64_with_merged_weights():
    model = Transformer(open_checkpoint("tiny-latent"), dtype="float32")
    adapter = adapter_for(model, EVERYWHERE)
    assert {"q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "gate"} <= {name.split(".")[-1] for name in adapter}
    runner = ReferenceRunner(model, Settings(predicted="exact", dtype="float32"))
    runner.set_adapter(1, adapter)
    logprobs = np.concatenate(scores(runner, PROMPTS, [1, 1, 1, 1]))[:, -1]
    _, unmerged = float64_scores(model, PROMPTS, adapter)
    _, base = float64_scores(model, PROMPTS)

    weights = {name: np.asarray(weight) for name, weight in model.state_dict().items()}
    model.load_weights({f"{name}.weight": weights[f"{name}.weight"] + s * b @ a for name, (a, b, s) in adapter.items()})
    _, merged = float64_scores(model, PROMPTS)
    assert np.abs(logprobs - merged).max() < 1e-5
    assert np.abs(unmerged - merged).max() < 1e-5
    assert np.abs(base - merged).max() > 0.1
