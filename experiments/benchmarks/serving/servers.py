"""Starts our server or vLLM's on loopback, with dummy weights and the server's defaults."""

import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http import HTTPStatus
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from samesum.experiments.harness.workers import end_process

HOST = "127.0.0.1"
START_DEADLINE_S = 900
ANSWER_DEADLINE_S = 300
EXIT_DEADLINE_S = 15
POLL_S = 0.2


class Server:
    """A server's process, which may still be starting."""

    def __init__(self, process: subprocess.Popen[bytes], port: int) -> None:
        self._process = process
        self.port = port

    def _is_healthy(self) -> bool:
        with suppress(OSError), closing(HTTPConnection(HOST, self.port, timeout=5)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == HTTPStatus.OK
        return False

    def wait_until_healthy(self) -> None:
        """Return once the server answers. Raise RuntimeError if it ends first, or takes too long."""
        deadline = time.monotonic() + START_DEADLINE_S
        while not self._is_healthy():
            if self._process.poll() is not None:
                raise RuntimeError(f"the server ended with status {self._process.returncode}")
            if time.monotonic() > deadline:
                raise RuntimeError(f"the server did not start within {START_DEADLINE_S} s")
            time.sleep(POLL_S)

    def complete(self, body: dict[str, Any]) -> dict[str, Any]:
        """Send one request for a completion, and return its first choice."""
        with closing(HTTPConnection(HOST, self.port, timeout=ANSWER_DEADLINE_S)) as connection:
            connection.request("POST", "/v1/completions", json.dumps(body), {"content-type": "application/json"})
            response = connection.getresponse()
            answer = response.read()
        if response.status != HTTPStatus.OK:
            raise RuntimeError(f"the server answered with status {response.status}: {answer[:300]!r}")
        return json.loads(answer)["choices"][0]


def _command(engine: str, model: str, device: str, port: int) -> list[str]:
    """Return the command that starts a server. Neither logs its requests."""
    flags = ["serve", model, "--load-format", "dummy", "--host", HOST, "--port", str(port)]
    if engine == "vllm":
        return [sys.executable, "-m", "vllm.entrypoints.cli.main", *flags, "--disable-uvicorn-access-log"]
    return [sys.executable, "-m", "samesum", *flags, "--device", device]


@contextmanager
def starting(engine: str, folder: Path, device: str) -> Iterator[Server]:
    """Start "samesum" or "vllm" on the model in `folder`, under the folder's name, and end it with the block.

    The model's path is relative, because vLLM finds its compiled graphs again only under the same path.
    """
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    process = subprocess.Popen(_command(engine, folder.name, device, port), cwd=folder.parent)
    try:
        yield Server(process, port)
    finally:
        end_process(process, interrupt=True, deadline_s=EXIT_DEADLINE_S)
