"""Groups on process groups that the program has made itself."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from samesum import InputError, RankError, jax_reference
from samesum.testing import assert_same_bits
from samesum.torch_backend import Group, Ranks, launch
from samesum.torch_backend.arrays import to_numpy


@pytest.fixture(scope="module")
def four():
    with Ranks(4) as ranks:
        yield ranks


def term(rank):
    return torch.randn(5, 33, generator=torch.Generator().manual_seed(rank)).bfloat16() * 4**rank


def total(numbers):
    return jax_reference.all_reduce(to_numpy(torch.stack([term(n) for n in numbers])), order="rank-narrow")


def summed(process_group, **options):
    group = Group.from_process_group(process_group, **options)
    return group.rank, group.size, group.all_reduce(term(dist.get_rank()).to(group.device), order="rank-narrow")


def test_the_whole_world_can_be_joined_again_and_again(four):
    for results in four.run(lambda _: [summed(given) for given in (None, dist.group.WORLD, None)]):
        for _, size, value in results:
            assert size == 4
            assert_same_bits(value, total(range(4)))


def test_a_subgroup_needs_only_its_members(four):
    def job(_):
        members = dist.new_group([0, 2, 3])
        if dist.get_rank() != 1:
            return summed(members, device="cpu")
        with pytest.raises(InputError, match="rank 1 is not in this process group"):
            Group.from_process_group(members)

    for place, (rank, size, value) in enumerate(filter(None, four.run(job))):
        assert (rank, size) == (place, 3)
        assert_same_bits(value, total([0, 2, 3]))


def test_each_dimension_of_a_mesh_is_a_group(four):
    def job(_):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        with pytest.raises(InputError, match="the mesh has 2 dimensions"):
            Group.from_process_group(mesh)
        return summed(mesh["tp"])[2], summed(mesh.get_group("dp"))[2]

    for rank, (across_tp, across_dp) in enumerate(four.run(job)):
        assert_same_bits(across_tp, total([rank & 2, rank | 1]))
        assert_same_bits(across_dp, total([rank & 1, rank | 2]))


def test_errors_name_ranks_as_the_program_counts_them(four):
    def job(_):
        rank, differing, absent = dist.get_rank(), dist.new_group([1, 3]), dist.new_group([0, 2])
        if rank == 2:
            return None
        with pytest.raises(RankError) as caught:
            Group.from_process_group(differing if rank else absent, timeout=20 if rank else 0.2).all_reduce(
                torch.ones(rank)
            )
        return str(caught.value)

    stalled, disagreeing, *_ = four.run(job)
    assert stalled.startswith("rank 2 stalled: rank 0 waited 0.2 s for it in from_process_group")
    assert "rank 3 is at call 1, all_reduce of float32[3]" in disagreeing and "rank 1 is at" in disagreeing


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"process_group": "tp"}, "give a ProcessGroup or a DeviceMesh"),
        ({"device": "tpu"}, "device 'tpu' is not supported"),
        ({"transport": "nccl"}, "needs a GPU"),
        ({"timeout": 0}, "the timeout is 0"),
    ],
)
def test_bad_arguments_are_refused(four, options, message):
    def job(_):
        with pytest.raises(InputError, match=message):
            Group.from_process_group(**options)
        return True

    assert all(four.run(job))


def test_it_needs_torch_distributed():
    with pytest.raises(InputError, match="call init_process_group first"):
        Group.from_process_group()


@pytest.mark.gpu
def test_subgroups_that_share_a_gpu_sum_on_symmetric_memory():
    def job(_):
        os.environ.pop("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", None)
        pairs = [dist.new_group(pair, backend="gloo") for pair in ([0, 2], [1, 3])]
        own = pairs[dist.get_rank() % 2]
        group = Group.from_process_group(own, device="cuda")
        with pytest.raises(InputError, match="needs a process group with NCCL"):
            Group.from_process_group(own, device="cuda", transport="nccl")
        return group.transport, summed(own, device="cuda")[2], summed(None)[2]

    for rank, (transport, in_pair, in_all) in enumerate(launch(job, 4, device="cuda", transport="gloo")):
        assert transport == "symmetric"
        assert_same_bits(in_pair, total([rank % 2, rank % 2 + 2]))
        assert_same_bits(in_all, total(range(4)))
