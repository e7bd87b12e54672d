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
from samesum.cli.bench import with_adapters
from samesum.cli.flags import Json, with_options
from samesum.core.errors import InputError, require_choice
from samesum.core.files import require_writable, write_whole
from samesum.core.launchers import is_first_process
from samesum.core.records import provenance
from samesum.core.settings.sampling_params import SamplingParams
from samesum.core.text.prompts import as_prompts
from samesum.loaded import LoadedModel
from samesum.options import Options
from samesum.outputs import stats_of
from samesum.work import Work, work_to_continue


def _length_range(mean: int, ratio: float) -> tuple[int, int]:
    """Return the shortest and the longest length that lie `ratio` of `mean` away from it."""
    return max(math.floor(mean * (1 - ratio)), 1), math.ceil(mean * (1 + ratio))


def _run(model: LoadedModel, work: Work, *, detokenize: bool) -> float:
    """Serve the work, and return the seconds that it took, with detokenizing if that is asked for."""
    started = time.perf_counter()
    results = model.serve(work.requests)
    if detokenize:
        for result in results:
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
        spec = model.checkpoint.spec
        random = np.random.default_rng(options.seed)
        min_input, max_input = _length_range(input_len, random_range_ratio)
        min_output, max_output = _length_range(output_len, random_range_ratio)
        longest = prefix_len + max_input + max_output
        if longest > spec.context:
            raise InputError(f"a request may have {longest} tokens, which exceed the context length of {spec.context}")
        prefix = random.integers(spec.vocabulary, size=prefix_len).tolist()

        def random_work(count: int) -> Work:
            inputs = random.integers(min_input, max_input, size=count, endpoint=True).tolist()
            outputs = random.integers(min_output, max_output, size=count, endpoint=True).tolist()
            prompts = as_prompts([prefix + random.integers(spec.vocabulary, size=size).tolist() for size in inputs])
            params = [SamplingParams(n=n, max_tokens=size, temperature=1.0, ignore_eos=True) for size in outputs]
            return work_to_continue(model, prompts, with_adapters(model, params), for_text=False)

        timed_work = random_work(num_prompts)
        backend = cast(OnRanks, model.backend)
        _run(model, random_work(num_warmups), detokenize=False)
        model.load(timed_work.requests)
        model.tokenizer.decode([])  # loads the tokenizer, which is not to be timed
        before = stats_of(model)
        seconds = _run(model, timed_work, detokenize=not disable_detokenize)
        after = stats_of(model)
        card, kind = backend.hardware()
    new_tokens = sum(request.max_tokens for request in timed_work.requests)
    tokens = new_tokens + sum(len(request.prompt) for request in timed_work.requests[::n])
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
        if as_json:
            print(json.dumps(results, indent=4))
        else:
            _print(results)
        if output_json:
            write_whole(output_json, json.dumps(results, indent=4) + "\n")
