"""Times whole jobs on one engine, in a process of its own: `python -m ... ENGINE FOLDER DEVICE SEED [QUANTIZATION]`.

FOLDER has the model's config.json and `jobs.json`, and gets `seconds.json`. Every call has new prompts, so that it
finds none cached. If FOLDER has a PEFT adapter in `adapter/`, every request runs with that.
"""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

START_UP = "start-up"
ADAPTER = "adapter"  # its name, and that of its folder
Generate = Callable[..., object]  # It takes prompts, and vLLM's sampling parameters as keywords.


class Job(NamedTuple):
    """One call of `generate` on `prompts` random prompts of `length` tokens, which is timed `repeats` times."""

    name: str
    prompts: int
    length: int
    new_tokens: int
    repeats: int = 3
    sampling: dict[str, Any] = {}  # noqa: RUF012 (a default, and never changed)


def _samesum(folder: Path, device: str, quantization: str | None) -> Generate:
    """Start our engine with dummy weights, and return its `generate`."""
    from samesum import Engine

    engine = Engine(folder, load_format="dummy", device=device, quantization=quantization)
    if not (folder / ADAPTER).exists():
        return engine.generate
    engine.load_adapter(ADAPTER, folder / ADAPTER)
    return partial(engine.generate, adapter=ADAPTER)


class DeepSeekRouters:
    """An extension of vLLM's worker, which makes DeepSeek's routers spread tokens over the experts.

    With vLLM's dummy weights the routers' scores all tie in bf16. Every token would take the same few experts, and vLLM
    would read only their weights.
    """

    def spread_tokens(self: Any) -> None:
        routers = [
            parameter for name, parameter in self.get_model().named_parameters() if name.endswith("mlp.gate.weight")
        ]
        assert routers
        for weight in routers:
            weight.data.normal_(std=50)  # Its inputs are under 1e-3, so the logits are about 1.


def _vllm(folder: Path, _: str, quantization: str | None) -> Generate:
    """Start vLLM with dummy weights, and return a `generate` like ours.

    Only the RL job asks it for the chosen tokens' logprobs. Our engine always gives them.
    """
    from vllm import LLM, SamplingParams  # type: ignore[import-not-found, unused-ignore]

    is_deepseek = "deepseek" in json.loads((folder / "config.json").read_text())["model_type"]
    options: dict[str, Any] = {"load_format": "dummy", "skip_tokenizer_init": True, "quantization": quantization}
    if is_deepseek:
        options["worker_extension_cls"] = f"{__spec__.name}.{DeepSeekRouters.__name__}"
    lora_request = None
    if (folder / ADAPTER).exists():
        from vllm.lora.request import LoRARequest  # type: ignore[import-not-found, unused-ignore]

        rank = json.loads((folder / ADAPTER / "adapter_config.json").read_text())["r"]
        options |= {"enable_lora": True, "max_loras": 1, "max_lora_rank": rank}
        lora_request = LoRARequest(lora_name=ADAPTER, lora_int_id=1, lora_path=str(folder / ADAPTER))
    model = LLM(str(folder), **options)
    if is_deepseek:
        model.collective_rpc(DeepSeekRouters.spread_tokens.__name__)

    def generate(prompts: list[list[int]], **sampling: Any) -> object:
        params = SamplingParams(**sampling, detokenize=False, logprobs=0 if "n" in sampling else None)
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        return model.generate(inputs, params, use_tqdm=False, lora_request=lora_request)

    return generate


def main(engine: str, folder: Path, device: str, seed: int, quantization: str | None = None) -> None:
    """Time the jobs of `jobs.json`, and write `seconds.json`.

    The start-up lasts until the first job ends. Each other job runs once with few new tokens before it is timed.
    """
    started = time.perf_counter()
    random = np.random.default_rng(seed)
    vocabulary = json.loads((folder / "config.json").read_text())["vocab_size"]
    first, *jobs = (Job(*fields) for fields in json.loads((folder / "jobs.json").read_text()))
    generate = {"samesum": _samesum, "vllm": _vllm}[engine](folder, device, quantization)

    def timed(job: Job) -> float:
        prompts = random.integers(vocabulary, size=(job.prompts, job.length)).tolist()
        sampling = {"temperature": 0.0} | job.sampling
        before = time.perf_counter()
        generate(prompts, **sampling, max_tokens=job.new_tokens, ignore_eos=True)
        return time.perf_counter() - before

    timed(first)
    seconds = {START_UP: [time.perf_counter() - started]}
    for job in jobs:
        timed(job._replace(new_tokens=min(job.new_tokens, 4)))
        seconds[job.name] = [timed(job) for _ in range(job.repeats)]
    (folder / "seconds.json").write_text(json.dumps(seconds))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3], int(sys.argv[4]), *sys.argv[5:])
