"""OpenAI's batch files in `samesum generate`: each line is a request to the server, and gets the server's answer."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from samesum.cli.jobs import Job
from samesum.core.digests import digest
from samesum.core.errors import InputError, placed, require_choice
from samesum.core.scheduling.requests import Request, Result
from samesum.core.settings.sampling_params import SETTINGS, SamplingParams
from samesum.core.text.prompts import Prompt
from samesum.loaded import LoadedModel, is_finite
from samesum.server.protocol.calls import SEED_BITS, Call
from samesum.server.protocol.fields import Fields
from samesum.server.protocol.routes import CALL_BY_PATH
from samesum.server.protocol.served import ServedModel

Entry = tuple[str, Any]  # a line's place, and its JSON value


class _Line(NamedTuple):
    """A checked line, and the results of its requests that have come so far."""

    call: Call
    results: list[Result]


def is_batch_file(entries: Sequence[Entry]) -> bool:
    """Say whether a file of prompts is in OpenAI's batch format, as its first line shows."""
    _, first_value = entries[0]
    return isinstance(first_value, dict) and "body" in first_value and bool({"custom_id", "url"} & first_value.keys())


def require_no_sampling_flags(params: SamplingParams, *, chat: bool) -> None:
    """Refuse the flags that a batch file would ignore, since its bodies hold their own settings."""
    defaults = SamplingParams()
    names = [name for name in SETTINGS if getattr(params, name) != getattr(defaults, name)] + ["chat"] * chat
    if names:
        raise InputError(f"--{names[0].replace('_', '-')} has no effect on a batch file; put it in each body")


def _read_line(served: ServedModel, value: Any) -> tuple[str, Call]:
    """Return a line's `custom_id` and its call.

    A body with no seed gets one from `--seed` and the `custom_id`, so that a job can be resumed and repeated.
    """
    fields = Fields(value)
    custom_id = fields.require("custom_id", str)
    require_choice("method", fields.take("method", str, default="POST"), ["POST"])
    path = fields.require("url", str)
    require_choice("url", path, CALL_BY_PATH)
    body = fields.require("body", dict)
    fields.finish()
    if body.get("stream"):
        raise InputError("a batch cannot stream; drop stream")
    model = served.model
    if not model.adapters.names and body.get("model") not in (None, *served.names):
        model.warn_once(f"the batch file names another model, and runs on {served.names[0]}")
        body = body | {"model": None}
    line_digest = digest((model.options.seed, custom_id))
    seed = int(line_digest, 16) % (1 << SEED_BITS)
    return custom_id, CALL_BY_PATH[path](served, {"request_id": line_digest[:32]} | body, seed=seed)


def _output_line(custom_id: str, line: _Line) -> str:
    """Return the line of OpenAI's output file for a call whose results have all come."""
    call = line.call
    output: dict[str, Any] = {"id": f"batch_req_{call.request_id}", "custom_id": custom_id}
    failures = [result.error if is_finite(result) else "the logprobs are not finite" for result in line.results]
    if message := next(filter(None, failures), None):
        return json.dumps(output | {"response": None, "error": {"code": "generation_failed", "message": message}})
    response = {"status_code": 200, "request_id": call.request_id, "body": call.whole(line.results)}
    return json.dumps(output | {"response": response, "error": None})


def batch_job(model: LoadedModel, entries: Sequence[Entry]) -> Job:
    """Check every line of a batch file, and return the job that writes their answers in the same order."""
    served = ServedModel(model, [str(model.options.model)])
    lines: dict[str, _Line] = {}
    prompts: list[Prompt] = []
    requests: list[Request] = []
    for where, value in entries:
        with placed(where):
            custom_id, call = _read_line(served, value)
            if custom_id in lines:
                raise InputError(f"an earlier line has the custom_id {custom_id!r:.80} too; give each its own")
        lines[custom_id] = _Line(call, [])
        prompts += [Prompt(where, [], {"id": custom_id})] * len(call.requests)
        requests += call.requests

    def line_after(prompt: Prompt, _request: Request, result: Result) -> str | None:
        custom_id = prompt.id_and_settings["id"]
        line = lines[custom_id]
        line.results.append(result)
        return _output_line(custom_id, line) if len(line.results) == len(line.call.requests) else None

    return Job(model, prompts, requests, line_after)
