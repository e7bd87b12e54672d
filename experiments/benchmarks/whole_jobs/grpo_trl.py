"""The worker that times GRPO steps on TRL's trainer. On a GPU it samples with vLLM, in the same process."""

import tempfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from samesum.core.model.shards import Shard
from samesum.core.model.spec import ModelSpec
from samesum.core.model.tensors import parameter_count
from samesum.experiments.benchmarks.whole_jobs import grpo
from samesum.experiments.benchmarks.whole_jobs.engines import path_for_vllm
from samesum.experiments.benchmarks.whole_jobs.least_work import ITEMSIZE
from samesum.experiments.benchmarks.whole_jobs.models import spec_of
from samesum.experiments.harness.workers import Result, serve

# A micro-batch has about as many tokens as fit without recomputation, beside the optimiser's state and vLLM's share.
MICRO_BATCH_TOKENS = 5120
LARGE_CARD_MICRO_BATCH_TOKENS = 10240
LARGE_CARD_BYTES = 128 << 30
# TRL turns this on by default. transformers renamed it in 5.23.
RECOMPUTATION = (
    "activation_checkpointing" if hasattr(GRPOConfig, "activation_checkpointing") else "gradient_checkpointing"
)
VLLM_WORKING_BYTES = 5 * 10**9  # for its activations, its sampler and its graphs


def micro_batch(sizes: grpo.Sizes, card_bytes: int) -> int:
    """Return the most sequences that a forward and backward pass can take, and that divide a step's evenly."""
    tokens = LARGE_CARD_MICRO_BATCH_TOKENS if card_bytes >= LARGE_CARD_BYTES else MICRO_BATCH_TOKENS
    most = tokens // (sizes.length + sizes.new_tokens)
    return max(count for count in range(1, most + 1) if sizes.samples % count == 0)


def vllm_memory_share(spec: ModelSpec, sizes: grpo.Sizes, card_bytes: int) -> float:
    """Return a share of the card that holds all keys of a step, so that vLLM need neither preempt nor sleep.

    On a large card it is at least TRL's default. On another, the update needs all the rest.
    """
    tokens = sizes.prompts * sizes.length + sizes.samples * sizes.new_tokens
    cached_columns = sum(block.token_mixer.cached_columns(Shard()) for block in spec.blocks)
    needed_bytes = ITEMSIZE * (parameter_count(spec) + tokens * cached_columns) + VLLM_WORKING_BYTES
    share = round(needed_bytes / card_bytes, 3)
    return max(share, GRPOConfig.vllm_gpu_memory_utilization) if card_bytes >= LARGE_CARD_BYTES else share


def settings_of(spec: ModelSpec, sizes: grpo.Sizes, card_bytes: int) -> dict[str, Any]:
    """Return the arguments of `GRPOConfig` that decide a step's work. `card_bytes` is 0 on a CPU."""
    sequences = micro_batch(sizes, card_bytes)
    settings = {
        "model_init_kwargs": {"dtype": "float32", "attn_implementation": "sdpa"},  # fp32 masters, as ours
        "bf16": True,
        RECOMPUTATION: False,
        "optim": "adamw_torch_fused",
        "learning_rate": grpo.LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "adam_beta1": grpo.BETAS[0],
        "adam_beta2": grpo.BETAS[1],
        "adam_epsilon": grpo.EPS,
        "weight_decay": 0.0,
        "max_grad_norm": grpo.MAX_GRAD_NORM,
        "beta": 0.0,  # so there is no reference model
        "loss_type": "dapo",  # the mean over all of a step's new tokens
        "temperature": 1.0,
        "num_generations": sizes.group,
        "max_completion_length": sizes.new_tokens,
        "per_device_train_batch_size": sequences,
        "gradient_accumulation_steps": sizes.samples // sequences,
    }
    if not card_bytes:
        return settings | {"use_cpu": True, "generation_kwargs": {"min_new_tokens": sizes.new_tokens}}
    return settings | {
        "use_vllm": True,
        "vllm_mode": "colocate",
        "vllm_gpu_memory_utilization": vllm_memory_share(spec, sizes, card_bytes),
        "vllm_enable_sleep_mode": False,
        "vllm_max_model_length": sizes.length + sizes.new_tokens,
        # TRL also gives the end token as a stop token, which `ignore_eos` alone would leave in force.
        "generation_kwargs": {"ignore_eos": True, "stop_token_ids": []},
    }


def _keep_cudnn_if_it_runs() -> bool:
    """Return whether cuDNN's attention runs here. If not, as with a cuDNN too old for torch, turn it off."""
    heads = torch.randn(1, 2, 256, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    try:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            output = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
            output.backward(torch.randn_like(output))
    except RuntimeError:
        torch.backends.cuda.enable_cudnn_sdp(False)
        return False
    return True


class _Timer(TrainerCallback):
    """Tells a clock when TRL's steps start and end. TRL gives vLLM the new weights at the start of each."""

    def __init__(self, clock: grpo.StepClock) -> None:
        self._clock = clock
        self._tokens_before = 0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        """Start the first step's time, now that the model and vLLM are loaded."""
        self._clock.restart()

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        """End a step's time, once the GPU has finished its update."""
        if not args.use_cpu:
            torch.cuda.synchronize()
        self._clock.end_step(state.num_input_tokens_seen - self._tokens_before)
        self._tokens_before = state.num_input_tokens_seen


def time_steps(*, folder: str, device: str, seed: int, small: bool, job: str) -> Iterator[Result]:
    """Take GRPO steps with the model in `folder`, and yield one report of them all."""
    sizes = grpo.Sizes.of(job, small=small)
    prompts = [prompt for step in grpo.prompt_texts(Path(folder), sizes, seed) for prompt in step]
    on_gpu = device == "cuda"
    card_bytes = torch.cuda.get_device_properties(0).total_memory if on_gpu else 0
    settings = settings_of(spec_of(Path(folder).name), sizes, card_bytes)
    packages = ("trl", "transformers", "torch", "vllm") if on_gpu else ("trl", "transformers", "torch")
    conditions: dict[str, Any] = {"versions": {package: version(package) for package in packages}}
    if on_gpu:
        conditions["cudnn_attention_runs"] = _keep_cudnn_if_it_runs()
    clock = grpo.StepClock(sizes)

    def mean_token(completion_ids: list[list[int]], **_: Any) -> list[float]:
        clock.end_rollouts(completion_ids)
        return [grpo.reward(answer) for answer in completion_ids]

    with tempfile.TemporaryDirectory() as output_folder:
        config = GRPOConfig(
            output_dir=output_folder,
            max_steps=grpo.STEP_COUNT,
            seed=seed,
            shuffle_dataset=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **settings,
        )
        trainer = GRPOTrainer(
            path_for_vllm(Path(folder)),
            reward_funcs=mean_token,
            args=config,
            train_dataset=Dataset.from_dict({"prompt": prompts}),
            callbacks=[_Timer(clock)],
        )
        if on_gpu:
            cache = trainer.vllm_generation.llm.llm_engine.vllm_config.cache_config
            conditions["vllm_cache_tokens"] = cache.num_gpu_blocks * cache.block_size
        trainer.train()
    grad_norms = [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]
    yield grpo.STEPS, clock.report(grad_norms=grad_norms, settings=settings | conditions)


if __name__ == "__main__":
    serve(time_steps)
