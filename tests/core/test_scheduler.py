from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from samesum.core.numerics.constants import BEST_TOKEN, KEY_BLOCK, NO_TARGET
from samesum.core.serving import scheduler
from samesum.core.serving.scheduler import Request, Result, serve
from samesum.core.serving.settings import Settings
from samesum.core.serving.steps import StepOutput


class Summing:
    """A model that reads its whole context from the cache: the logprob is its sum, the best token that modulo 7."""

    def __init__(self, settings):
        self.settings, self.cache = settings, {}

    def step(self, chunks):
        assert sum(len(chunk.tokens) for chunk in chunks) <= self.settings.max_num_batched_tokens
        assert 0 < len(chunks) <= self.settings.max_num_seqs
        outputs = []
        for chunk in chunks:
            slots = [(chunk.pages[p // KEY_BLOCK], p % KEY_BLOCK) for p in range(chunk.stop)]
            self.cache.update(zip(slots[chunk.start :], chunk.tokens, strict=True))
            totals = np.cumsum([self.cache[slot] for slot in slots])[chunk.start :]
            pairs = zip(chunk.targets, totals, strict=True)
            outputs += [(total % 7 if t == BEST_TOKEN else t, total) for t, total in pairs if t != NO_TARGET]
        tokens, totals = np.array(outputs).reshape(-1, 2).T
        return StepOutput(tokens, totals, totals % 7)

    def finish(self):
        pass


def alone(request):
    if not request.max_tokens:
        return Result(list(request.prompt[1:]), np.cumsum(request.prompt)[:-1].tolist())
    result = Result()
    while len(result.tokens) < request.max_tokens and not set(result.tokens) & set(request.end_tokens):
        result.logprobs.append(total := sum(request.prompt) + sum(result.tokens))
        result.tokens.append(total % 7)
    return result


PROMPTS = st.tuples(st.integers(1, 150), st.integers(1, 99)).map(lambda n: tuple(range(n[1], n[1] + n[0])))
REQUESTS = st.builds(Request, PROMPTS, st.sampled_from([0, 1, 9]), st.sampled_from([(), (1, 2)]))


@given(st.lists(REQUESTS, max_size=8), st.integers(1, 200), st.integers(1, 5))
def test_every_request_gets_what_it_would_get_alone_also_from_a_small_cache(requests, tokens, sequences):
    settings = Settings(max_num_batched_tokens=tokens, max_num_seqs=sequences)
    with mock.patch.object(scheduler, "CACHE_TOKENS", 4 * KEY_BLOCK):
        assert serve(Summing(settings), requests, settings) == list(map(alone, requests))
