"""`samesum bench latency`, in the format of `vllm bench latency`."""

import json
import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

from samesum.cli.flags import Json, with_options
from samesum.core.files import require_writable, write_whole
from samesum.core.progress import Progress
from samesum.core.serving.prompts import as_prompts
from samesum.core.torchrun import is_first_process
from samesum.engine import Engine
from samesum.experiments.records import provenance
from samesum.options import Options

PERCENTILES = (10, 25, 50, 75, 90, 99)


def measure_latency(
    engine: Engine, prompts: list[list[int]], output_len: int, warm_up: int, iterations: int
) -> dict[str, Any]:
    """As vLLM's benchmark, it samples at temperature 1 and ignores the end token."""
    given, progress = as_prompts(prompts), Progress("latency" if is_first_process() else None)
    requests = engine._requests(given, output_len, temperature=1.0, top_p=1.0, seed=0, ignore_eos=True)
    engine._serve(
        given, engine._requests(given, 1, temperature=1.0, top_p=1.0, seed=0, ignore_eos=True)
    )  # loads the model
    latencies, firsts, gaps = [], [], []
    for iteration in range(-warm_up, iterations):
        started = time.perf_counter()
        results = engine._serve(given, requests, quiet=True)
        if iteration >= 0:
            latencies.append(time.perf_counter() - started)
            firsts += [result.seconds[0] for result in results]
            gaps += [gap for result in results for gap in np.diff(result.seconds)]
        progress.update(iteration + warm_up + 1, warm_up + iterations, "iterations")
    average = float(np.mean(latencies))
    return {
        "avg_latency": average,
        "latencies": latencies,
        "percentiles": dict(zip(PERCENTILES, np.percentile(latencies, PERCENTILES).tolist(), strict=True)),
        "output_tokens_per_second": len(prompts) * output_len / average,
        "time_to_first_token": float(np.mean(firsts)),
        "time_per_output_token": float(np.mean(gaps)) if gaps else None,
        "padded_share": engine.stats.padded_share,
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


@with_options(without=("backend",))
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
    as_json: Json = False,
) -> None:
    """Time a batch of random prompts from its start to its last token."""
    if output_json:
        require_writable(output_json)
    with Engine(**vars(options)) as engine:
        vocabulary = engine._backend.checkpoint.config.vocabulary
        prompts = np.random.default_rng(options.seed).integers(min(vocabulary, 10_000), size=(batch_size, input_len))
        figures = measure_latency(engine, prompts.repeat(n, axis=0).tolist(), output_len, num_iters_warmup, num_iters)
        card, kind = engine._backend.hardware()
    results = {"model_id": options.model, **figures, "kind": kind, "provenance": provenance(card)}
    if is_first_process():
        print(json.dumps(results, indent=4)) if as_json else _print(results)
        if output_json:
            write_whole(output_json, json.dumps(results, indent=4) + "\n")
