"""Runs a measurement in a new process, which has the GPU to itself, and passes on each result as it comes.

The parent calls `results_of`, and the worker's module calls `serve`.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import psutil

from samesum.core.errors import RankError

Result = tuple[str, Any]  # a key, and its JSON value
RESULT_DEADLINE_S = 1800
EXIT_DEADLINE_S = 30
POLL_S = 0.05
LOG_TAIL = 3000  # characters


def serve(measure: Callable[..., Iterable[Result]]) -> None:
    """Call `measure` with the keywords that the parent gave, and hand over each result that it yields."""
    task, results_path = sys.argv[1:]
    parent = os.getppid()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # An engine then ends its own processes.
    with open(results_path, "a") as results:
        for result in measure(**json.loads(task)):
            print(json.dumps(result), file=results, flush=True)
            if os.getppid() != parent:  # It was killed, and nobody will read further results.
                return


def _next_result(process: subprocess.Popen[bytes], results: IO[str]) -> Result:
    """Wait for the worker's next line. Raises `RankError` if it ends or stalls first."""
    deadline = time.monotonic() + RESULT_DEADLINE_S
    line = ""
    while True:
        status = process.poll()  # This comes before the read, which then sees all that an ended worker wrote.
        line += results.readline()
        if line.endswith("\n"):
            key, value = json.loads(line)
            return key, value
        if status is not None:
            raise RankError(f"ended with status {status}")
        if time.monotonic() > deadline:
            raise RankError(f"gave no result for {RESULT_DEADLINE_S} s")
        time.sleep(POLL_S)


def end_process(process: subprocess.Popen[bytes], *, interrupt: bool, deadline_s: float) -> None:
    """Wait for a process to end, and kill what is left of it and of its children, which may hold GPU memory."""
    if process.poll() is not None:
        return
    children = psutil.Process(process.pid).children(recursive=True)
    if interrupt:
        process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(deadline_s)
    process.kill()
    process.wait()
    for child in children:
        with suppress(psutil.NoSuchProcess):
            child.kill()
    psutil.wait_procs(children, deadline_s)


def results_of(
    name: str, module: str, task: Mapping[str, Any], *, count: int, environment: Mapping[str, str] | None = None
) -> Generator[Result, None, None]:
    """Run `module` in a new process, and yield its `count` results. Closing the generator ends the process.

    `task` has the keywords of the function that the module serves, and `environment` has further variables. If the
    worker fails, a `RankError` gives its `name`, the end of its output, and a file that keeps all of that.
    """
    with (
        tempfile.NamedTemporaryFile("r", prefix="samesum-results-") as results,
        tempfile.NamedTemporaryFile(prefix="samesum-worker-", suffix=".log", delete=False) as log,
    ):
        command = [sys.executable, "-m", module, json.dumps(task), results.name]
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))  # so that it imports the same code as we do
        variables = {**os.environ, "PYTHONPATH": search_path, "PYTHONUNBUFFERED": "1", **(environment or {})}
        process = subprocess.Popen(command, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        received = 0
        has_failed = False
        try:
            while received < count:
                result = _next_result(process, results)
                received += 1
                yield result
        except RankError as error:
            has_failed = True
            tail = Path(log.name).read_text(errors="replace")[-LOG_TAIL:]
            raise RankError(f"{name} {error}. Its output is in {log.name}, and ends:\n{tail}") from None
        finally:
            end_process(process, interrupt=received < count, deadline_s=EXIT_DEADLINE_S)
            if not has_failed:
                os.unlink(log.name)
