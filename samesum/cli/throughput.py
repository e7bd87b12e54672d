"""`samesum bench throughput`, in the format of `vllm bench throughput`."""

import json
import math
import time
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any, cast

import numpy as np
from typer import Option

from samesum.backends.on_ranks import OnRanks
from samesum.cli.flags import Json, with_options
from samesum.core.errors import InputError, require_choice
from samesum.core.files import require_writable, write_whole
from samesum.core.launchers import is_first_process
from samesum.core.records import provenance
from samesum.core.settings.sampling_params import SamplingParams
from samesum.core.text.prompts import as_prompts
from samesum.loaded import LoadedModel, Work
from samesum.options import Options
from samesum.outputs import stats_of


def _run(model: LoadedModel, work: Work, *, detokenize: bool) -> float:
    started = time.perf_counter()
    results = model.serve(work.requests)
    for result in results if detokenize else ():
        model.tokenizer.decode(result.tokens)
    seconds = time.perf_counter() - started
    if error := model.not_finite(work.prompts, results):
        raise InputError(error)
    return seconds


def _print(results: dict[str, Any]) -> None:
    print(
        f"Throughput: {results['requests_per_second']:.2f} requests/s, {results['tokens_per_second']:.2f} total "
        f"tokens/s, {results['total_output_tokens'] / results['elapsed_time']:.2f} output tokens/s"
    )
    print(f"Total num prompt tokens:  {results['total_num_tokens'] - results['total_output_tokens']}")
    print(f"Total num output tokens:  {results['total_output_tokens']}")
    print(
        f"Cached tokens, over all samples: {results['cached_tokens']}. Preemptions: {results['preemptions']}. "
        f"Times are {results['kind']}, on {results['provenance']['card']}."
    )


@with_options(without=("backend", "arithmetic"))
def throughput(
    options: Options,
    input_len: Annotated[int, Option("--input-len", "--random-input-len", min=1, help="Tokens in a prompt.")] = 1024,
    output_len: Annotated[int, Option("--output-len", "--random-output-len", min=1, help="New tokens for it.")] = 128,
    prefix_len: Annotated[
        int, Option("--prefix-len", "--random-prefix-len", min=0, help="Tokens before each prompt that all share.")
    ] = 0,
    random_range_ratio: Annotated[float, Option(help="Lengths vary evenly by this share, either way.")] = 0.0,
    num_prompts: Annotated[int, Option(min=1, max=1_000_000, help="Prompts, over all DP replicas.")] = 1000,
    n: Annotated[int, Option("--n", min=1, help="Samples of each prompt.")] = 1,
    num_warmups: Annotated[int, Option(min=0, max=1_000_000, help="Other prompts that run first, untimed.")] = 0,
    dataset_name: Annotated[str, Option(help="Only random.")] = "random",
    disable_detokenize: Annotated[bool, Option("--disable-detokenize", help="Make no text.")] = False,
    output_json: Annotated[Path | None, Option(help="Save the results here.")] = None,
    as_json: Json = False,
) -> None:
    """Time many random prompts that are all given at once. Loading the model is not timed."""
    require_choice("dataset", dataset_name, ["random"])
    if not 0 <= random_range_ratio < 1:
        raise InputError(f"--random-range-ratio is {random_range_ratio}; use a number from 0 to below 1")
    if output_json:
        require_writable(output_json)
    with closing(LoadedModel(options)) as model:
        spec, random = model.checkpoint.spec, np.random.default_rng(options.seed)
        ranges = [
            (max(math.floor(mean * (1 - random_range_ratio)), 1), math.ceil(mean * (1 + random_range_ratio)))
            for mean in (input_len, output_len)
        ]
        if (longest := prefix_len + sum(most for _, most in ranges)) > spec.context:
            raise InputError(f"a request may have {longest} tokens, which exceed the context length of {spec.context}")
        prefix = random.integers(spec.vocabulary, size=prefix_len).tolist()

        def work(count: int) -> Work:
            inputs, outputs = (random.integers(*own, size=count, endpoint=True).tolist() for own in ranges)
            prompts = as_prompts([prefix + random.integers(spec.vocabulary, size=size).tolist() for size in inputs])
            params = [SamplingParams(n=n, max_tokens=size, temperature=1.0, ignore_eos=True) for size in outputs]
            return model.work_to_continue(prompts, params, for_text=False)

        timed, backend = work(num_prompts), cast(OnRanks, model.backend)
        _run(model, work(num_warmups), detokenize=False)
        model.load(timed.requests)
        model.tokenizer.decode([])  # which loads it
        before, seconds = stats_of(model), _run(model, timed, detokenize=not disable_detokenize)
        after, (card, kind) = stats_of(model), backend.hardware()
    new_tokens = sum(request.max_tokens for request in timed.requests)
    tokens = new_tokens + sum(len(request.prompt) for request in timed.requests[::n])
    results = {
        "elapsed_time": seconds,
        "num_requests": num_prompts,
        "total_num_tokens": tokens,
        "requests_per_second": num_prompts / seconds,
        "tokens_per_second": tokens / seconds,
        "total_output_tokens": new_tokens,
        "cached_tokens": after.cached_tokens - before.cached_tokens,
        "preemptions": after.preemptions - before.preemptions,
        "kind": kind,
        "provenance": provenance(card, options.bits_version),
    }
    if is_first_process():
        print(json.dumps(results, indent=4)) if as_json else _print(results)
        if output_json:
            write_whole(output_json, json.dumps(results, indent=4) + "\n")
