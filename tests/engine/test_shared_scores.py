"""`score` computes the blocks that prompts share once, and gives the bits of prompts that are scored alone."""

import json
from pathlib import Path

import numpy as np
import pytest

from samesum import Engine
from samesum.core.adapters.versions import AdapterVersion
from samesum.core.scheduling.requests import Request, Result
from samesum.core.scheduling.sampling import scoring_at
from samesum.core.scheduling.shared_scores import SharedScores

FIRST = np.random.default_rng(0).integers(1, 1000, size=135).tolist()
PROMPTS = [FIRST[:70], FIRST, [5, 6], [*FIRST[:128], 0, 1], FIRST[:65], FIRST[:64], FIRST]


@pytest.mark.usefixtures("borrowed_ranks")
def test_shared_blocks_are_computed_once_with_the_same_bits(device):
    options = {"model": "tiny", "layers": 1, "device": device}
    filtered = {"temperature": 0.7, "top_k": 50, "repetition_penalty": 1.3, "logprobs": 2, "entropy": True}
    with Engine(**options, enable_prefix_caching=False) as engine:
        expected = engine.score(PROMPTS, **filtered)
        all_tokens = engine.stats.tokens
    with Engine(**options) as engine:
        assert engine.score(PROMPTS, **filtered) == expected
        # The last row of a shared run is computed again, for the prompt's own next token.
        assert engine.stats.cached_tokens == all_tokens - engine.stats.tokens == 63 + 127 + 63 + 127


@pytest.mark.slow
def test_the_command_writes_whole_scores(samesum):
    Path("p.jsonl").write_text("".join(json.dumps({"token_ids": prompt}) + "\n" for prompt in PROMPTS))
    command = ("score", "--prompts", "p.jsonl", "--layers", 1, "--device", "cpu", "--json")
    assert samesum(*command, "--dp", 2, "--out", "shared").status == 0
    assert Path("shared").read_text() == samesum(*command, "--no-enable-prefix-caching").out


def test_only_requests_that_score_alike_share():
    prompt = tuple(FIRST)
    requests = [
        Request(prompt),
        Request(prompt, adapter=AdapterVersion(b"other")),
        Request(prompt, sampling=scoring_at(0.5)),
        Request(prompt, top_logprobs=1),
        Request(prompt, max_tokens=1),
        Request(prompt, context=3),
    ]
    assert not SharedScores(requests).shortens_any
    assert SharedScores([*requests, requests[1]]).requests[-1].context == 128


def test_a_result_waits_for_those_that_have_its_first_places():
    shared = SharedScores([Request(tuple(FIRST[:length])) for length in (65, 130, 135)])
    assert shared.complete({2: Result(tokens=FIRST[128:])}) == {}
    assert shared.complete({1: Result(tokens=FIRST[64:130])}) == {}
    whole = shared.complete({0: Result(tokens=FIRST[1:65])})
    assert [result.tokens for result in whole.values()] == [FIRST[1:65], FIRST[1:130], FIRST[1:]]


def test_editing_one_results_top_logprobs_leaves_the_others():
    shared = SharedScores([Request(tuple(FIRST[:65]), top_logprobs=1)] * 2)
    top = [{token: -1.0} for token in FIRST[1:65]]
    first, second = shared.all_results([Result(top=top), Result(top=[{FIRST[64]: -1.0}])])
    assert second.top == first.top
    first.top[0].clear()
    assert second.top[0] == {FIRST[1]: -1.0}
