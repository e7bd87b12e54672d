"""Adapters take turns in the slots. A stand-in for a model shows which adapter and which cache each row ran with."""

import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from samesum.backends.backend import Backend
from samesum.backends.replica import RankState
from samesum.core.adapters.adapter import LowRank
from samesum.core.adapters.versions import AdapterVersion
from samesum.core.numerics.constants import KEY_BLOCK
from samesum.core.scheduling.requests import Request
from samesum.core.scheduling.scheduler import Scheduler
from samesum.core.scheduling.steps import StepByStep, StepOutput
from samesum.core.settings.settings import Settings


def adapter(number):
    return AdapterVersion.of({"projection": LowRank(np.zeros((1, 1)), np.zeros((1, 1)), number)})


class Telling(StepByStep):
    """Continues a sequence with its adapter's number, and fails if it reads a page that another adapter wrote."""

    def __init__(self, replica):
        self.replica = replica
        self.counts = Counter()
        self.slots = {0: 0}
        self.writers = {}
        self.uploads = 0

    def set_adapter(self, slot, adapter):
        self.slots[slot] = adapter["projection"].scale
        self.uploads += 1

    def step(self, chunks):
        for chunk in chunks:
            number = self.slots[chunk.adapter]
            assert all(self.writers[page] == number for page in chunk.pages[: chunk.start // KEY_BLOCK])
            self.writers |= dict.fromkeys(chunk.pages[chunk.start // KEY_BLOCK :], number)
        self.counts["steps"] += 1
        tokens = np.array([self.slots[chunk.adapter] for chunk in chunks if chunk.outputs])
        return StepOutput(tokens, -tokens, tokens, *np.zeros((2, len(tokens), 0)), np.zeros(0))


class Replicas(Backend):
    is_loaded = True

    def __init__(self, replicas=1, **settings):
        super().__init__(SimpleNamespace(name="stand-in"), Settings(**settings), replicas)
        self.runners = [Telling(replica) for replica in range(replicas)]
        self.states = [RankState(runner, Scheduler(runner, self.settings), None) for runner in self.runners]

    def send(self, message, size=None):
        return [message.handle(state) for state in self.states]


@pytest.mark.parametrize(("replicas", "max_loras"), [(1, 1), (1, 3), (3, 2)])
def test_each_request_runs_with_its_own_adapter_whatever_else_happens(replicas, max_loras):
    backend = Replicas(replicas, max_loras=max_loras, kv_cache_tokens=8 * KEY_BLOCK, max_num_seqs=5)
    backlog = backend.backlog
    rng = random.Random(replicas + max_loras)
    expected = {}

    def make_room(_):
        """Now and then, the cache gives way to the slots and loses what it held."""
        if gives_way := rng.random() < 0.1:
            backend.runners[0].writers.clear()
        return gives_way

    backend._make_room_for = make_room
    for _ in range(120):
        number = rng.randrange(7)
        request = Request(
            (1,) * rng.choice([3, 70, 190]), rng.randint(1, 30), adapter=adapter(number) if number else None
        )
        expected[backlog.add([request])[0]] = [number] * request.max_tokens
        if rng.random() < 0.1:
            backlog.remove([id := rng.choice(list(expected))])
            del expected[id]
        if rng.random() < 0.05:
            backend.start_afresh()
        if rng.random() < 0.4:
            backend.advance()
    assert backend.serve([Request((1,), 2, adapter=adapter(9))])[0].tokens == [9, 9]
    while backlog.unfinished_count:
        backend.advance()
    assert [result.tokens for result in backlog.results(expected)] == list(expected.values())
    assert backend.counts["cached"]
    assert all(runner.slots == backend.runners[0].slots for runner in backend.runners)
    assert len(backend.runners[0].slots) == 1 + max_loras


def test_a_stream_of_requests_for_one_adapter_does_not_starve_another():
    backend = Replicas()
    backend.backlog.add([Request((1,), 20, adapter=adapter(1))])
    backend.advance()
    waiting = backend.backlog.add([Request((1,), 2, adapter=adapter(2))])
    for _ in range(6):
        backend.backlog.add([Request((1,), 20, adapter=adapter(1))])
        backend.advance()
    assert [result.tokens for result in backend.backlog.results(waiting)] == [[2, 2]]


def test_a_call_runs_each_adapters_requests_together_and_sends_an_adapter_only_when_it_has_no_slot():
    backend = Replicas()
    results = backend.serve([Request((1,), 10, adapter=adapter(1 + index % 2)) for index in range(20)])
    assert [result.tokens[0] for result in results] == [1, 2] * 10
    assert backend.counts["steps"] == 20
    backend.start_afresh()
    backend.serve([Request((1,), 1, adapter=adapter(2))])
    assert backend.runners[0].uploads == 2


def test_a_prefix_is_shared_only_with_the_same_version():
    backend = Replicas(max_loras=2)
    prompt = (1,) * (KEY_BLOCK + 5)
    for version in (None, adapter(1), adapter(2), adapter(3)):
        backend.serve([Request(prompt, 1, adapter=version)])
    assert not backend.counts["cached"]
    backend.serve([Request(prompt, 1, adapter=adapter(1))])
    assert backend.counts["cached"] == KEY_BLOCK
