"""The experiment `serving`: what it counts, what it refuses to time, and which way its ratios point."""

from itertools import count
from types import SimpleNamespace

import pytest

from samesum.experiments import Context
from samesum.experiments.benchmarks.serving import loads
from samesum.experiments.benchmarks.whole_jobs import models
from samesum.experiments.performance import serving


def test_answers_that_differ_are_counted_and_other_requests_are_not(tmp_path):
    numbers = count()

    def complete(body):
        if "temperature" not in body:
            return {}
        number = next(numbers)
        return {"token_ids": [number % 2] * body["max_tokens"], "logprobs": {"token_logprobs": [-(number % 4)]}}

    folder = models.write_config(tmp_path, models.TINY)
    counts = loads.count_answers(SimpleNamespace(complete=complete), folder, loads.REPEATED.shrunk(), seed=0)
    assert counts == {"tries": 8, "distinct_answers": 2, "distinct_logprobs": 4}


def test_a_benchmark_in_which_the_server_gave_too_few_tokens_has_no_figures():
    with pytest.raises(RuntimeError, match="63 of 64 tokens"):
        loads._figures({"completed": 8, "total_output_tokens": 63}, loads.REPEATED.shrunk())


def test_a_ratio_is_above_1_where_our_server_is_the_better_one(monkeypatch):
    def measurements(_context, _model, column, _finished):
        slowness = 1 if column == "ours" else 2
        yield "saturation", {loads.THROUGHPUT: 100 / slowness} | dict.fromkeys(loads.TIMES_MS, slowness)

    monkeypatch.setattr(serving, "_measurements", measurements)
    monkeypatch.setattr(serving, "find_spec", lambda _: SimpleNamespace(origin=None))
    monkeypatch.setattr(serving, "version", lambda _: "0")
    row = serving.row(Context(quick=True, jobs="saturation"), {"kernel": models.TINY, "case": "saturation"})
    assert [value for name, value in row.items() if name.endswith("_speed")] == [2] * 5
    assert row["peer"] == "vLLM 0, Python front end"
