"""A private MPS daemon. Without one, ranks on one GPU take turns, and each collective costs about 20 ms."""

import os
import shutil
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

CONTROL = "nvidia-cuda-mps-control"
_PIPES = "CUDA_MPS_PIPE_DIRECTORY"


def _daemons(pipes: str) -> list[psutil.Process]:
    """Find the control daemon and its servers, which detach from the process that starts them."""
    return [
        process
        for process in psutil.process_iter(["name", "environ"])
        if process.info["name"].startswith("nvidia-cuda-mps") and (process.info["environ"] or {}).get(_PIPES) == pipes
    ]


@contextmanager
def private_mps(folder: Path, gpus: int) -> Iterator[None]:
    """Run an MPS daemon for the block, whose clients are the processes that are forked inside it.

    If the user has set up a daemon, that one is used.
    """
    if _PIPES in os.environ:
        yield
        return
    if shutil.which(CONTROL) is None:
        warnings.warn(
            f"{CONTROL} is not on the PATH, so the ranks take turns on the GPU: right, but slow", stacklevel=1
        )
        yield
        return
    for variable, name in ((_PIPES, "pipes"), ("CUDA_MPS_LOG_DIRECTORY", "logs")):
        (folder / name).mkdir()
        os.environ[variable] = str(folder / name)
    try:
        subprocess.run([CONTROL, "-d"], check=True, timeout=30, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        # The daemon keeps this choice of GPUs and numbers them from 0 for its clients. Unset, PyTorch counts all.
        if "CUDA_VISIBLE_DEVICES" in os.environ:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(gpus)))
        yield
    finally:
        daemons = _daemons(os.environ[_PIPES])
        with suppress(subprocess.TimeoutExpired):
            subprocess.run([CONTROL], input=b"quit\n", timeout=10, capture_output=True, check=False)
        for process in daemons:
            with suppress(psutil.NoSuchProcess):
                process.kill()
