"""Where a rank maps the memory that another process shares with it."""

import pytest
import torch

from samesum.torch_backend.runtime.gpu_memory import SharedBytes, gpu_to_open_on

NODE = [f"GPU-{letter}" for letter in "abcdefgh"]


def rotated(shift):
    return NODE[shift:] + NODE[:shift]


@pytest.mark.parametrize("shift", [0, 3])
def test_with_peer_access_every_rank_stays_on_its_gpu(shift):
    for rank in range(8):
        peers = set(range(8)) - {rank}
        assert {gpu_to_open_on(sender, rotated(shift), rank, peers) for sender in NODE} == {rank}


@pytest.mark.parametrize("shift", [0, 3])
def test_without_peer_access_a_rank_finds_the_senders_gpu_under_its_own_number(shift):
    visible = rotated(shift)
    for rank in range(8):
        assert [visible[gpu_to_open_on(sender, visible, rank, peers=())] for sender in NODE] == NODE


def test_on_two_islands_only_the_far_ranks_go_to_the_senders_gpu():
    islands = [{0, 1, 2, 3}, {4, 5, 6, 7}]
    chosen = [gpu_to_open_on("GPU-b", NODE, rank, islands[rank // 4] - {rank}) for rank in range(8)]
    assert chosen == [0, 1, 2, 3, 1, 1, 1, 1]


def test_a_rank_that_does_not_see_the_senders_gpu_tries_its_own():
    assert gpu_to_open_on("GPU-a", NODE[4:], current=2, peers=(0, 1, 3)) == 2


@pytest.mark.gpu
def test_a_rank_sees_the_senders_memory_and_no_copy_of_it(gpu_ranks):
    shared = SharedBytes(1000, torch.device("cuda", 0))
    shared.tensor.fill_(7)

    def add_one(group):
        memory = shared.tensor
        memory += 1
        torch.cuda.synchronize(memory.device)
        return memory.device == group.device

    for _ in range(2):  # the second call maps the memory again
        assert gpu_ranks.run(add_one, world_size=1) == [True]
    assert shared.tensor.tolist() == [9] * 1000
