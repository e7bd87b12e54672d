"""`samesum score` and `samesum generate`."""

import json
import sys
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from samesum.cli.flags import Json, with_options
from samesum.cli.jobs import Job
from samesum.core.errors import InputError
from samesum.core.files import is_stream, require_writable
from samesum.core.serving.prompt_files import read_prompts
from samesum.core.serving.prompts import Prompt
from samesum.core.serving.sampling import SamplingParams
from samesum.core.serving.scheduler import Request, Result
from samesum.core.torchrun import is_first_process
from samesum.engine import generation_of, stats_of
from samesum.loaded import LoadedModel, is_finite
from samesum.options import Options

Prompts = Annotated[
    Path | None, Option(help='JSON or CSV with "prompt" or "token_ids", or one prompt a line. - is standard input.')
]
Texts = Annotated[list[str] | None, Option("--prompt", help="A prompt as text. May be repeated.")]
Out = Annotated[
    Path | None, Option(help="Write JSON Lines here. An interrupted run resumes.", show_default="standard output")
]
NOT_FINITE = "the logprobs are not finite"


def gather_prompts(file: Path | None, texts: list[str] | None, out: Path | None) -> list[Prompt]:
    if file is None and not texts:
        raise InputError("there are no prompts; give --prompts FILE or --prompt TEXT")
    if out:
        require_writable(out)
    prompts = read_prompts(file) if file else []
    if out and file and file.is_file() and out.is_file() and out.samefile(file) and not is_stream(out):
        raise InputError(f"--out would overwrite the prompts in {file}; name another file")
    return prompts + [Prompt(f"--prompt {number}", text) for number, text in enumerate(texts or (), 1)]


def _json_line(prompt: Prompt, fields: dict[str, Any]) -> str:
    return json.dumps(({"id": prompt.own["id"]} if "id" in prompt.own else {}) | fields)


def _run(job: Job, out: Path | None) -> None:
    job.run(out)
    if job.model.settings.dp > 1 and (stats := stats_of(job.model)).steps and is_first_process():
        print(f"{stats.padded_share:.1%} of the replicas' rows were padding", file=sys.stderr)


@with_options()
def score(
    options: Options,
    prompts: Prompts = None,
    texts: Texts = None,
    out: Out = None,
    as_json: Annotated[bool, Option("--json", help="Has no effect: the output is always JSON.")] = False,
) -> None:
    """Write each prompt's token_ids, and the logprobs of its tokens after the first, as one JSON line."""

    def line(prompt: Prompt, request: Request, result: Result) -> str:
        outcome: dict[str, Any] = {"logprobs": result.logprobs} if is_finite(result) else {"error": NOT_FINITE}
        return _json_line(prompt, {"token_ids": request.prompt} | outcome)

    given = gather_prompts(prompts, texts, out)
    with closing(LoadedModel(options)) as model:
        _run(Job(model, given, model.requests_to_score(given), line), out)


@with_options()
def generate(
    options: Options,
    prompts: Prompts = None,
    texts: Texts = None,
    out: Out = None,
    max_tokens: Annotated[int, Option(min=1, help="The most new tokens for each prompt.")] = 16,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0.0,
    top_p: Annotated[float, Option(help="Sample among the likeliest tokens that hold this share.")] = 1.0,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Do not stop at the model's end token.")] = False,
    as_json: Json = False,
) -> None:
    """Continue each prompt. With --json or --out, give the new tokens and their logprobs too."""

    def line(prompt: Prompt, request: Request, result: Result) -> str:
        if not is_finite(result):
            failure = {"prompt_token_ids": request.prompt, "error": NOT_FINITE}
            return _json_line(prompt, failure) if as_json or out else ""
        generation = generation_of(model, request, result)
        if as_json or out:
            return _json_line(prompt, asdict(generation))
        return str(generation.token_ids) if generation.text is None else generation.text

    given = gather_prompts(prompts, texts, out)
    params = SamplingParams(
        max_tokens=max_tokens, temperature=temperature, top_p=top_p, seed=options.seed, ignore_eos=ignore_eos
    )
    with closing(LoadedModel(options)) as model:
        _run(Job(model, given, model.requests_for_text(given, [params] * len(given)), line), out)
