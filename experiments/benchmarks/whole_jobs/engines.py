"""The worker that times jobs on our engine or on vLLM, with dummy weights and the engine's defaults."""

import json
import os
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from samesum.core.model.dummy import dummy_deviation
from samesum.experiments.benchmarks.whole_jobs.catalog import JOBS, START_UP, WARM_UP, Job
from samesum.experiments.benchmarks.whole_jobs.models import ADAPTER, quantization_of
from samesum.experiments.harness.workers import Result, serve

SHORT_RUN_S = 1.0  # A job whose second run is shorter than this runs twice more.


class Request(NamedTuple):
    """A prompt, and vLLM's sampling parameters for it."""

    token_ids: list[int]
    sampling: dict[str, Any]


class Calls(NamedTuple):
    """A started engine's two calls. Each returns the number of tokens that it sampled or scored."""

    generate: Callable[[list[Request]], int]
    score: Callable[[list[Request]], int]


def requests_of(job: Job, vocabulary: int, random: np.random.Generator) -> list[Request]:
    """Draw a job's prompts. One whose samples have the same length is one request, and any other is one for each."""
    requests = []
    for prompt in job.prompts:
        token_ids = random.integers(vocabulary, size=prompt.length).tolist()
        sampling = {**job.sampling, "ignore_eos": True}
        if len(set(prompt.answers)) == 1:
            requests.append(Request(token_ids, sampling | {"max_tokens": prompt.answers[0], "n": len(prompt.answers)}))
        else:
            requests += [Request(token_ids, sampling | {"max_tokens": tokens}) for tokens in prompt.answers]
    return requests


def start_samesum(folder: Path, device: str) -> Calls:
    """Start our engine. If the model's folder has an adapter, every request runs with that."""
    from samesum import Engine, SamplingParams

    engine = Engine(folder, load_format="dummy", device=device, quantization=quantization_of(folder.name))
    adapter = None
    if (folder / ADAPTER).exists():
        adapter = ADAPTER
        engine.load_adapter(adapter, folder / ADAPTER)

    def params_of(request: Request) -> SamplingParams:
        sampling = dict(request.sampling)
        sampling["logprobs"] = sampling.get("logprobs") or None  # We always give the chosen tokens' logprobs.
        return SamplingParams(**sampling, adapter=adapter)

    def generate(requests: list[Request]) -> int:
        samples = engine.generate([request.token_ids for request in requests], params=list(map(params_of, requests)))
        return sum(len(sample.token_ids) for sample in samples)

    def score(requests: list[Request]) -> int:
        scores = engine.score([request.token_ids for request in requests], adapter=adapter)
        return sum(len(result.logprobs) for result in scores)

    return Calls(generate, score)


class WeightsLikeOurs:
    """An extension of vLLM's worker, which makes a model with experts route its tokens as it does on our engine.

    A step's time depends on how many experts its tokens choose. That depends on the routers, and on how much of a
    token's state comes from its context, so all matrices matter. Those of vLLM's dummy weights are all under 1e-3.
    """

    def redraw_weights(self: Any) -> None:
        """Draw each matrix with the deviation that it has in our dummy weights, and make the norms' weights 1."""
        for name, parameter in self.get_model().named_parameters():
            if not name.endswith("weight"):  # Latent attention also has views of a weight as parameters.
                continue
            if parameter.ndim == 1:
                parameter.data.fill_(1)
            else:
                parameter.data.normal_(std=dummy_deviation("embed_tokens" in name, columns=parameter.shape[-1]))


def path_for_vllm(folder: Path) -> str:
    """Change to the directory above a model's temporary folder, and return the model's path from there.

    vLLM keeps compiled graphs under a hash of that path, so it finds them again only if the path is always the same.
    """
    os.chdir(folder.parent)
    return folder.name


def start_vllm(folder: Path, _device: str) -> Calls:
    """Start vLLM. If the model's folder has an adapter, every request runs with that."""
    from vllm import LLM, SamplingParams

    has_experts = "num_experts_per_tok" in json.loads((folder / "config.json").read_text())
    options: dict[str, Any] = {"load_format": "dummy", "skip_tokenizer_init": True}
    if has_experts:
        options["worker_extension_cls"] = f"{__spec__.name}.{WeightsLikeOurs.__name__}"
    lora_request = None
    if (folder / ADAPTER).exists():
        from vllm.lora.request import LoRARequest

        rank = json.loads((folder / ADAPTER / "adapter_config.json").read_text())["r"]
        options |= {"enable_lora": True, "max_loras": 1, "max_lora_rank": rank}
        lora_request = LoRARequest(lora_name=ADAPTER, lora_int_id=1, lora_path=str(folder / ADAPTER))
    model = LLM(path_for_vllm(folder), quantization=quantization_of(folder.name), **options)
    if has_experts:
        model.collective_rpc(WeightsLikeOurs.redraw_weights.__name__)

    def outputs_of(requests: list[Request], **sampling: Any) -> list[Any]:
        prompts = [{"prompt_token_ids": request.token_ids} for request in requests]
        params = [SamplingParams(**request.sampling, **sampling, detokenize=False) for request in requests]
        return model.generate(prompts, params, use_tqdm=False, lora_request=lora_request)

    def generate(requests: list[Request]) -> int:
        return sum(len(sample.token_ids) for output in outputs_of(requests) for sample in output.outputs)

    def score(requests: list[Request]) -> int:
        # Its list has a None for each prompt's first token.
        return sum(len(output.prompt_logprobs) - 1 for output in outputs_of(requests, prompt_logprobs=0))

    return Calls(generate, score)


STARTERS = {"samesum": start_samesum, "vllm": start_vllm}


def time_jobs(*, engine: str, folder: str, device: str, seed: int, small: bool, names: list[str]) -> Iterator[Result]:
    """Start an engine on the model in `folder`, and yield each named job with the seconds of its runs, in order.

    The start-up lasts until its job ends, and is yielded only if it is named. Every run has new prompts, so that it
    finds none cached. They depend only on the seed, the job and the run, so every engine gets the same ones.
    """
    started = time.perf_counter()
    vocabulary = json.loads(Path(folder, "config.json").read_text())["vocab_size"]
    calls = STARTERS[engine](Path(folder), device)

    def timed(name: str, job: Job, run: int) -> float:
        job = job.shrunk() if small else job
        requests = requests_of(job, vocabulary, np.random.default_rng([seed, zlib.crc32(name.encode()), run]))
        call = calls.score if job.scores else calls.generate
        before = time.perf_counter()
        tokens = call(requests)
        seconds = time.perf_counter() - before
        if tokens != job.result_tokens:
            raise RuntimeError(f"{engine} gave {tokens} tokens in {name}, which has {job.result_tokens}")
        return seconds

    timed(START_UP, JOBS[START_UP], run=0)
    if START_UP in names:
        yield START_UP, [time.perf_counter() - started]
    timed("warm-up", WARM_UP, run=0)
    for name in names:
        if name == START_UP:
            continue
        seconds = [timed(name, JOBS[name], run) for run in (0, 1)]
        if seconds[-1] < SHORT_RUN_S:
            seconds += [timed(name, JOBS[name], run) for run in (2, 3)]
        yield name, seconds


if __name__ == "__main__":
    serve(time_jobs)
