import gc
import os
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import cloudpickle
import pytest
from hypothesis import settings

from samesum.cli.app import main
from tests.commands import ROOT

RARE_COLLECTIONS = (100_000, 20, 20)  # tracing and imports make many objects and little garbage
os.environ["JAX_PLATFORMS"], os.environ["JAX_NUM_CPU_DEVICES"] = "cpu", "8"
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")  # or Inductor first compiles a probe for each instruction set
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # or each rank starts a pool that imports torch anew
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # a thread that spins takes its core from the other worker
os.environ.setdefault("TRITON_DISABLE_LINE_INFO", "1")  # kernels then compile faster
gc.set_threshold(*RARE_COLLECTIONS)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and so would its children
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

pytest_plugins = ["pytester"]
STARTED = time.monotonic()
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SLOW_FILES = (
    "test_compile_sm90",
    "test_compile_cards",
    "test_built_in",
    "test_traced_model",
    "test_docs",
    "test_passes",
    "test_ranks",
)

# The GPU tests, in parts that each end within five minutes. The last takes every file that is not named.
GPU_PARTS = {
    "ops": (
        "ops",
        "chained",
        "lora_ops",
        "lora_tiles",
        "versions",
        "fp8_ops",
        "sequence_ops",
        "sampling",
        "experts",
        "padding",
        "portable_kernels",
        "planned_decode",
        "gated_ops",
        "delta_ops",
    ),
    "collectives": (
        "collectives",
        "symmetric",
        "fused_ops",
        "pytorch_fused",
        "joining",
        "ranks",
        "checks",
    ),
    "models": ("model", "fp8_model", "nn", "passes", "steps", "adapter_steps", "shared_reads", "diff"),
    "families": ("model_parts", "gated_parts", "hybrid_families", "position_parts", "delta_layer", "latent"),
    "engine": (
        "adapters",
        "engine",
        "handover",
        "rollouts",
        "streams",
        "constraints",
        "shared_scores",
        "interop",
        "gpu_memory",
        "handover_check",
        "verify",
    ),
    "training": (
        "gradients",
        "model_gradients",
        "patch",
        "patch_gradients",
        "patch_loops",
        "patch_peft",
        "head_scores",
        "head_pass",
        "input_gradient",
        "row_sums",
        "tree_ops",
        "patch_sharing",
        "patch_delta",
    ),
    "trainer": (
        "lora_trainer",
        "fp8_training",
        "sinks_and_latents",
        "trainer",
        "trained_parts",
        "calls",
        "optimizer",
        "digests",
        "saved",
        "accidents",
        "filters",
        "grpo",
        "in_flight",
        "shared_prefixes",
        "expert_parallel",
    ),
    "node": ("doctor", "multi_gpu"),
    "commands": (),
}


def pytest_ignore_collect(collection_path, config):
    """A GPU machine need not have what only CPU tests import."""
    if (wanted := config.getoption("--gpu-part")) and collection_path.match("test_*.py"):
        parts = {f"test_{name}.py": part for part, names in GPU_PARTS.items() for name in names}
        return (
            collection_path.parent.name in ("text", "server")
            or collection_path.name in ("test_lm_eval.py", "test_trl.py")
            or parts.get(collection_path.name, "commands") != wanted
            or None
        )


def pytest_configure(config):
    """The workers and their children share what JAX compiles, for one run."""
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="samesum-jax-")
        config.add_cleanup(folder.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder.name
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.05"


def pytest_unconfigure():
    """Triton would report the objects that `gc.freeze` has kept as leaks."""
    gc.unfreeze()


def guards_against_xla(path):
    """These hold that XLA's optimisations change no bit. Elsewhere the time goes into compiling, so it does fewer."""
    return (path.parent.name == "jax_reference" and path.stem != "test_traced_model") or path.stem == "test_check"


@pytest.fixture(scope="module", autouse=True)
def _xla_optimises_where_it_matters(request):
    quick = not guards_against_xla(request.path) and not request.config.getoption("--gpu-part")
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(int(quick))
    if jax := sys.modules.get("jax"):
        jax.config.update("jax_disable_most_optimizations", quick)


@pytest.fixture(scope="module", autouse=True)
def _collections_skip_what_earlier_files_left():
    gc.freeze()


def pytest_collection_modifyitems(items):
    """No guard may find a function that was compiled quickly. Short files come last, so both workers end together."""

    def place(path):
        return not guards_against_xla(path), path.is_relative_to(ROOT / "tests/core"), path.stem not in SLOW_FILES

    items.sort(key=lambda item: place(item.path))


def pytest_addoption(parser):
    parser.addoption("--gpu-part", choices=list(GPU_PARTS), help="run only the files of this part")
    parser.addoption("--gpu-record", type=Path, help="fail if a test is skipped, and write a record of the run here")


@pytest.hookimpl(tryfirst=True)
def pytest_sessionfinish(session):
    if not (path := session.config.getoption("--gpu-record")) or hasattr(session.config, "workerinput"):
        return
    import torch

    from samesum.core.records import record_text

    stats = session.config.pluginmanager.get_plugin("terminalreporter").stats
    outcomes = ("passed", "failed", "error", "skipped")
    ended = [(report.nodeid, name) for name in outcomes for report in stats.get(name, ())]
    by_file = Counter((test.split("::")[0], name) for test, name in ended)
    counts = {name: len(stats.get(name, ())) for name in outcomes}
    counts["not_run"] = session.testscollected - len(dict(ended))
    if counts["skipped"]:
        print(f"\n{counts['skipped']} tests were skipped, which fails this run")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
    if torch.cuda.is_available():  # without a GPU there is nothing to record, and an earlier record stays
        files = sorted({file for file, _ in by_file})
        rows = [{"file": file} | {name: by_file[file, name] for name in outcomes} for file in files]
        seconds = round(time.monotonic() - STARTED)
        path.write_text(record_text("gpu_tests", torch.cuda.get_device_name(), rows, counts=counts, seconds=seconds))


def pytest_runtest_setup(item):
    needed = 8 if item.get_closest_marker("multi_gpu") else 1 if item.get_closest_marker("gpu") else 0
    if needed:
        import torch

        if torch.cuda.device_count() < needed:
            pytest.skip(f"needs {needed} GPUs")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def arithmetic(device):
    return "hopper" if device == "cuda" else "exact"


@pytest.fixture(scope="session")
def cpu_ranks(samesum_ranks):
    (ranks := samesum_ranks(8)).run(lambda _, limits=RARE_COLLECTIONS: gc.set_threshold(*limits))
    return ranks


@pytest.fixture(scope="module")
def borrowed_ranks(cpu_ranks):
    """Engines and commands on the CPU take the shared ranks, which have done their imports, and start none."""
    start = type(cpu_ranks)._run_on_own

    def run_on_shared(own, *job):
        with cpu_ranks._lock:  # a server sends from a thread of its own
            return start(cpu_ranks if own.device == "cpu" else own, *job)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(cpu_ranks), "_run_on_own", run_on_shared)
        yield
    cpu_ranks.run(lambda _: getattr(sys.modules.get("samesum.backends.on_ranks"), "_STATE_BY_BACKEND", {}).clear())


@pytest.fixture(autouse=True)
def _functions_travel_by_value(request):
    """Or each rank would import the test's module, and with it JAX. On a GPU that cost does not matter."""
    if request.node.get_closest_marker("gpu") or request.node.get_closest_marker("multi_gpu"):
        yield
        return
    cloudpickle.register_pickle_by_value(request.module)
    yield
    cloudpickle.unregister_pickle_by_value(request.module)


@pytest.fixture(scope="module")
def gpu_ranks():
    from samesum.torch_backend import Ranks

    with ExitStack() as stack:
        started = {}

        def run(fn, world_size=8, **options):
            """Symmetric memory cannot grow again on ranks that ran a smaller job, so the usual sizes have their own."""
            size = min(started, default=1) if world_size == 1 else world_size if world_size <= 4 else 8
            if size not in started:
                started[size] = stack.enter_context(Ranks(size, device="cuda"))
            return started[size].run(fn, world_size=world_size, **options)

        yield SimpleNamespace(run=run, device="cuda")


@pytest.fixture
def ranks(device, request):
    """Eight ranks that all tests share. Pass `world_size` to `run`."""
    return request.getfixturevalue("gpu_ranks" if device == "cuda" else "cpu_ranks")


@pytest.fixture(scope="session")
def smollm2():
    from samesum import InputError
    from samesum.core.model.checkpoint import open_checkpoint

    try:
        return open_checkpoint(SMOLLM2).folder
    except InputError as error:
        pytest.skip(f"{SMOLLM2} could not be downloaded: {error}")


class Ended(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def samesum(capsys, monkeypatch, tmp_path):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["samesum", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return Ended(ended.value.code, *capsys.readouterr())

    return run
