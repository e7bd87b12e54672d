"""`samesum bench latency`, in the format of `vllm bench latency`."""

import json
import time
from contextlib import closing
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Annotated, Any, cast

import numpy as np
from typer import Option

from samesum.backends.on_ranks import OnRanks
from samesum.cli.flags import Json, with_options
from samesum.core.errors import InputError
from samesum.core.files import reporting, require_writable, write_whole
from samesum.core.launchers import is_first_process
from samesum.core.progress import progress
from samesum.core.records import provenance
from samesum.core.scheduling.requests import Request
from samesum.core.settings.sampling_params import SamplingParams
from samesum.core.text.prompts import Prompt, as_prompts
from samesum.loaded import LoadedModel
from samesum.options import Options
from samesum.outputs import stats_of
from samesum.work import work_to_continue

PERCENTILES = (10, 25, 50, 75, 90, 99)


def with_adapters(model: LoadedModel, params: list[SamplingParams]) -> list[SamplingParams]:
    """Give the adapters of --lora-modules, if there are any, to a benchmark's prompts in turn."""
    names = model.adapters.names
    return [replace(entry, adapter=name) for entry, name in zip(params, cycle(names))] if names else params


def _requests(model: LoadedModel, prompts: list[Prompt], output_len: int) -> list[Request]:
    """Return the requests. As in vLLM's benchmark, they sample at temperature 1 and ignore the end token."""
    params = SamplingParams(max_tokens=output_len, temperature=1.0, seed=0, ignore_eos=True)
    return work_to_continue(model, prompts, with_adapters(model, [params] * len(prompts)), for_text=False).requests


def _measure(model: LoadedModel, requests: list[Request], warm_up: int, iterations: int) -> dict[str, Any]:
    """Serve the batch `warm_up` times untimed and `iterations` times timed, and return the figures."""
    latencies = []
    first_token_seconds = []
    token_gaps = []
    with progress("latency", warm_up + iterations, "iterations") as advance:
        for iteration in range(-warm_up, iterations):
            started = time.perf_counter()
            results = model.serve(requests)
            if iteration >= 0:
                latencies.append(time.perf_counter() - started)
                first_token_seconds += [result.seconds[0] for result in results]
                token_gaps += [gap for result in results for gap in np.diff(result.seconds)]
            advance(1)
    average = float(np.mean(latencies))
    return {
        "avg_latency": average,
        "latencies": latencies,
        "percentiles": dict(zip(PERCENTILES, np.percentile(latencies, PERCENTILES).tolist(), strict=True)),
        "output_tokens_per_second": sum(request.max_tokens for request in requests) / average,
        "time_to_first_token": float(np.mean(first_token_seconds)),
        "time_per_output_token": float(np.mean(token_gaps)) if token_gaps else None,
        "padded_share": stats_of(model).padded_share,
    }


def _print(results: dict[str, Any]) -> None:
    print(f"Avg latency: {results['avg_latency']} seconds")
    for percentage, seconds in results["percentiles"].items():
        print(f"{percentage}% percentile latency: {seconds} seconds")
    print(f"Output tokens per second: {results['output_tokens_per_second']:.1f}")
    print(f"Avg time to first token: {results['time_to_first_token']} seconds")
    if results["time_per_output_token"] is not None:
        print(f"Avg time per output token: {results['time_per_output_token']} seconds")
    print(
        f"Padded rows: {results['padded_share']:.1%}. Times are {results['kind']}, on {results['provenance']['card']}."
    )
    for path in results.get("traces", ()):
        print(f"Trace: {path}")


@with_options(without=("backend", "arithmetic"))
def latency(
    options: Options,
    input_len: Annotated[int, Option(min=1, help="Tokens in each prompt.")] = 32,
    output_len: Annotated[int, Option(min=1, help="New tokens for each.")] = 128,
    batch_size: Annotated[int, Option(min=1, help="Prompts, over all DP replicas.")] = 8,
    n: Annotated[int, Option("--n", min=1, help="Samples of each prompt.")] = 1,
    num_iters_warmup: Annotated[int, Option(min=0, help="Untimed batches.")] = 10,
    num_iters: Annotated[int, Option(min=1, help="Timed batches.")] = 30,
    output_json: Annotated[Path | None, Option(help="Save the results here.")] = None,
    disable_detokenize: Annotated[bool, Option("--disable-detokenize", help="Has no effect: no text is made.")] = False,
    profile: Annotated[bool, Option("--profile", help="Then trace one more batch with PyTorch's profiler.")] = False,
    profile_result_dir: Annotated[Path, Option(help="The folder for each rank's trace.")] = Path("profile"),
    as_json: Json = False,
) -> None:
    """Time a batch of random prompts from its start to its last token."""
    if output_json:
        require_writable(output_json)
    if profile:
        with reporting(f"make the folder {profile_result_dir}"):
            profile_result_dir.mkdir(parents=True, exist_ok=True)
        require_writable(profile_result_dir / "rank-0.json")
    # As in vLLM, prefix caching is off by default here: every batch after the first would find its prompts cached.
    options = replace(options, enable_prefix_caching=bool(options.enable_prefix_caching))
    with closing(LoadedModel(options)) as model:
        vocabulary = min(model.checkpoint.spec.vocabulary, 10_000)
        random_tokens = np.random.default_rng(options.seed).integers(vocabulary, size=(batch_size, input_len))
        prompts = as_prompts(random_tokens.repeat(n, axis=0))
        requests = _requests(model, prompts, output_len)
        first_results = model.serve(_requests(model, prompts, 1))  # this loads the model
        if error := model.not_finite(prompts, first_results):
            raise InputError(error)
        figures = _measure(model, requests, num_iters_warmup, num_iters)
        if profile:
            figures["traces"] = cast(OnRanks, model.backend).trace(requests, profile_result_dir.absolute())
        card, kind = cast(OnRanks, model.backend).hardware()
    results = {"model_id": options.model, **figures, "kind": kind, "provenance": provenance(card, options.bits_version)}
    if is_first_process():
        if as_json:
            print(json.dumps(results, indent=4))
        else:
            _print(results)
        if output_json:
            write_whole(output_json, json.dumps(results, indent=4) + "\n")
