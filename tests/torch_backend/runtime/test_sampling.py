import numpy as np
import pytest
import torch
import transformers

from samesum import SamplingParams
from samesum.core.numerics.constants import BEST_TOKEN
from samesum.core.scheduling.adjustments import Adjustments, adjustments_of
from samesum.core.scheduling.sampling import GREEDY, Draw, Needs, samplings
from samesum.core.scheduling.steps import Adjustment, Chunk
from samesum.jax_reference import ieee
from samesum.jax_reference.model import sampling as reference
from samesum.testing import assert_same_bits
from samesum.torch_backend import nn, ops
from samesum.torch_backend.arrays import to_numpy, to_torch
from samesum.torch_backend.runtime.adjustments import masked_and_biased, with_count_penalties
from samesum.torch_backend.runtime.sampling import next_tokens, sample
from tests.values import gaussian


def draws_for(params):
    return np.array([x.draw(3) if x else GREEDY for x in samplings([(1, 2)] * len(params), params)], np.float64)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [1, 4, 2, 2, 1]),
        ({"temperature": 0.5}, [1, 16, 4, 4, 1]),
        ({"top_p": 0.5}, [0, 2, 1, 1, 0]),
        ({"top_p": 0.3}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 2, 1, 1, 0]),
        ({"top_k": 9}, [1, 4, 2, 2, 1]),
        ({"min_p": 0.3}, [0, 2, 1, 1, 0]),
        ({"top_k": 3, "top_p": 0.45}, [0, 1, 0, 0, 0]),
    ],
)
def test_samples_follow_the_distribution_and_ties_stay_in(device, settings, expected):
    count, expected = 4000, np.array(expected) / sum(expected)
    logits = to_torch(np.tile(np.log(np.array([0.1, 0.4, 0.2, 0.2, 0.1], np.float32)), (count, 1)), device)
    draws = draws_for([SamplingParams(**{"temperature": 1} | settings)] * count)
    tokens = sample(logits, ops.best_logit(logits, 0), Draw(*to_torch(draws, device).T), Needs.of(draws)).tokens
    assert (abs(np.bincount(tokens.tolist(), minlength=5) / count - expected) <= 4 * np.sqrt(expected / count)).all()


def test_a_draw_by_tiles_finds_the_token_of_one_running_sum(device):
    logits, draws = to_torch(gaussian((60, 4100), "float32"), device), draws_for([SamplingParams(temperature=1)] * 60)
    logits[:20, :4096] -= 9
    draws[:2, Draw._fields.index("uniform")] = 0, 1
    draw, best = Draw(*to_torch(draws, device).T), ops.best_logit(logits, 0)
    running = to_numpy(ops.sampling_weights(logits, best, draw.scale.float())).cumsum(axis=1)
    points = np.minimum((to_numpy(draw.uniform) * running[:, -1]).astype(int), running[:, -1] - 1)
    tokens = sample(logits, best, draw, Needs.of(draws)).tokens.tolist()
    assert tokens == (running <= points[:, None]).sum(axis=1).tolist() and {x // 2048 for x in tokens} == {0, 1, 2}


@pytest.mark.parametrize("by_weight", [False, True])
def test_the_threshold_is_the_one_that_a_sort_gives(device, by_weight):
    random = np.random.default_rng(0)
    weights = np.exp2(random.uniform(random.uniform(-9, 39.999, (60, 1)), 40, (60, 5000))).astype("f").round()
    weights[:, 0], weights[::2, 1000:2000] = 2**40, weights[::2, :1000]
    ordered = -np.sort(-weights)
    running = np.cumsum(ordered.astype(int) if by_weight else np.ones_like(ordered, int), axis=1)
    places = np.r_[0, 4999, random.integers(5000, size=58)]
    for needed in (running[range(60), places], running[range(60), places] + 1):
        expected = np.pad(ordered, [(0, 0), (0, 1)])[range(60), (running < needed[:, None]).sum(axis=1)]
        assert_same_bits(ops.threshold(to_torch(weights, device), to_torch(needed, device), by_weight), expected)


PROCESSED = {"logprobs_mode": "processed_logprobs", "logprobs": 8}
MIXED = [
    SamplingParams(),
    SamplingParams(repetition_penalty=3, logprobs=2),
    SamplingParams(repetition_penalty=0.7, **PROCESSED),
    SamplingParams(temperature=0.7, top_p=0.8, logprobs=8),
    SamplingParams(temperature=1.3, top_k=4, **PROCESSED),
    SamplingParams(temperature=0.9, min_p=0.2, repetition_penalty=1.3, **PROCESSED),
    SamplingParams(temperature=2, top_k=20, top_p=0.3, **PROCESSED),
]
HIDDEN, WEIGHT = gaussian((len(MIXED), 16), "bfloat16"), gaussian((40, 16), "bfloat16", 1, 0.4)
SEEN = np.random.default_rng(0).integers(40, size=(len(MIXED), 25))


def on_head(group, rows=slice(None)):
    """With 40 tokens, one of 4 ranks has none, and one fewer than the 8 that are asked for."""
    head, draws = nn.Head(40, 16, layout=nn.Layout(group)), draws_for(MIXED)[rows]
    head.weight.data.copy_(to_torch(WEIGHT[head.first : head.rows.stop]))
    inputs = [to_torch(x, group.device) for x in (HIDDEN[rows], np.full(len(draws), BEST_TOKEN), draws, SEEN[rows])]
    with torch.no_grad():
        return [to_numpy(x) for x in (head(inputs[0]), *next_tokens(head, *inputs, needs=Needs.of(draws)))]


def test_a_mixed_step_has_the_bits_of_jax_and_of_each_row_alone(ranks):
    [(logits, *together)] = ranks.run(on_head, world_size=1)
    for _, *on_four in ranks.run(on_head, world_size=4):
        assert all(map(np.array_equal, on_four, together))
    tokens, logprobs, _, top_tokens, top_logprobs, _ = together
    [alone] = ranks.run(lambda group: [on_head(group, slice(i, i + 1)) for i in range(len(MIXED))], world_size=1)
    assert [(x[1], x[2]) for x in alone] == list(zip(tokens, logprobs, strict=True))

    raw, draws = logits.astype(np.float64), draws_for(MIXED)
    np.put_along_axis(seen := np.zeros(raw.shape, bool), SEEN, True, axis=1)
    with ieee.float64_on_cpu():
        found = reference.next_tokens(
            raw, reference.penalised(raw, seen, draws), np.full(len(raw), BEST_TOKEN), draws, 8
        )
    assert np.array_equal(found[0], tokens) and np.array_equal(found[2], top_tokens)
    assert_same_bits(found[1], logprobs)
    assert_same_bits(found[3], top_logprobs)


def test_masks_biases_and_penalties_have_the_bits_of_jax_on_any_shard(device):
    random = np.random.default_rng(0)
    logits = gaussian((4, 203), "float32")

    def chunk(is_masked, biased, generated):
        adjustment = Adjustment(
            mask=random.bytes(26) if is_masked else b"",
            bias_tokens=random.permutation(203)[:biased].astype(np.int32),
            biases=random.normal(size=biased).astype(np.float32),
            earlier_generated=random.integers(0, 203, generated) // 9 * 9 if generated else None,
            frequency_penalty=0.37,
            presence_penalty=-1.1,
        )
        return Chunk(0, (200,), (BEST_TOKEN,), (), adjustment=adjustment)

    unadjusted = Chunk(0, (1,), (BEST_TOKEN,), ())
    arrays = adjustments_of([chunk(True, 70, 90), unadjusted, chunk(False, 0, 3), chunk(True, 5, 0)], 4)
    with ieee.float64_on_cpu():
        biased = reference.masked_and_biased(logits.astype(np.float64), arrays)
        expected = np.asarray(reference.with_count_penalties(biased, arrays)).astype(np.float32)
    assert (expected != logits).any(axis=1).tolist() == [True, False, True, True]

    adjustments = Adjustments(*(to_torch(array, device) for array in arrays))
    for first, stop in [(0, 203), (0, 13), (13, 150), (150, 150), (150, 203)]:
        shard = masked_and_biased(to_torch(logits, device)[:, first:stop], adjustments, first)
        assert_same_bits(with_count_penalties(shard, adjustments, first), expected[:, first:stop])


def test_processed_logprobs_are_those_of_transformers_processors(ranks):
    [(logits, *_, top_tokens, top_logprobs, _)] = ranks.run(on_head, world_size=1)
    for row, own in enumerate(MIXED):
        steps = [
            transformers.RepetitionPenaltyLogitsProcessor(own.repetition_penalty),
            transformers.TemperatureLogitsWarper(own.temperature or 1.0),
            transformers.MinPLogitsWarper(own.min_p),
            transformers.TopKLogitsWarper(own.top_k or 40),
            transformers.TopPLogitsWarper(own.top_p),
        ]
        processors = transformers.LogitsProcessorList(steps * (own.logprobs_mode == "processed_logprobs"))
        expected = processors(torch.tensor(SEEN[row : row + 1]), torch.tensor(logits[row : row + 1])).log_softmax(1)[0]
        np.testing.assert_allclose(top_logprobs[row], expected.topk(8).values, atol=2e-6)
        np.testing.assert_allclose(top_logprobs[row], expected[top_tokens[row]], atol=2e-6)
