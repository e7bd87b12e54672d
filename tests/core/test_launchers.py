import pytest

from samesum import InputError
from samesum.core.launchers import Place, existing_place, for_own_ranks

PLAIN = {"RANK": "1", "WORLD_SIZE": "4"}
TORCHRUN = PLAIN | {"TORCHELASTIC_RUN_ID": "a", "MASTER_ADDR": "head", "MASTER_PORT": "7", "LOCAL_RANK": "1"}
SRUN = {"SLURM_PROCID": "9", "SLURM_STEP_NUM_TASKS": "16", "SLURM_JOB_ID": "1", "SLURM_STEP_ID": "2"}


@pytest.mark.parametrize(
    ("launcher", "environment", "expected"),
    [
        (None, TORCHRUN, (1, 4, "head", 7)),
        (None, PLAIN, None),
        ("own", TORCHRUN, None),
        ("external", PLAIN, (1, 4, "127.0.0.1", 29500)),
        ("external", SRUN | {"SLURM_STEP_NODELIST": "gpu[07-09,12],cpu3"}, (9, 16, "gpu07", 20099)),
        ("external", SRUN | {"SLURM_STEP_NODELIST": "a-1,r[1,2]n[3]"}, (9, 16, "a-1", 20099)),
        ("external", SRUN | {"SLURM_STEP_NODELIST": "r[1,2]n[3]"} | PLAIN, (1, 4, "r1n3", 20099)),
    ],
)
def test_a_place_among_another_launchers_ranks(launcher, environment, expected):
    assert existing_place(launcher, environment) == expected


@pytest.mark.parametrize(
    ("launcher", "environment", "cause"),
    [
        ("external", {"SLURM_PROCID": "0"}, "found no ranks"),
        ("external", {"RANK": "0"}, "WORLD_SIZE is not set"),
        ("external", PLAIN | {"RANK": "4"}, "ranks count from 0"),
        ("srun", PLAIN, "use one of own, external"),
    ],
)
def test_an_environment_that_describes_no_ranks_is_refused(launcher, environment, cause):
    with pytest.raises(InputError, match=cause):
        existing_place(launcher, environment)


def test_private_ranks_start_at_their_owners_gpu():
    assert for_own_ranks(TORCHRUN, 3)["CUDA_VISIBLE_DEVICES"] == "1,2,0"
    assert for_own_ranks(TORCHRUN | {"CUDA_VISIBLE_DEVICES": "4,6"}, 2)["CUDA_VISIBLE_DEVICES"] == "6,4"
    assert for_own_ranks(TORCHRUN | {"CUDA_VISIBLE_DEVICES": "4"}, 1)["CUDA_VISIBLE_DEVICES"] == "4"
    assert existing_place(None, for_own_ranks(TORCHRUN, 0)) is None


def test_private_ranks_do_not_inherit_their_owners_place():
    inherited = for_own_ranks(TORCHRUN | {"LOCAL_WORLD_SIZE": "4"}, 3)
    assert not inherited.keys() & {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"}


def test_only_a_loopback_address_or_localhost_counts_as_loopback():
    hosts = ("127.0.0.1", "127.0.0.9", "::1", "localhost", "head", "10.0.0.1")
    assert [Place(0, 2, host, 1).is_on_loopback for host in hosts] == [True] * 4 + [False] * 2
