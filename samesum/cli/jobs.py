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
from samesum.core.errors import InputError, some_of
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
    """The requests of one command, each with its prompt.

    `line` formats a result as its line of output. It gets each result once and in order, and returns None for one that
    shares the line of a later one.
    """

    model: LoadedModel
    prompts: Sequence[Prompt]
    requests: Sequence[Request]
    line: Callable[[Prompt, Request, Result], str | None]

    def _text(self, indices: Sequence[int], results: Mapping[int, Result]) -> str:
        lines = (self.line(self.prompts[index], self.requests[index], results[index]) for index in indices)
        return "".join(f"{line}\n" for line in lines if line is not None)

    def _inputs(self) -> dict[str, Any]:
        """Return all that decides the results, for the journal to compare when a run resumes.

        What does not change the bits, such as the TP size in full mode, may differ between the two runs. A new input
        belongs in a field of a spec, the settings or a request: a new key here would refuse every older journal.
        """
        model = self.model
        settings = model.settings
        checkpoint = model.checkpoint
        file_stats = [path.stat() for path in sorted({stored.path for stored in checkpoint.files.values()})]
        weights = [(stat.st_size, stat.st_mtime_ns) for stat in file_stats] or checkpoint.seed
        prompts = [
            (request.prompt, prompt.id_and_settings)
            for prompt, request in zip(self.prompts, self.requests, strict=True)
        ]
        layout = (None if settings.in_leaves else settings.tp, settings.reduction)
        all_flags = (replace(settings, timeout=DEFAULT_TIMEOUT, launcher=None), model.options.backend)
        return {
            "the model": (checkpoint.spec, weights),
            "the prompts": prompts,
            "the generation settings": [replace(request, prompt=()) for request in self.requests],
            "the calibration prompts": model.calibration,
            "the dtype": settings.dtype,
            "the device": model.backend.device_kind(),
            "the bits version": settings.bits_version,
            "the flags that decide the bits": layout if settings.keeps_bits_in_any_batch else all_flags,
        }

    def _serve(self, results: dict[int, Result], keep: Callable[[dict[int, Result]], object]) -> None:
        """Run the requests that `results` lacks, add their results to it, and pass each new one to `keep` once.

        Where the bits depend on the batch, a resumed run must form the same batches. There the requests run in fixed
        waves, which count only when whole. They also do with DP under a launcher, where results come as a call ends.
        """
        settings = self.model.settings
        pending = [index for index in range(len(self.requests)) if index not in results]
        in_waves = not settings.keeps_bits_in_any_batch or bool(existing_ranks(settings.launcher) and settings.dp > 1)
        wave_size = BATCHES_IN_A_WAVE * settings.max_num_seqs * settings.dp if in_waves else len(self.requests)
        bar = progress(self.model.checkpoint.name, len(pending), "prompts")
        with bar if len(pending) > wave_size else nullcontext(lambda _: None) as advance:
            for first in range(0, len(pending), wave_size):
                wave = pending[first : first + wave_size]

                def on_finished(by_place: Mapping[int, Result], wave: list[int] = wave) -> None:
                    new = {wave[place]: result for place, result in by_place.items() if wave[place] not in results}
                    if new:
                        results.update(new)
                        keep(new)

                if in_waves:
                    self.model.reset_prefix_cache()
                served = self.model.serve([self.requests[index] for index in wave], None if in_waves else on_finished)
                on_finished(dict(enumerate(served)))
                advance(len(wave))

    def _to_stream(self, out: Path | None) -> dict[int, Result]:
        """Serve the requests, and write each line to `out` or standard output once those before it are written."""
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
                        if stream:
                            stream.write(text.encode())
                        else:
                            sys.stdout.write(text)
                        (stream or sys.stdout).flush()

            self._serve(results, write_what_is_ready)
        return results

    def _to_file(self, out: Path) -> dict[int, Result]:
        """Serve the requests that the journal lacks, and then replace `out` with all lines."""
        if not is_first_process():
            results = self.model.backend.from_first_process(dict[int, Result]())
            self._serve(results, lambda _: None)
            return results
        with Journal(journal_path(out), self._inputs(), self.model.tokenizer.date) as journal:
            results = self.model.backend.from_first_process(dict(journal.results))
            total = len(self.requests)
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
        """Serve the requests and write their lines. Then raise `InputError` for any that failed or is not finite."""
        results = self._to_file(out) if out and not is_stream(out) else self._to_stream(out)
        if error := self.model.not_finite(self.prompts, [results[index] for index in range(len(results))]):
            finite = sum(map(is_finite, results.values()))
            raise InputError(f"{error}. The other {finite} were written" if finite else error)
        if failed := sorted(index for index, result in results.items() if result.error):
            places = some_of([self.prompts[index].where for index in failed])
            raise InputError(f"{places}: {results[failed[0]].error}. All {len(results)} results were written")
