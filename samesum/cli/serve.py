"""`samesum score` and `samesum generate`."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from samesum.backends import run_requests
from samesum.cli.options import Common, Json, Tp, with_common
from samesum.core.errors import InputError
from samesum.core.files import require_writable, write_whole
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.serving.prompts import Prompt, Tokenizer, read_prompts
from samesum.core.serving.scheduler import Request, Result
from samesum.core.settings import Settings
from samesum.core.torchrun import is_first_process

Prompts = Annotated[Path | None, Option(help='JSON Lines with "prompt" or "token_ids", or one prompt a line.')]
Texts = Annotated[list[str] | None, Option("--prompt", help="A prompt as text. May be repeated.")]
Out = Annotated[Path | None, Option(help="Write JSON Lines here.", show_default="standard output")]
Backend = Annotated[str, Option(help="torch, or jax to predict the device's bits on the CPU.")]
BatchTokens = Annotated[int, Option(help="The most tokens in one step.")]
BatchSequences = Annotated[int, Option(help="The most prompts in one step.")]


def _gather_prompts(file: Path | None, texts: list[str] | None, out: Path | None) -> list[Prompt]:
    if file is None and not texts:
        raise InputError("there are no prompts; give --prompts FILE or --prompt TEXT")
    prompts = read_prompts(file) if file else []
    if out:
        require_writable(out)
        if file and out.is_file() and out.samefile(file):
            raise InputError(f"--out would overwrite the prompts in {file}; name another file")
    return prompts + [Prompt(f"--prompt {number}", text) for number, text in enumerate(texts or (), 1)]


def _run(
    backend: str, checkpoint: Checkpoint, settings: Settings, prompts: Sequence[Prompt], requests: Sequence[Request]
) -> list[Result]:
    results = run_requests(backend, checkpoint, settings, requests)
    for prompt, result in zip(prompts, results, strict=True):
        if not all(map(math.isfinite, result.logprobs)):
            raise InputError(
                f"{prompt.where}: the logprobs are not finite; "
                f"check the weights, or whether activations overflow {settings.dtype}"
            )
    return results


def _emit(lines: list[dict[str, Any]], out: Path | None) -> None:
    if is_first_process():
        text = "".join(json.dumps(line) + "\n" for line in lines)
        write_whole(out, text) if out else print(text, end="")


@with_common
def score(
    common: Common,
    prompts: Prompts = None,
    texts: Texts = None,
    out: Out = None,
    backend: Backend = "torch",
    tp: Tp = 1,
    max_num_batched_tokens: BatchTokens = Settings.max_num_batched_tokens,
    max_num_seqs: BatchSequences = Settings.max_num_seqs,
    as_json: Annotated[bool, Option("--json", help="Has no effect: the output is always JSON.")] = False,
) -> None:
    """Write each prompt's token_ids, and the logprobs of its tokens after the first, as one JSON line."""
    given = _gather_prompts(prompts, texts, out)
    checkpoint, settings = common.resolve(
        tp=tp, max_num_batched_tokens=max_num_batched_tokens, max_num_seqs=max_num_seqs
    )
    requests = [Request(tokens) for tokens in Tokenizer(checkpoint).encode(given)]
    checkpoint = common.with_static_scales(backend, checkpoint, settings)
    results = _run(backend, checkpoint, settings, given, requests)
    _emit([{"token_ids": q.prompt, "logprobs": r.logprobs} for q, r in zip(requests, results, strict=True)], out)


@with_common
def generate(
    common: Common,
    prompts: Prompts = None,
    texts: Texts = None,
    out: Out = None,
    max_tokens: Annotated[int, Option(min=1, help="The most new tokens for each prompt.")] = 16,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Do not stop at the model's end token.")] = False,
    backend: Backend = "torch",
    tp: Tp = 1,
    max_num_batched_tokens: BatchTokens = Settings.max_num_batched_tokens,
    max_num_seqs: BatchSequences = Settings.max_num_seqs,
    as_json: Json = False,
) -> None:
    """Continue each prompt greedily. With --json or --out, give the new tokens and their logprobs too."""
    given = _gather_prompts(prompts, texts, out)
    checkpoint, settings = common.resolve(
        tp=tp, max_num_batched_tokens=max_num_batched_tokens, max_num_seqs=max_num_seqs
    )
    tokenizer, end_tokens = Tokenizer(checkpoint), () if ignore_eos else checkpoint.end_tokens
    requests = [Request(tokens, max_tokens, end_tokens) for tokens in tokenizer.encode(given, max_tokens)]
    checkpoint = common.with_static_scales(backend, checkpoint, settings)
    lines: list[dict[str, Any]] = [
        {
            "prompt_token_ids": request.prompt,
            "token_ids": result.tokens,
            "logprobs": result.logprobs,
            "text": tokenizer.decode(result.tokens),
            "finish_reason": "stop" if result.tokens[-1] in end_tokens else "length",
        }
        for request, result in zip(requests, _run(backend, checkpoint, settings, given, requests), strict=True)
    ]
    if as_json or out:
        _emit(lines, out)
    elif is_first_process():
        for line in lines:
            print(line["token_ids"] if line["text"] is None else line["text"])
