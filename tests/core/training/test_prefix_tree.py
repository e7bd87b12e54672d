"""A pack with shared prefixes holds each block once, and still gives every sequence its own tokens and targets."""

import numpy as np
import pytest

from samesum.core.training.packs import pack_of, packs_of, sequences_by_pack
from samesum.core.training.prefix_tree import PrefixTree, share_rows

SYSTEM = [*range(64)]
PROMPT = [*SYSTEM, *range(100, 164)]


def ones(sequences):
    return [np.ones(len(tokens) - 1, np.float32) for tokens in sequences]


def test_a_system_prompt_its_prompts_and_their_answers_form_a_tree():
    other_prompt = [*SYSTEM, *range(200, 270)]
    rows = share_rows([[*PROMPT, 1, 2, 3], [*PROMPT, 4, 5], [*other_prompt, 6], [*other_prompt, 7, 8], [9, 9]])
    assert rows.tree == PrefixTree(lengths=(130, 1, 70, 7, 1), starts=(0, 128, 64, 128, 0))
    assert [pages.tolist() for pages in rows.tree.page_paths()] == [[0, 1, 2], [0, 1, 3], [0, 4, 5], [0, 4, 6], [7]]
    assert [rows.tree.readers(0, position) for position in (63, 64, 128)] == [range(4), range(2), range(1)]
    assert rows.fork_rows.tolist() == [127, 63]
    assert rows.targets[-2:].tolist() == [4, 200]


@pytest.mark.parametrize("seed", range(20))
def test_each_sequence_finds_its_tokens_in_a_random_tree(seed):
    random = np.random.default_rng(seed)
    sequences = [random.integers(3, size=200).tolist()]
    for _ in range(8):
        kept = sequences[-1][: random.choice([2, 63, 64, 65, 128, 129, 130, 500])]
        sequences.append(kept + random.integers(3, size=random.choice([0, 0, 1, 64, 100])).tolist())
    rows = share_rows(sequences)
    row_of_target = np.append(np.arange(len(rows.tokens)), rows.fork_rows)
    paths = rows.tree.paths()
    for tokens, indices in zip(sequences, rows.target_indices, strict=True):
        sequence_rows = row_of_target[indices]
        assert rows.targets[indices].tolist() == tokens[1:]
        assert rows.tokens[sequence_rows].tolist() == tokens[:-1]
        assert rows.tree.positions()[sequence_rows].tolist() == list(range(len(tokens) - 1))
        assert any(np.array_equal(path[: len(indices)], sequence_rows) for path in paths)
    for branch, path in enumerate(paths):
        for position in range(rows.tree.starts[branch], len(path), 64):
            readers = [index for index, other in enumerate(paths) if path[position] in other]
            assert list(rows.tree.readers(branch, position)) == readers


def test_the_weights_of_one_target_are_added_in_the_sequences_order():
    sequences = [[*SYSTEM, 1], [5], [*SYSTEM, 1], [*SYSTEM, 2], [*SYSTEM, 1]]
    weights = [row * weight for row, weight in zip(ones(sequences), [2**24, 0, 1, 8, 1], strict=True)]
    pack = pack_of(sequences, weights, share_prefixes=True)
    assert pack.lengths == (64,)
    assert pack.grad[62:].tolist() == [-(2**24) - 8, -(2**24), -8]
    assert pack.teaches_to_end_with(2)
    assert not pack.teaches_to_end_with(60)


def test_prompts_shorter_than_a_block_give_a_plain_pack():
    sequences = [[*SYSTEM[:63], 1, 2], [*SYSTEM[:63], 3, 4]]
    assert pack_of(sequences, ones(sequences), share_prefixes=True).sharing is None


def test_a_group_that_outgrows_a_pack_goes_on_with_its_prefix_again():
    sequences = [PROMPT + [answer] * 10 for answer in range(5)]
    assert sequences_by_pack(sequences, 158, share_prefixes=True) == [range(3), range(3, 5)]
    packs = packs_of(sequences, ones(sequences), 158, share_prefixes=True)
    assert [pack.lengths for pack in packs] == [(137, 9, 9), (137, 9)]
