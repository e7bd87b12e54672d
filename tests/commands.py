"""What tests need to start other processes on this checkout."""

import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]
ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def as_external_ranks(program, *changes):
    """The last line that each prints."""
    shared = ENVIRONMENT | {"WORLD_SIZE": "2", "MASTER_PORT": str(free_port())}
    command, pipes = [sys.executable, "-c", textwrap.dedent(program)], {"stdout": -1, "stderr": -2, "text": True}
    tasks = [subprocess.Popen(command, env=shared | {"RANK": str(n)} | own, **pipes) for n, own in enumerate(changes)]
    return [task.communicate(timeout=200)[0].splitlines()[-1] for task in tasks]
