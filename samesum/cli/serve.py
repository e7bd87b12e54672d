"""`samesum score` and `samesum generate`."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from samesum.cli.flags import Json, with_options
from samesum.core.errors import InputError
from samesum.core.files import require_writable, write_whole
from samesum.core.serving.prompts import Prompt, read_prompts
from samesum.core.torchrun import is_first_process
from samesum.engine import Engine
from samesum.options import Options

Prompts = Annotated[Path | None, Option(help='JSON Lines with "prompt" or "token_ids", or one prompt a line.')]
Texts = Annotated[list[str] | None, Option("--prompt", help="A prompt as text. May be repeated.")]
Out = Annotated[Path | None, Option(help="Write JSON Lines here.", show_default="standard output")]


def gather_prompts(file: Path | None, texts: list[str] | None, out: Path | None) -> list[Prompt]:
    if file is None and not texts:
        raise InputError("there are no prompts; give --prompts FILE or --prompt TEXT")
    prompts = read_prompts(file) if file else []
    if out:
        require_writable(out)
        if file and out.is_file() and out.samefile(file):
            raise InputError(f"--out would overwrite the prompts in {file}; name another file")
    return prompts + [Prompt(f"--prompt {number}", text) for number, text in enumerate(texts or (), 1)]


def _report_padding(engine: Engine, options: Options) -> None:
    if options.dp > 1 and engine.stats.steps and is_first_process():
        print(f"{engine.stats.padded_share:.1%} of the replicas' rows were padding", file=sys.stderr)


def _emit(lines: list[dict[str, Any]], out: Path | None) -> None:
    if is_first_process():
        text = "".join(json.dumps(line) + "\n" for line in lines)
        write_whole(out, text) if out else print(text, end="")


@with_options()
def score(
    options: Options,
    prompts: Prompts = None,
    texts: Texts = None,
    out: Out = None,
    as_json: Annotated[bool, Option("--json", help="Has no effect: the output is always JSON.")] = False,
) -> None:
    """Write each prompt's token_ids, and the logprobs of its tokens after the first, as one JSON line."""
    given = gather_prompts(prompts, texts, out)
    with Engine(**vars(options)) as engine:
        _emit([{"token_ids": each.token_ids, "logprobs": each.logprobs} for each in engine.score(given)], out)
        _report_padding(engine, options)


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
    given = gather_prompts(prompts, texts, out)
    with Engine(**vars(options)) as engine:
        results = engine.generate(
            given, max_tokens=max_tokens, temperature=temperature, top_p=top_p, ignore_eos=ignore_eos
        )
        _report_padding(engine, options)
    if as_json or out:
        _emit(list(map(asdict, results)), out)
    elif is_first_process():
        for result in results:
            print(result.token_ids if result.text is None else result.text)
