import pytest

from samesum import InputError
from samesum.core.settings.placement import Machine, View

GPUS = [f"GPU-{letter}" for letter in "abcdefgh"]
HALVES = [range(4), range(4, 8)]
ACROSS_HALVES = [pair for a in GPUS[:4] for b in GPUS[4:] for pair in ((a, b), (b, a))]
# For 8 ranks: their GPUs' indices, the ranks on the fullest GPU, and the transports of all and of each half.
MACHINES = {
    "8 GPUs": ([View("", GPUS)] * 8, [*range(8)], 1, "symmetric", "symmetric"),
    "2 of 8 visible": ([View("", [GPUS[5], GPUS[2]])] * 8, [0, 1] * 4, 4, "symmetric", "symmetric"),
    "one visible to each": ([View("", [gpu]) for gpu in GPUS], [0] * 8, 1, "nccl", "nccl"),
    "one GPU": ([View("", GPUS[:1])] * 8, [0] * 8, 8, "symmetric", "symmetric"),
    "numbered anew for each": ([View("", GPUS[n:] + GPUS[:n]) for n in range(8)], [0] * 8, 1, "nccl", "nccl"),
    "no peer access across": ([View("", GPUS, ACROSS_HALVES)] * 8, [*range(8)], 1, "nccl", "symmetric"),
    "two nodes": ([View("a", GPUS[:4])] * 4 + [View("b", GPUS[4:])] * 4, [*range(4)] * 2, 1, "nccl", "symmetric"),
}


@pytest.mark.parametrize("name", MACHINES)
def test_each_rank_gets_a_gpu_and_each_group_its_fastest_transport(name):
    views, indices, sharing, *transports = MACHINES[name]
    machine = Machine(views)
    assert ([machine.index(rank) for rank in range(8)], machine.sharing(8)) == (indices, sharing)
    assert [machine.transport(groups, None) for groups in ([range(8)], HALVES)] == transports
    assert machine.transport(HALVES, "gloo") == "gloo" and machine.sharing(1) == 1


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("one visible to each", "rank 0 does not see that of rank 1; use nccl"),
        ("no peer access across", "the GPU of rank 0 has none to that of rank 4"),
        ("numbered anew for each", "ranks 0 and 1 both have cuda:0"),
        ("two nodes", "stays within one node"),
    ],
)
def test_symmetric_memory_that_cannot_work_is_refused(name, cause):
    with pytest.raises(InputError, match=cause):
        Machine(MACHINES[name][0]).transport([range(8)], "symmetric")


@pytest.mark.parametrize(
    ("views", "chosen", "transport", "sharing"),
    [
        ([View("", GPUS)] * 2, GPUS[6:], "symmetric", 1),
        ([View("", GPUS)] * 2, GPUS[:1] * 2, "symmetric", 2),
        ([View("", [gpu]) for gpu in GPUS[:2]], GPUS[:2], "nccl", 1),  # as under Ray, or --gpus-per-task=1
        ([View("", GPUS, ACROSS_HALVES)] * 2, GPUS[3:5], "nccl", 1),
    ],
)
def test_ranks_that_have_chosen_their_gpus_get_the_transport_that_works_there(views, chosen, transport, sharing):
    machine = Machine(views, chosen)
    assert (machine.transport([range(2)], None), machine.sharing(2)) == (transport, sharing)
