"""Runs the requests of `score` or `generate`, and loses no finished one.

A stream gets each line as soon as those before it are done. A file is replaced at the end, and until then the results
gather in a journal beside it.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from samesum.cli.journal import Journal, journal_date, journal_path
from samesum.core.errors import InputError
from samesum.core.files import is_stream, open_stream, reporting, write_whole
from samesum.core.launchers import existing_ranks, is_first_process
from samesum.core.progress import aside, progress
from samesum.core.scheduling.requests import Request, Result
from samesum.core.settings.settings import DEFAULT_TIMEOUT
from samesum.core.text.prompts import Prompt
from samesum.loaded import LoadedModel, is_finite

BATCHES_IN_A_WAVE = 4


def keep_date_of_interrupted_job(model: LoadedModel, out: Path | None) -> None:
    """Render chats as the job that is resumed did, even if midnight has passed since."""
    if out and not is_stream(out) and model.options.date is None:
        date = journal_date(journal_path(out)) or model.tokenizer.date
        model.tokenizer.date = model.backend.from_first_process(date)


@dataclass(frozen=True)
class Job:
    model: LoadedModel
    prompts: Sequence[Prompt]
    requests: Sequence[Request]
    line: Callable[[Prompt, Request, Result], str]

    def _text(self, indices: Sequence[int], results: Mapping[int, Result]) -> str:
        return "".join(self.line(self.prompts[i], self.requests[i], results[i]) + "\n" for i in indices)

    def _inputs(self) -> dict[str, Any]:
        """What the promise leaves free, such as the TP size, may change between two runs."""
        model, settings, checkpoint = self.model, self.model.settings, self.model.checkpoint
        files = [path.stat() for path in sorted({stored.path for stored in checkpoint.files.values()})]
        layout = (None if settings.in_leaves else settings.tp, settings.reduction)
        everything = (replace(settings, timeout=DEFAULT_TIMEOUT, launcher=None), model.options.backend)
        return {
            "the model": (checkpoint.spec, [(x.st_size, x.st_mtime_ns) for x in files] or checkpoint.seed),
            "the prompts": [(x.prompt, prompt.own) for prompt, x in zip(self.prompts, self.requests, strict=True)],
            "the generation settings": [replace(x, prompt=()) for x in self.requests],
            "the calibration prompts": model.calibration,
            "the dtype": settings.dtype,
            "the device": model.backend.device_kind(),
            "the bits version": settings.bits_version,
            "the flags that decide the bits": layout if settings.keeps_bits_in_any_batch else everything,
        }

    def _serve(self, results: dict[int, Result], keep: Callable[[dict[int, Result]], object]) -> None:
        """Adds those that `results` lacks, and shows each to `keep` once.

        Where the bits follow the batch, a resumed run must form the same batches. There the requests run in fixed
        waves, which count only when whole. So they do where results are heard of only as a call ends.
        """
        settings, left = self.model.settings, [i for i in range(len(self.requests)) if i not in results]
        in_waves = not settings.keeps_bits_in_any_batch or bool(existing_ranks(settings.launcher) and settings.dp > 1)
        size = BATCHES_IN_A_WAVE * settings.max_num_seqs * settings.dp if in_waves else len(self.requests)
        shown = progress(self.model.checkpoint.name, len(left), "prompts")
        with shown if len(left) > size else nullcontext(lambda _: None) as advance:
            for first in range(0, len(left), size):
                wave = left[first : first + size]

                def ended(by_place: Mapping[int, Result], wave: list[int] = wave) -> None:
                    if new := {wave[place]: x for place, x in by_place.items() if wave[place] not in results}:
                        results.update(new)
                        keep(new)

                if in_waves:
                    self.model.reset_prefix_cache()
                served = self.model.serve([self.requests[index] for index in wave], None if in_waves else ended)
                ended(dict(enumerate(served)))
                advance(len(wave))

    def _to_stream(self, out: Path | None) -> dict[int, Result]:
        results: dict[int, Result] = {}
        written = 0
        with ExitStack() as stack:
            stream = None
            if out and is_first_process():
                stack.enter_context(reporting(f"write {out}"))
                stream = stack.enter_context(open_stream(out))

            def write_what_is_ready(_: object) -> None:
                nonlocal written
                ready = list(takewhile(results.__contains__, count(written)))
                written += len(ready)
                if ready and is_first_process():
                    with aside():
                        text = self._text(ready, results)
                        stream.write(text.encode()) if stream else sys.stdout.write(text)
                        (stream or sys.stdout).flush()

            self._serve(results, write_what_is_ready)
        return results

    def _to_file(self, out: Path) -> dict[int, Result]:
        if not is_first_process():
            results = self.model.backend.from_first_process(dict[int, Result]())
            self._serve(results, lambda _: None)
            return results
        with Journal(journal_path(out), self._inputs(), self.model.tokenizer.date) as journal:
            results, total = self.model.backend.from_first_process(dict(journal.results)), len(self.requests)
            if results:
                print(f"resuming: {len(results)} of {total} results are done in {journal.path}", file=sys.stderr)
            try:
                self._serve(results, journal.add)
                if any(map(is_finite, results.values())):
                    write_whole(out, self._text(range(total), results))
            except BaseException:
                if done := len(journal.results):
                    print(f"{done} of {total} results are kept in {journal.path}; run again to go on", file=sys.stderr)
                raise
            journal.discard()
        return results

    def run(self, out: Path | None) -> None:
        results = self._to_file(out) if out and not is_stream(out) else self._to_stream(out)
        if error := self.model.not_finite(self.prompts, [results[index] for index in range(len(results))]):
            good = sum(map(is_finite, results.values()))
            raise InputError(error + (f". The other {good} were written" if good else ""))
