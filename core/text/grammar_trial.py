"""Compiles a large grammar in a process of its own, before the host or a rank does.

llguidance's own limits leave gaps: a long chain of `$ref` overflows its stack, which ends the process, and thousands of
optional parts take very long. Run as a script, this file is that trial, and reads the grammar from standard input.
"""

import resource
import signal
import subprocess
import sys
import threading
from functools import lru_cache

CPU_SECONDS = 1
_UNTRIED_CHARACTERS = 2048  # a grammar this short is not worth a process. One of 3,600 can overflow the stack below
_STACK_BYTES = 1 << 20  # less than any thread that compiles the grammar later has
_WALL_SECONDS = 60


@lru_cache(maxsize=256)
def trial_failure(grammar: str) -> str | None:
    """Return why this grammar is not safe to compile, or None if it is. Other faults are left to that compilation."""
    if len(grammar) <= _UNTRIED_CHARACTERS:
        return None
    command = [sys.executable, "-P", __file__]  # -P keeps this folder's modules from hiding the standard library's
    try:
        trial = subprocess.run(command, input=grammar.encode(), capture_output=True, timeout=_WALL_SECONDS)
    except subprocess.TimeoutExpired:
        return f"it did not compile in {_WALL_SECONDS} s"
    if trial.returncode == -signal.SIGPROF:
        return f"it takes more than {CPU_SECONDS} s to compile; use a smaller one"
    if trial.returncode in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT):
        return "it is nested too deeply, or has too many parts; use a smaller one"
    if trial.returncode:
        return f"its trial ended with status {trial.returncode}: {trial.stderr.decode(errors='replace')[-200:]}"
    return None


def _run_trial() -> None:
    """Compile the grammar on standard input and find its first mask, over a vocabulary of bytes."""
    import llguidance

    grammar = sys.stdin.buffer.read().decode()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    threading.stack_size(_STACK_BYTES)

    def compile_grammar() -> None:
        llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()

    thread = threading.Thread(target=compile_grammar)
    thread.start()
    thread.join()


if __name__ == "__main__":
    _run_trial()
