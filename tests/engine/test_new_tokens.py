"""The host hears of each new token, if it asks."""

import pytest

from samesum import Engine
from samesum.core.scheduling.requests import Request
from samesum.engine import loaded_model


@pytest.mark.parametrize("layout", [{"tp": 2}, {"dp": 2}], ids=["tp", "dp"])
@pytest.mark.usefixtures("borrowed_ranks")
def test_the_tokens_that_a_listener_hears_are_those_of_the_results(device, layout):
    heard = [[], []]

    def on_tokens(index, new):
        heard[index] += zip(new.tokens, new.logprobs, strict=True)

    with Engine("tiny", layers=1, device=device, **layout) as engine:
        results = loaded_model(engine).serve([Request((1, 2, 3), 3), Request((4,), 2)], on_tokens=on_tokens)
    assert heard == [list(zip(result.tokens, result.logprobs, strict=True)) for result in results]
