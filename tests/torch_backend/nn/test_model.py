"""The model over ranks. Logprobs are Python floats that hold fp32 numbers, so == compares their bits."""

from dataclasses import replace

import pytest

from samesum import Order
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.scheduling.requests import Request
from samesum.families import AttentionSpec, BlockSpec, MlpSpec
from tests.checkpoints import save_small
from tests.serving import assert_errs_like, on_jax, on_torch

PROMPTS = [tuple((13 * n + 31 * i * i) % 211 for i in range(n)) for n in (17, 3, 9, 1, 30, 2, 12, 5)]
REQUESTS = [Request(prompt) for prompt in PROMPTS]
FAMILIES = {
    "biases": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    # Some leaves are empty, and some of 8 ranks own no head and no MLP column.
    "narrow": {"model_type": "qwen3", "num_attention_heads": 3, "num_key_value_heads": 1, "intermediate_size": 75},
}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return save_small(tmp_path_factory.mktemp("small"))


def test_heads_that_do_not_divide_meet_their_own_kv_head(ranks, device, small):
    expected = on_jax(small, REQUESTS, device=device)
    for tp in (8, 4, 3, 2, 1):
        assert on_torch(ranks, small, REQUESTS, device=device, tp=tp) == expected, f"TP {tp}"


@pytest.mark.parametrize("family", FAMILIES)
def test_biases_norms_and_ranks_that_own_nothing(ranks, device, family, tmp_path):
    model = save_small(tmp_path, **FAMILIES[family])
    expected = on_jax(model, REQUESTS, device=device)
    for tp in (8, 3):
        assert on_torch(ranks, model, REQUESTS, device=device, tp=tp) == expected, f"TP {tp}"


def test_whole_one_by_one_in_two_chunks_and_among_others(ranks, device, small):
    among_others = on_torch(ranks, small, REQUESTS, device=device, tp=3)[:1]
    for tokens in (17, 1, 5, 12):
        assert on_torch(ranks, small, REQUESTS[:1], device=device, tp=3, max_num_batched_tokens=tokens) == among_others


def test_scoring_and_decoding_agree_across_launches_and_tp_sizes(ranks, device, small):
    [scored] = on_torch(ranks, small, REQUESTS[:1], device=device, tp=4)
    [generated] = on_torch(ranks, small, [Request(PROMPTS[0], 6)], device=device, tp=2)
    [rescored] = on_torch(ranks, small, [Request((*PROMPTS[0], *generated.tokens))], device=device, tp=1)
    assert rescored.logprobs == scored.logprobs + generated.logprobs


@pytest.mark.parametrize("options", [{"invariance": "batch"}, {"order": Order("nccl-ring")}], ids=["batch", "ring"])
def test_without_the_leaves_jax_still_predicts_the_bits_but_they_follow_the_tp_size(ranks, device, small, options):
    three, four = (on_torch(ranks, small, REQUESTS, device=device, tp=tp, **options) for tp in (3, 4))
    assert four == on_jax(small, REQUESTS, device=device, tp=4, **options)
    assert three != four


@pytest.mark.parametrize("tokens", [2048, 7])
def test_off_mode_is_within_the_bound(ranks, device, small, tokens):
    requests = [*REQUESTS, Request(PROMPTS[0], 1)]
    results = on_torch(ranks, small, requests, device=device, tp=4, invariance="off", max_num_batched_tokens=tokens)
    *scores, generated = results
    whole = (*PROMPTS[0], *generated.tokens)
    expected = on_jax(small, [*REQUESTS, Request(whole)], device=device)
    actual = [*(score.logprobs for score in scores), scores[0].logprobs + generated.logprobs]
    assert_errs_like(actual, [score.logprobs for score in expected], small, [*PROMPTS, whole])


@pytest.mark.gpu
@pytest.mark.parametrize("sequences", [24, 1])
def test_ranks_that_wait_leave_room_for_cublas_in_off_mode(gpu_ranks, sequences):
    """SmolLM2's shape, whose uneven heads make one rank late."""
    tiny, attention = open_checkpoint("tiny"), AttentionSpec(heads=9, kv_heads=3, head_size=64)
    spec = replace(tiny.spec, width=576, blocks=[BlockSpec(attention=attention, mixer=MlpSpec(width=1536))] * 2)
    model, requests = replace(tiny, spec=spec), [Request(tuple(range(33)))] * 24
    options = {"device": "cuda", "invariance": "off", "max_num_seqs": sequences}
    four, one = ([r.logprobs for r in on_torch(gpu_ranks, model, requests, tp=n, **options)] for n in (4, 1))
    assert_errs_like(four, one, model, [request.prompt for request in requests])
