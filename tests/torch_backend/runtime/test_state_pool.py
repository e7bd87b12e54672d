"""The pool of recurrent states takes the memory that is counted for it, and no more than there is."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from samesum.core.model.family import read_spec
from samesum.core.model.shards import Shard
from samesum.core.model.spec import CacheForm
from samesum.core.scheduling.memory import page_bytes, state_bytes, step_bytes
from samesum.core.scheduling.steps import CacheSize
from samesum.core.settings.settings import Settings
from samesum.torch_backend import nn
from samesum.torch_backend.runtime.cache import Cache
from tests.hybrids import HYBRIDS

SPEC = read_spec(HYBRIDS["qwen3_5"])  # its keys of 24 and its values of 16 are both padded
SLOT_BYTES = state_bytes(SPEC, "bfloat16", Shard())


@pytest.fixture(scope="module")
def model():
    return nn.CausalLM(SPEC, layout=nn.Layout(device="cpu", dtype=torch.bfloat16))


def test_the_bytes_of_a_state_count_its_padding(model):
    assert 2 * model.blocks[0].token_mixer.new_cache(1).nbytes == SLOT_BYTES


@pytest.mark.parametrize(("free_slots", "peer_slots", "expected"), [(99, 99, 24), (10.5, 99, 8), (99, 3, 3), (0, 9, 1)])
def test_beside_a_fixed_cache_the_states_take_what_memory_is_left(model, monkeypatch, free_slots, peer_slots, expected):
    settings = Settings(dtype="bfloat16", device="cpu", kv_cache_tokens=128)
    peers = SimpleNamespace(share=lambda _, values: [values, [peer_slots]])
    channel = SimpleNamespace(placement=SimpleNamespace(sharing=1), patiently=nullcontext, peers=peers)
    group = SimpleNamespace(device=torch.device("cpu"), channel=channel)
    cache = Cache(model, settings, group)
    group.device = torch.device("cuda")  # only the sizes are chosen as on a GPU
    for_others = step_bytes(SPEC, settings) + 2 * page_bytes(SPEC, "bfloat16", Shard(), CacheForm.TOKEN_PAGES)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (for_others + int(free_slots * SLOT_BYTES), 0))
    cache.grow(CacheSize(pages=2, longest=100, sequences=8))
    assert (cache.size.pages, cache.other_pools[CacheForm.STATES].pages) == (2, expected)
