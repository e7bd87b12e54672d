"""Turns a command's errors into an exit status.

It is 0 on success, 1 on a mismatch or a failed rank, and 2 on bad input or a failed write.
"""

import atexit
import gc
import os
import signal
import sys
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout, suppress
from contextvars import copy_context
from typing import Any, TextIO

from samesum.core.errors import InputError, RankError
from samesum.core.launchers import is_first_process
from samesum.core.progress import aside, showing_progress


class _GuardedStream:
    """A standard stream that calls `on_failure` once it cannot be written, and from then on drops what it is given."""

    def __init__(self, stream: TextIO, on_failure: Callable[[OSError], None]) -> None:
        self._stream = stream
        self._on_failure = on_failure

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _guarded(self, operation: Callable[[], Any]) -> Any:
        try:
            return operation()
        except OSError as error:
            with suppress(OSError):  # or Python would try again as it exits, and fail aloud
                os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            self._on_failure(error)
            return 0

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        printable = text.encode(encoding, "backslashreplace").decode(encoding)
        return self._guarded(lambda: self._stream.write(printable))

    def flush(self) -> None:
        self._guarded(self._stream.flush)


def _end_without_output(error: OSError) -> None:
    """End the command once stdout fails. typer and rich would give a closed pipe status 1, which means a mismatch."""
    if isinstance(error, BrokenPipeError):
        sys.exit(128 + signal.SIGPIPE)
    raise InputError(f"cannot write to standard output: {error.strerror}") from None


def _print_warning(message: Warning | str, *_: object, **__: object) -> None:
    if is_first_process():
        with aside():
            print(f"warning: {message}", file=sys.stderr)


def _skip_last_collection() -> None:
    """Spare the exit a walk over all objects, unless Triton is loaded: it reports those that are left as leaks."""
    if "triton" not in sys.modules:
        gc.freeze()


def with_exit_status(command: Callable[[], object]) -> None:
    """Run a command with progress shown, print each warning and error as a line, and exit with an error's status."""
    gc.set_threshold(100_000, 20, 20)  # importing torch and tracing make many objects and little garbage
    atexit.register(_skip_last_collection)
    os.environ["JAX_PLATFORMS"] = "cpu"  # the GPU's memory is for the ranks
    with redirect_stderr(_GuardedStream(sys.stderr, lambda _: None)):  # work goes on when nobody reads its progress
        _report_errors(command)


def _report_errors(command: Callable[[], object]) -> None:
    output = _GuardedStream(sys.stdout, _end_without_output)
    try:
        with warnings.catch_warnings(), redirect_stdout(output), showing_progress():
            warnings.showwarning = _print_warning
            try:
                copy_context().run(command)  # what its flags set ends with it
            finally:
                sys.stdout.flush()
    except MemoryError as error:
        message = "error: too little memory; use fewer --layers or a lower --max-num-batched-tokens"
        print(message, *getattr(error, "__notes__", []), sep="\n", file=sys.stderr)
        sys.exit(2)
    except (InputError, RankError) as error:
        notes = getattr(error, "__notes__", [])
        if isinstance(error, RankError) and "out of memory" in str(error):  # CUDA's words, also when a rank starts
            error = InputError("too little memory on the GPU; use fewer ranks or --layers, or free some")
            notes = [note for note in notes if not note.startswith("Traceback")]
        print(f"error: {error}", *notes, sep="\n", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
