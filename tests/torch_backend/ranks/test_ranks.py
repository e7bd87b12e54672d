"""Ranks start, ship functions, name what went wrong, and leave nothing behind."""

import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest
import torch

from samesum import InputError, RankError
from samesum.testing import assert_same_bits
from samesum.torch_backend import Ranks, launch
from tests.commands import ENVIRONMENT, TORCHRUN, as_external_ranks, free_port


def marked_processes(mark):
    return [p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get("SAMESUM_TEST_MARK") == mark]


def caught(call):
    try:
        return call()
    except RankError as error:
        return str(error)


def test_results_come_back_by_rank_from_ranks_that_stay_up(cpu_ranks):
    first = cpu_ranks.run(lambda group: (group.rank, group.size, os.getpid()), world_size=3)
    assert [result[:2] for result in first] == [(0, 3), (1, 3), (2, 3)]
    assert cpu_ranks.run(lambda group: os.getpid())[:3] == [result[2] for result in first]


def test_a_rank_that_sits_a_job_out_does_not_unpack_it(cpu_ranks, tmp_path):
    def leave_mark():
        (tmp_path / str(os.getpid())).touch()

    class Marks:
        def __reduce__(self):
            return leave_mark, ()

    marks = Marks()
    pids = cpu_ranks.run(lambda _: marks or str(os.getpid()), world_size=3)
    assert {path.name for path in tmp_path.iterdir()} == set(pids)


@pytest.mark.gpu
def test_symmetric_memory_shrinks_to_fewer_ranks_and_grows_by_a_restart():
    def job(group):
        return group.all_reduce(torch.ones(1, device=group.device)).item(), os.getpid()

    with Ranks(3, device="cuda") as ranks:
        totals, pids = zip(*(ranks.run(job, world_size=size)[0] for size in (3, 2, 3)), strict=True)
    assert totals == (3, 2, 3)
    assert pids[0] == pids[1] != pids[2]


def test_the_process_group_serves_torch_distributed(cpu_ranks):
    def job(group):
        torch.distributed.all_reduce(x := torch.ones(1), group=group.process_group)
        return x.item()

    assert cpu_ranks.run(job, world_size=3) == [3, 3, 3]


def test_tensors_of_any_kind_travel_both_ways(cpu_ranks):
    tensors = [torch.arange(6.0).to(dtype).view(2, 3).T for dtype in (torch.float8_e4m3fn, torch.bfloat16, torch.bool)]
    tensors += [torch.ones(()), torch.ones(0, 3), torch.nn.Linear(2, 2).weight]
    for actual, expected in zip(cpu_ranks.run(lambda _: tensors, world_size=1)[0], tensors, strict=True):
        assert type(actual) is type(expected)
        assert_same_bits(actual, expected)


def test_a_function_that_names_torchs_ops_and_backends_travels(cpu_ranks):
    overload, namespace = torch.ops.aten.neg.default, torch.ops.aten

    def job(_):
        x = torch.ones(1) * torch.backends.cudnn.enabled
        return torch.ops.aten.add(overload(x), namespace.mul(x, 5)).item()

    assert cpu_ranks.run(job, world_size=1) == [4]


def die(group):
    if group.rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    group.all_reduce(torch.ones(4, device=group.device))


def stall(group):
    time.sleep(600 if group.rank == 2 else 0)
    group.all_reduce(torch.ones(4, device=group.device))


def skip(group):
    for _ in range(1 if group.rank == 2 else 2):
        group.all_reduce(torch.ones(4, device=group.device))


def throw(group):
    group.all_reduce(torch.ones(4, device=group.device) * (1 / (group.rank - 2)))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (die, "rank 2 died of signal 9"),
        (stall, r"rank 2 stalled: .* call 1, all_reduce of float32\[4\]"),
        (skip, "rank 2 is at the end of its function, while rank 0 is at call 2, all_reduce"),
        (throw, "rank 2 raised ZeroDivisionError"),
    ],
)
def test_a_faulty_rank_is_named_and_no_process_is_left(device, fault, message):
    with Ranks(3, device=device) as ranks:
        pids = ranks.run(lambda group: [os.getpid(), group.all_reduce(torch.ones(4, device=group.device))][0])
        with pytest.raises(RankError, match=message):
            ranks.run(fault, timeout=2)
        assert not any(map(psutil.pid_exists, pids))


def test_another_shape_raises_on_every_rank_and_the_next_run_starts_afresh(device):
    def job(group):
        x = torch.ones(5 if group.rank == 1 else 4, device=group.device)
        return [caught(lambda: group.all_reduce(x)) for _ in range(2)]

    with Ranks(3, device=device) as ranks:
        for first, second in ranks.run(job):
            assert "rank 1 is at call 1, all_reduce of float32[5]" in first
            assert "retired" in second
        assert ranks.run(lambda group: group.all_reduce(torch.ones(1, device=group.device)).item()) == [3, 3, 3]


@pytest.mark.parametrize("size", [16, 1 << 18])
def test_a_wait_for_data_has_a_deadline_too(device, size):
    """With no header to compare, it is the transport that gives up: on a GPU, inside the kernel."""

    def job(group):
        x = torch.ones(size, device=group.device)
        with group.channel.patiently():
            group.all_reduce(x)
        with group.agreed("three calls"):
            if group.rank == 1:
                time.sleep(2)
                return caught(lambda: group.channel.peers.fail("skipped"))
            return caught(lambda: ([group.all_reduce(x) for _ in range(3)], group.synchronize()))

    messages = launch(job, 3, device=device, timeout=1.5)
    for rank in (0, 2):
        assert f"rank 1 stalled: rank {rank} waited 1.5 s for it in call 2, all_reduce" in messages[rank]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_launcher_leaves_no_process_daemon_or_folder(device, how, tmp_path):
    program = f"""
        import time, torch
        from samesum.torch_backend import launch
        def job(group):
            group.all_reduce(torch.ones(1, device=group.device))
            print("up", flush=True)
            time.sleep(600)
        launch(job, 2, device={device!r})
    """
    folder = Path(subprocess.check_output(["mktemp", "-d"], text=True).strip())  # short: a socket's path is limited
    environment = ENVIRONMENT | {"SAMESUM_TEST_MARK": str(tmp_path), "TMPDIR": str(folder)}
    environment.pop("CUDA_MPS_PIPE_DIRECTORY", None)
    command = [sys.executable, "-c", textwrap.dedent(program)]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, start_new_session=True) as launcher:
        assert launcher.stdout.readline().startswith(b"up")
        running = marked_processes(str(tmp_path))
        assert len(running) >= 4
        assert any(process.name().startswith("nvidia-cuda-mps") for process in running) == (device == "cuda")
        os.killpg(launcher.pid, how)
    deadline = time.monotonic() + 30
    while marked_processes(str(tmp_path)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not marked_processes(str(tmp_path))
    assert not list(folder.glob("samesum-*"))


def test_a_kernel_with_no_source_file_travels(device):
    """As in a notebook, whose cells exist only in linecache."""
    cell = "import triton, triton.language as tl\n@triton.jit\ndef fill(out):\n    tl.store(out, 7)\n"
    program = f"""
        import linecache, torch
        from samesum.torch_backend import launch
        linecache.cache["<cell>"] = (0, None, {cell!r}.splitlines(True), "<cell>")
        exec(compile({cell!r}, "<cell>", "exec"))
        def job(group):
            if group.device.type == "cpu":
                return int("tl.store(out, 7)" in fill.src) * 7
            fill[(1,)](out := torch.zeros(1, dtype=torch.int32, device="cuda"))
            return out.item()
        print(launch(job, 1, device={device!r}))
    """
    assert subprocess.check_output([sys.executable, "-c", textwrap.dedent(program)], env=ENVIRONMENT) == b"[7]\n"


@pytest.mark.slow
def test_under_two_torchrun_agents_every_process_gets_all_results_and_one_starts_its_own(device, tmp_path):
    (script := tmp_path / "script.py").write_text(
        textwrap.dedent(f"""
            import os, pathlib, torch
            from samesum.torch_backend import launch
            def job(group):
                return group.all_reduce(torch.full((1,), 1.0 + group.rank, device=group.device)).item(), os.getpid()
            results = [launch(job, size, device={device!r}, transport=how) for size, how in ((3, "gloo"), (2, None))]
            assert results[0][int(os.environ["RANK"])][1] == os.getpid()
            if os.environ["RANK"] == "1":
                assert [total for total, pid in launch(job, 2, launcher="own") if pid != os.getpid()] == [3, 3]
            pathlib.Path(os.environ["RANK"]).write_text(str([[total for total, _ in run] for run in results]))
        """)
    )
    both = [*TORCHRUN[:3], "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    agents = [
        subprocess.Popen(
            [*both, f"--node-rank={node}", f"--nproc-per-node={2 - node}", script], env=ENVIRONMENT, cwd=tmp_path
        )
        for node in range(2)
    ]
    assert [agent.wait(200) for agent in agents] == [0, 0]
    assert [(tmp_path / rank).read_text() for rank in "012"] == ["[[6.0, 6.0, 6.0], [3.0, 3.0]]"] * 3


def test_a_command_joins_the_ranks_of_srun_and_only_the_first_prints():
    step = {"JOB_ID": "1", "STEP_ID": "0", "STEP_NUM_TASKS": "2", "STEP_NODELIST": "127.0.0.[1]"}
    shared = ENVIRONMENT | {f"SLURM_{name}": value for name, value in step.items()} | {"MASTER_PORT": str(free_port())}
    flags = ["--launcher=external", "--device=cpu", "--layers=1", "--tp=2", "--prompt=ab"]
    command = [sys.executable, "-m", "samesum", "score", *flags]
    tasks = [subprocess.Popen(command, env=shared | {"SLURM_PROCID": rank}, stdout=subprocess.PIPE) for rank in "01"]
    first, second = (task.communicate(timeout=200)[0] for task in tasks)
    assert first.startswith(b'{"token_ids": [97, 98], "logprobs": [-') and (second, tasks[1].returncode) == (b"", 0)


@pytest.mark.slow
def test_external_ranks_that_differ_in_settings_weights_or_prompts_are_refused():
    program = """
        import os
        from samesum import Engine, RankError
        rank, causes = int(os.environ["RANK"]), []
        for options, token in (({"bits_version": 1 + rank}, 0), ({"seed": rank}, 0), ({}, rank)):
            with Engine("tiny", layers=1, device="cpu", launcher="external", **options) as engine:
                try:
                    engine.score([[5, token]])
                except RankError as error:
                    causes.append(str(error).partition(" than")[0].removeprefix("rank 1 has other "))
        with Engine("tiny", layers=1, device="cpu", launcher="external", tp=2) as engine:
            print(causes, len(engine.generate([[5, 6]], max_tokens=2, temperature=1.0, stop=["ab"], n=2)))
    """
    assert as_external_ranks(program, {}, {}) == ["['settings', 'weights', 'requests'] 2"] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ([{}], "s for rank 1 of 2 at 127.0.0.1"),
        ([{"RANK": "1"}], "s for rank 0 of 2 at 127.0.0.1"),
        ([{}, {"WORLD_SIZE": "3"}], "rank 1 counts 3 ranks, and rank 0 counts 2"),
    ],
)
def test_an_external_rank_that_is_missing_or_counts_otherwise_is_named(changes, cause):
    timeout = 0.01 if len(changes) == 1 else 2
    program = f"from samesum.torch_backend import launch; launch(print, 2, launcher='external', timeout={timeout})"
    assert cause in as_external_ranks(program, *changes)[0]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"world_size": 0}, "rank count is 0"),
        ({"world_size": 10_000}, "limit of 64"),
        ({"world_size": 2, "device": "tpu"}, "'tpu'"),
        ({"world_size": 2, "transport": "symmetric"}, "needs a GPU"),
        ({"world_size": 2, "timeout": 0}, "timeout"),
    ],
)
def test_bad_arguments_start_nothing(arguments, cause):
    with pytest.raises(InputError, match=cause):
        launch(print, **arguments)
