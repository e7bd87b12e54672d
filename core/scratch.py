"""A folder for large temporary files."""

import os
import subprocess
import tempfile
import weakref
from pathlib import Path
from subprocess import DEVNULL, PIPE

from samesum.core.files import reporting


class ScratchFolder:
    """A temporary folder that is removed however this process ends, even by a signal that runs no clean-up.

    A small shell waits for our end of a pipe to close, and then removes the folder.
    """

    def __init__(self, prefix: str) -> None:
        with reporting("make a temporary folder"):
            self.path = Path(tempfile.mkdtemp(prefix=prefix))
        script = 'trap "" HUP INT TERM USR1 USR2; echo; read _; rm -rf -- "$0"'
        command = ["/bin/sh", "-c", script, str(self.path)]
        remover = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, start_new_session=True)
        assert remover.stdout
        remover.stdout.readline()  # it now ignores the signals
        weakref.finalize(self, _remove, remover, os.getpid())


def _remove(remover: "subprocess.Popen[bytes]", owner: int) -> None:
    """Tell the shell to remove the folder, and wait for it. Only the process that made the folder does so."""
    if os.getpid() == owner:
        remover.communicate(b"\n")  # a forked worker may hold the pipe open
