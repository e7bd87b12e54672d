"""The finished results of a long job, kept in a file so that the job can go on after an interruption.

The first line is `{"samesum_journal": 1, "inputs": {name: digest}, "date": "2025-01-31"}`, where `date` is the day that
chat templates print, and may be left out. Each later line holds the results that ended together, as
`{index: [tokens, logprobs, top, entropies, completes_grammar, error]}`, where all but the first two may be left out.
A line counts whole or not at all.
"""

import datetime
import fcntl
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from samesum.core.digests import digest
from samesum.core.errors import InputError
from samesum.core.files import reporting
from samesum.core.scheduling.requests import Result

FORMAT_VERSION = 1
_START = b'{"samesum_journal": '


def _result(
    tokens: list[int],
    logprobs: list[float],
    top: Sequence[dict[str, float]] = (),
    entropies: Sequence[float] = (),
    completes_grammar: bool = False,
    error: str | None = None,
) -> Result:
    """Rebuild a result from its JSON, in which the keys of `top` have become strings."""
    top_by_token = [{int(token): logprob for token, logprob in likeliest.items()} for likeliest in top]
    return Result(tokens, logprobs, top_by_token, list(entropies), completes_grammar=completes_grammar, error=error)


def _parts(result: Result) -> list[Any]:
    """Return what a line holds of a result."""
    parts = [result.tokens, result.logprobs, result.top]
    if result.completes_grammar or result.error:
        return [*parts, result.entropies, result.completes_grammar, result.error]
    return [*parts, result.entropies] if result.entropies else parts


def journal_path(out: Path) -> Path:
    """Return the place of the journal for this output file."""
    return out.resolve().with_name(f"{out.resolve().name}.partial")


def journal_date(path: Path) -> datetime.date | None:
    """Return the day on which the job in this journal started, if there is one and it says so."""
    with suppress(OSError, ValueError, TypeError, KeyError), path.open("rb") as file:
        return datetime.date.fromisoformat(json.loads(file.readline())["date"])
    return None


class Journal:
    """An open and locked journal. `results` has those that are done, by index, also from an interrupted run.

    `inputs` has all that decides the results, each part under the words that an error uses for it. A journal with
    results for other inputs is refused.
    """

    def __init__(self, path: Path, inputs: Mapping[str, Any], date: datetime.date) -> None:
        self._date = date
        self.path = path
        self.results = dict[int, Result]()
        self._digests = {name: digest(value) for name, value in inputs.items()}
        with reporting(f"write {path}"):
            self._file = path.open("a+b")
        try:
            with reporting(f"use {path}"):
                self._lock()
                self._read()
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self.results:
            self.path.unlink(missing_ok=True)
        with reporting(f"write {self.path}"):
            self._file.close()

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another run is writing {self.path}; wait for it, or use another --out") from None
        except OSError:  # a network file system may have no locks
            pass

    def _read(self) -> None:
        """Load the results of every whole line, and cut off what follows them."""
        self._file.seek(0)
        header = self._file.readline()
        if not _START.startswith(header[: len(_START)]):
            raise InputError(f"{self.path} is in the way of this run's unfinished results; move it")
        valid_bytes = self._file.tell()
        for line in self._file:
            try:
                finished = {int(index): _result(*parts) for index, parts in json.loads(line).items()}
            except (ValueError, TypeError, AttributeError):
                break
            if line.endswith(b"\n"):
                self.results |= finished
                valid_bytes += len(line)
        if self.results:
            self._require_same_inputs(header)
        self._file.truncate(valid_bytes if self.results else 0)

    def _require_same_inputs(self, first_line: bytes) -> None:
        """Raise `InputError` unless the journal's first line has a format that we read and this run's inputs."""
        try:
            header = json.loads(first_line)
            version = int(header["samesum_journal"])
            earlier_digests = dict(header["inputs"])
        except (ValueError, TypeError, KeyError):
            raise InputError(f"{self.path} is damaged; remove it to start again") from None
        if version > FORMAT_VERSION:
            raise InputError(f"{self.path} has format {version}, and we read up to {FORMAT_VERSION}; upgrade samesum")
        if changed := [name for name in self._digests if earlier_digests.get(name) != self._digests[name]]:
            raise InputError(
                f"{self.path} is from an interrupted run that differs in {changed[0]}; "
                "remove it to start again, or use another --out"
            )

    def add(self, results: Mapping[int, Result]) -> None:
        """Append results that finished together as one line, after the header if they are the first."""
        header = {"samesum_journal": FORMAT_VERSION, "inputs": self._digests, "date": self._date.isoformat()}
        lines: list[Any] = [] if self.results else [header]
        lines.append({index: _parts(result) for index, result in results.items()})
        with reporting(f"write {self.path}"):
            self._file.write("".join(json.dumps(line) + "\n" for line in lines).encode())
            self._file.flush()
        self.results |= results

    def discard(self) -> None:
        """Forget the results, so that closing removes the file. Call it once the output is safely written."""
        self.results = {}
