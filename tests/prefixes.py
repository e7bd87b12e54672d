"""Page tables of sequences that share prefixes."""

import itertools

import numpy as np

from samesum.core.scheduling.decode_plans import order_by_prefix, plan_decode
from samesum.core.scheduling.steps import pages_for


def forest(groups, system_pages=0, seed=0):
    """Return the page table and the lengths of sequences in a random order, on random pages other than 0.

    Each group is the number of pages that its sequences share, and their lengths. The first `system_pages` of those
    are the same in all groups. A length of 0 is padding.
    """
    random = np.random.default_rng(seed)
    lengths = np.array([length for _, group_lengths in groups for length in group_lengths], np.int32)
    new_ids = itertools.count(1)
    system = list(itertools.islice(new_ids, system_pages))
    table = np.zeros((len(lengths), pages_for(int(lengths.max()))), np.int32)
    rows = iter(table)
    for shared_pages, group_lengths in groups:
        prefix = [*system[:shared_pages], *itertools.islice(new_ids, max(shared_pages - system_pages, 0))]
        for length, row in zip(group_lengths, rows, strict=False):
            shared = prefix[: length // 64]
            row[: pages_for(length)] = [*shared, *itertools.islice(new_ids, pages_for(length) - len(shared))]
    renumbered = np.append(0, 1 + random.permutation(table.max())).astype(np.int32)
    order = random.permutation(len(lengths))
    return renumbered[table[order]], lengths[order]


def plan_for(table, lengths, most_members, window=None):
    return plan_decode(table, lengths, order_by_prefix(table, lengths), most_members, window)
