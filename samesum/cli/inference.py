"""`samesum score` and `samesum generate`."""

import json
import sys
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from samesum.cli.batch_files import Entry, batch_job, is_batch_file, require_no_sampling_flags
from samesum.cli.flags import Json, with_options
from samesum.cli.jobs import Job, keep_date_of_interrupted_job
from samesum.core.errors import InputError, warn
from samesum.core.files import is_stream, read_text, require_writable
from samesum.core.launchers import is_first_process
from samesum.core.scheduling.requests import Request, Result
from samesum.core.settings.filters import checked_filters
from samesum.core.settings.sampling_params import PROCESSED, RAW, SETTINGS, SamplingParams
from samesum.core.text.conversations import Conversation
from samesum.core.text.prompt_files import read_entries
from samesum.core.text.prompts import Prompt, placed_prompts
from samesum.loaded import LoadedModel, is_finite
from samesum.options import Options, whole_numbers
from samesum.outputs import generation_of, stats_of
from samesum.work import work_to_continue, work_to_score

Prompts = Annotated[
    Path | None,
    Option(help='JSON or CSV with "prompt", "token_ids" or "messages", or one prompt a line. - is standard input.'),
]
Texts = Annotated[list[str] | None, Option("--prompt", help="A prompt as text. May be repeated.")]
Out = Annotated[
    Path | None, Option(help="Write JSON Lines here. An interrupted run resumes.", show_default="standard output")
]
AdapterName = Annotated[
    str | None, Option(help='One of --lora-modules, for the prompts that have no "adapter" of their own.')
]
NOT_FINITE = "the logprobs are not finite"


def _gather_entries(file: Path | None, texts: list[str] | None, out: Path | None) -> list[Entry]:
    """Return the entries of --prompts and then of --prompt, and check that `out` can be written without losing them."""
    if file is None and not texts:
        raise InputError("there are no prompts; give --prompts FILE or --prompt TEXT")
    if out:
        require_writable(out)
    entries = read_entries(file) if file else []
    if out and file and file.is_file() and out.is_file() and out.samefile(file) and not is_stream(out):
        raise InputError(f"--out would overwrite the prompts in {file}; name another file")
    return entries + [(f"--prompt {number}", text) for number, text in enumerate(texts or (), 1)]


def gather_prompts(file: Path | None, texts: list[str] | None, out: Path | None) -> list[Prompt]:
    """Return the checked prompts of --prompts and then of --prompt."""
    return placed_prompts(_gather_entries(file, texts, out))


def _json_line(prompt: Prompt, fields: dict[str, Any]) -> str:
    """Return `fields` as JSON, after the prompt's id if it came with one."""
    return json.dumps(({"id": prompt.id_and_settings["id"]} if "id" in prompt.id_and_settings else {}) | fields)


def _as_chat(prompt: Prompt) -> Prompt:
    """Wrap a text in a conversation, as a user's message."""
    if isinstance(prompt.content, list):
        raise InputError(f"{prompt.where}: --chat takes texts, and these are tokens")
    if isinstance(prompt.content, str):
        return replace(prompt, content=Conversation([{"role": "user", "content": prompt.content}]))
    return prompt


def _max_tokens(text: str) -> int | None:
    """Read the value of --max-tokens."""
    if text.lower() == "none":
        return None
    with suppress(ValueError):
        if int(text) >= 1:
            return int(text)
    raise InputError(f"--max-tokens is {text:.40}; use a whole number of at least 1, or none")


def _logit_bias(text: str) -> Any:
    """Read the value of --logit-bias."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise InputError(f"""--logit-bias is {text:.40}; give JSON, like '{{"13": -100}}'""") from None


def _run(job: Job, out: Path | None) -> None:
    """Run the job, and with DP report how much of the replicas' work was padding."""
    if job.model.adapters.names and all(request.adapter == job.model.adapters.default for request in job.requests):
        warn('no prompt uses an adapter of --lora-modules; choose one with --adapter, or with a line\'s "adapter"')
    job.run(out)
    if job.model.settings.dp > 1:
        stats = stats_of(job.model)
        if stats.steps and is_first_process():
            print(f"{stats.padded_share:.1%} of the replicas' rows were padding", file=sys.stderr)


@with_options()
def score(
    options: Options,
    prompts: Prompts = None,
    texts: Texts = None,
    out: Out = None,
    as_json: Annotated[bool, Option("--json", help="Has no effect: the output is always JSON.")] = False,
    temperature: Annotated[float, Option(help="Divides the logits.")] = 1.0,
    top_k: Annotated[int, Option(help="Score as generate samples with this flag. A token always stays in.")] = 0,
    top_p: Annotated[float, Option(help="The same, for top-p.")] = 1.0,
    min_p: Annotated[float, Option(help="The same, for min-p.")] = 0.0,
    repetition_penalty: Annotated[float, Option(help="The same, for the repetition penalty.")] = 1.0,
    logprobs: Annotated[int | None, Option(help="Add those of so many of the likeliest tokens.")] = None,
    entropy: Annotated[bool, Option("--entropy", help="Add the entropy in each place, at the temperature.")] = False,
    adapter: AdapterName = None,
) -> None:
    """Write each prompt's token_ids, and the logprobs of its tokens after the first, as one JSON line."""

    def line(prompt: Prompt, request: Request, result: Result) -> str:
        if not is_finite(result):
            return _json_line(prompt, {"token_ids": request.prompt, "error": NOT_FINITE})
        fields: dict[str, Any] = {"token_ids": request.prompt, "logprobs": result.logprobs}
        if logprobs is not None:
            fields["top_logprobs"] = result.top
        if entropy:
            fields["entropies"] = result.entropies
        return _json_line(prompt, fields | {"origin": model.origins.of(request, result).as_json()})

    filters = checked_filters(top_k, top_p, min_p, repetition_penalty)
    input_prompts = gather_prompts(prompts, texts, out)
    with closing(LoadedModel(options)) as model:
        keep_date_of_interrupted_job(model, out)
        work = work_to_score(
            model,
            input_prompts,
            temperature=temperature,
            filters=filters,
            logprobs=logprobs,
            entropy=entropy,
            adapter=adapter,
        )
        _run(Job(model, work.prompts, work.requests, line), out)


@with_options()
def generate(
    options: Options,
    prompts: Prompts = None,
    texts: Texts = None,
    out: Out = None,
    max_tokens: Annotated[
        str, Option(metavar="N", help="The most new tokens for each prompt, or none to fill the context.")
    ] = "16",
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0.0,
    top_p: Annotated[float, Option(help="Sample among the likeliest tokens that hold this share.")] = 1.0,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Do not stop at the model's end token.")] = False,
    as_json: Json = False,
    n: Annotated[int, Option("--n", help="Samples of each prompt.")] = 1,
    top_k: Annotated[int, Option(help="Sample among so many of the likeliest tokens. 0 keeps all.")] = 0,
    min_p: Annotated[float, Option(help="Drop tokens below this share of the likeliest one's probability.")] = 0.0,
    repetition_penalty: Annotated[float, Option(help="Above 1, makes the sequence's tokens less likely.")] = 1.0,
    stop: Annotated[list[str] | None, Option(help="End at this text. May be repeated.")] = None,
    stop_token_ids: Annotated[list[str] | None, Option(help="End at these tokens, like 2,13.")] = None,
    logprobs: Annotated[int | None, Option(help="Add those of so many of the likeliest tokens to the JSON.")] = None,
    logprobs_mode: Annotated[str, Option(help=f"{RAW}, or {PROCESSED}: those that it samples with.")] = RAW,
    adapter: AdapterName = None,
    min_tokens: Annotated[int, Option(help="Nothing ends a sample before it has so many tokens.")] = 0,
    presence_penalty: Annotated[float, Option(help="Taken from the logit of a token that was generated.")] = 0.0,
    frequency_penalty: Annotated[float, Option(help="The same, for each time that it was generated.")] = 0.0,
    logit_bias: Annotated[str | None, Option(help='Add to some tokens\' logits, like {"13": -100}.')] = None,
    allowed_token_ids: Annotated[list[str] | None, Option(help="Generate only these tokens, like 2,13.")] = None,
    json_schema: Annotated[str | None, Option(help="Follow this JSON schema, given as JSON or as a file.")] = None,
    regex: Annotated[str | None, Option(help="Generate a text that matches this regular expression.")] = None,
    choice: Annotated[list[str] | None, Option(help="Generate one of these texts. May be repeated.")] = None,
    chat: Annotated[bool, Option("--chat", help="Give each text to the chat template, as a user's message.")] = False,
) -> None:
    """Continue each prompt, or answer OpenAI's batch file. With --json or --out, give tokens and logprobs too."""
    keywords = {name: value for name, value in locals().items() if name in SETTINGS}

    def line(prompt: Prompt, request: Request, result: Result) -> str:
        if not is_finite(result):
            failure = {"prompt_token_ids": request.prompt, "error": NOT_FINITE}
            return _json_line(prompt, failure) if as_json or out else ""
        generation = generation_of(model, request, result)
        if as_json or out:
            fields = {name: value for name, value in vars(generation).items() if value is not None or name == "text"}
            del fields["weight_versions"]  # a command never changes the weights
            return _json_line(prompt, fields | {"origin": fields["origin"].as_json()})
        return str(generation.token_ids) if generation.text is None else generation.text

    entries = _gather_entries(prompts, texts, out)
    keywords["stop_token_ids"] = whole_numbers("--stop-token-ids", stop_token_ids)
    keywords["allowed_token_ids"] = (
        whole_numbers("--allowed-token-ids", allowed_token_ids) if allowed_token_ids else None
    )
    keywords["max_tokens"] = _max_tokens(max_tokens)
    keywords["logit_bias"] = None if logit_bias is None else _logit_bias(logit_bias)
    keywords["choice"] = choice or None
    if json_schema is not None and not json_schema.lstrip().startswith("{"):
        keywords["json_schema"] = read_text(Path(json_schema))
    params = SamplingParams(**keywords)
    if is_batch_file(entries):
        require_no_sampling_flags(params, chat=chat)
        with closing(LoadedModel(options)) as model:
            keep_date_of_interrupted_job(model, out)
            _run(batch_job(model, entries), out)
        return
    input_prompts = placed_prompts(entries)
    if logprobs is not None and not (as_json or out):
        raise InputError("--logprobs shows only in the JSON; add --json or --out")
    with closing(LoadedModel(options)) as model:
        keep_date_of_interrupted_job(model, out)
        if chat:
            input_prompts = [_as_chat(prompt) for prompt in input_prompts]
        work = work_to_continue(model, input_prompts, [params] * len(input_prompts))
        _run(Job(model, work.prompts, work.requests, line), out)
