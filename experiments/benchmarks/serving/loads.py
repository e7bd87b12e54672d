"""The worker that starts one server and measures it: by `vllm bench serve`, and by repeating one greedy prompt."""

import json
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from samesum.experiments.benchmarks.serving.servers import HOST, Server, starting
from samesum.experiments.harness.workers import Result, serve


class Load(NamedTuple):
    """Requests with random prompts, which arrive at `rate` a second while fewer than `concurrency` are open."""

    requests: int
    rate: float
    concurrency: int = 256
    prompt_tokens: int = 1024
    new_tokens: int = 128

    def shrunk(self) -> "Load":
        """Return a load of the same kind that a tiny model on a CPU ends in a second."""
        return self._replace(requests=8, concurrency=4, prompt_tokens=16, new_tokens=8)


AT_ONCE = float("inf")
BENCHMARKS = {"low-rate": Load(requests=128, rate=8), "saturation": Load(requests=512, rate=AT_ONCE)}
# Each benchmark follows a short run of its own kind, in which a server compiles and captures what that load needs.
WARM_UPS = {"low-rate": Load(requests=24, rate=8), "saturation": Load(requests=256, rate=AT_ONCE, new_tokens=64)}
REPEATS = "repeats"
REPEATED = Load(requests=1000, rate=AT_ONCE, concurrency=128, prompt_tokens=100)
TRIES_PER_OTHER_REQUEST = 4
TIMES_MS = ("median_ttft_ms", "p99_ttft_ms", "median_itl_ms", "p99_itl_ms")
THROUGHPUT = "output_throughput"  # new tokens a second


def _load_benchmark() -> Callable[[list[str]], dict[str, Any]]:
    """Return a function that runs `vllm bench serve` with some flags in this process, which imports vLLM only once."""
    from vllm.benchmarks.serve import add_cli_args, main
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    add_cli_args(parser)
    return lambda flags: main(parser.parse_args(flags))


def _benchmark_flags(server: Server, folder: Path, load: Load, seed: int) -> list[str]:
    flags = {
        "--backend": "openai",
        "--base-url": f"http://{HOST}:{server.port}",
        "--model": folder.name,
        "--tokenizer": folder,
        "--dataset-name": "random",
        "--random-input-len": load.prompt_tokens,
        "--random-output-len": load.new_tokens,
        "--num-prompts": load.requests,
        "--request-rate": load.rate,
        "--max-concurrency": load.concurrency,
        "--seed": seed,
    }
    return [*(str(word) for flag in flags.items() for word in flag), "--ignore-eos", "--disable-tqdm"]


def _figures(report: dict[str, Any], load: Load) -> dict[str, float]:
    """Return the figures of a benchmark's report, once it shows that the server did all the work."""
    expected_tokens = load.requests * load.new_tokens
    if (report["completed"], report["total_output_tokens"]) != (load.requests, expected_tokens):
        raise RuntimeError(
            f"the server gave {report['total_output_tokens']} of {expected_tokens} tokens, "
            f"in {report['completed']} of {load.requests} requests"
        )
    return {name: float(report[name]) for name in (THROUGHPUT, *TIMES_MS)}


def count_answers(server: Server, folder: Path, load: Load, seed: int) -> dict[str, int]:
    """Send one greedy prompt again and again, among other requests of random lengths, and count what comes back."""
    vocabulary = json.loads((folder / "config.json").read_text())["vocab_size"]
    random = np.random.default_rng(seed)

    def body(prompt_tokens: int, new_tokens: int) -> dict[str, Any]:
        prompt = random.integers(1, vocabulary, size=prompt_tokens).tolist()
        return {"model": folder.name, "prompt": prompt, "max_tokens": new_tokens, "ignore_eos": True}

    repeated = body(load.prompt_tokens, load.new_tokens) | {"temperature": 0, "logprobs": 0, "return_token_ids": True}
    bodies = [repeated] * load.requests
    for _ in range(load.requests // TRIES_PER_OTHER_REQUEST):
        prompt_tokens = int(random.integers(1, 8 * load.prompt_tokens))
        bodies.append(body(prompt_tokens, new_tokens=int(random.integers(1, load.new_tokens))))
    bodies = [bodies[index] for index in random.permutation(len(bodies))]
    with ThreadPoolExecutor(load.concurrency) as clients:
        choices = list(clients.map(server.complete, bodies))
    answers = [choice for sent, choice in zip(bodies, choices, strict=True) if sent is repeated]
    if any(len(answer["token_ids"]) != load.new_tokens for answer in answers):
        raise RuntimeError(f"an answer does not have its {load.new_tokens} tokens")
    return {
        "tries": len(answers),
        "distinct_answers": len({tuple(answer["token_ids"]) for answer in answers}),
        "distinct_logprobs": len({tuple(answer["logprobs"]["token_logprobs"]) for answer in answers}),
    }


def measure(*, engine: str, folder: str, device: str, seed: int, small: bool, names: list[str]) -> Iterator[Result]:
    """Start a server on the model in `folder`, and yield each named job with its figures, in order.

    Every run has new prompts, so that it finds none cached. They depend only on the seed and the run, so both servers
    get the same ones.
    """
    model_folder = Path(folder)

    def sized(load: Load) -> Load:
        return load.shrunk() if small else load

    def seed_of(run: str) -> int:
        return zlib.crc32(f"{seed} {run}".encode())

    with starting(engine, model_folder, device) as server:
        run_benchmark = _load_benchmark() if BENCHMARKS.keys() & names else None  # while the server loads
        server.wait_until_healthy()

        def benchmark(run: str, load: Load) -> dict[str, float]:
            assert run_benchmark
            return _figures(run_benchmark(_benchmark_flags(server, model_folder, load, seed_of(run))), load)

        for name in names:
            if name == REPEATS:
                yield name, count_answers(server, model_folder, sized(REPEATED), seed_of(name))
            else:
                benchmark(f"warm-up for {name}", sized(WARM_UPS[name]))
                yield name, benchmark(name, sized(BENCHMARKS[name]))


if __name__ == "__main__":
    serve(measure)
