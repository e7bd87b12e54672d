"""The plans with which decode reads shared pages once."""

from collections import defaultdict

import numpy as np
import pytest

from samesum.core.scheduling.decode_plans import count_repeated_pages, order_by_prefix, plan_capacity, read_plan
from tests.prefixes import forest, plan_for


@pytest.mark.parametrize("seed", range(40))
def test_each_sequence_meets_just_its_pages_in_order_and_each_segment_in_one_tile(seed):
    random = np.random.default_rng(seed)
    groups = [(0, [0, 1, 64])]
    for shared_pages in random.integers(20, size=random.integers(1, 5)):
        lengths = shared_pages * 64 + random.integers(-70, random.choice([2, 70, 700]), size=random.integers(1, 70))
        groups.append((shared_pages, lengths.clip(0).tolist()))
    table, lengths = forest(groups, system_pages=random.integers(10), seed=seed)
    most_members = int(random.choice([1, 2, 5, 16, 64]))
    window = [None, 1, 64, 65, 700][seed % 5]
    plan = plan_for(table, lengths, most_members, window)

    met = {}
    for segment, members, visits in read_plan(plan.array):
        assert 0 < len(members) <= most_members and len(visits) <= 40
        assert not any((member, segment) in met for member in members)
        met |= {(member, segment): [] for member in members}
        for visit in visits:
            assert visit.first_member < visit.stop_member <= len(members)
            for member in members[visit.first_member : visit.stop_member]:
                met[member, segment].append((visit.block, visit.page, visit.keys))

    expected = defaultdict(list)
    for sequence, length in enumerate(lengths.tolist()):
        for index in range(max(length - (window or length), 0) // 64, -(-length // 64)):
            expected[sequence, index // 8].append((index % 8, table[sequence, index], min(length - 64 * index, 64)))
    assert met == expected
    assert plan.pages == sum(map(len, expected.values()))
    assert plan.pages - plan.visits <= count_repeated_pages(table, lengths, order_by_prefix(table, lengths))
    assert len(plan.array) <= plan_capacity(*table.shape)


@pytest.mark.parametrize(
    ("groups", "system_pages", "visits"),
    [
        ([(16, [1024 + 100] * 8)] * 32, 0, 32 * 16 + 256 * 2),
        ([(11, [704 + 100] * 8)] * 32, 0, 32 * 11 + 256 * 2),  # the prompts end within a segment
        ([(16, [1024 + 100] * 8)] * 32, 8, 256 // 16 * 8 + 32 * 8 + 256 * 2),
        ([(128, [8192 + 100] * 128)], 0, 128 // 16 * 128 + 128 * 2),
    ],
)
def test_a_shared_page_is_read_once_for_each_tile_of_its_sequences(groups, system_pages, visits):
    assert plan_for(*forest(groups, system_pages), most_members=16).visits == visits
