"""The methods of TRL's `GRPOTrainer` that sample and that compute logprobs, on the engine and the patch."""

import copy
import hashlib
import inspect
from collections.abc import Mapping
from typing import Any

import torch
import trl
from torch import Tensor
from trl.extras.profiling import profiling_context
from trl.trainer.utils import split_tensor_dict

from samesum.core.errors import InputError, warn
from samesum.core.numerics.formats import dtype_name
from samesum.engine import Engine
from samesum.integrations.transformers import logprobs, patch
from samesum.integrations.transformers.model import max_model_len_of, patch_modules
from samesum.integrations.trl.sampler import PolicySampler, base_model, require_free_options
from samesum.integrations.trl.settings import (
    FILTERS,
    require_supported_arguments,
    require_supported_config,
    sampler_dtype,
    sampling_params,
)

_LARGEST_GAP = "sampling/sampling_logp_difference/max"  # TRL's metric


def _patch_after_trl(model: Any, share_prefixes: bool, max_model_len: int | None) -> None:
    """Patch a model, in place of the wrappers that TRL and accelerate have put around its `forward`.

    Those give it a head of TRL's own, which we never call, and autocast, which we enter ourselves.
    """
    for wrapper in ("forward", "_original_forward"):
        vars(base_model(model)).pop(wrapper, None)
    # The engine gets every weight from the model, so none needs to be restored from the checkpoint.
    patch_modules(model, bits_version=None, share_prefixes=share_prefixes, max_model_len=max_model_len)


def _refuse_images(images: Any) -> None:
    if images and any(images):
        raise InputError("images are not supported; give prompts of text")


class GRPOTrainer(trl.GRPOTrainer):
    """TRL's `GRPOTrainer`, with its arguments. It samples with an `Engine`, and trains on the engine's very logprobs.

    The model, and the reference model if there is one, are patched in place. Each process has an engine of its own on
    its device, which gets the weights or the adapter after every step.

    Args:
        engine_options: Keywords for that `Engine`, such as `max_num_seqs`.
        share_prefixes: Whether a prompt's samples stay together, so that a batch computes the prompt once. Without it,
            TRL shuffles the rollouts, and each computes its own prompt.

    Raises:
        InputError: A setting cannot be honoured, or the model cannot be patched.
    """

    _buffered_inputs: Any  # TRL's list of the batches of the last rollouts, or None before the first

    def __init__(
        self,
        *arguments: Any,
        engine_options: Mapping[str, Any] | None = None,
        share_prefixes: bool = True,
        **keywords: Any,
    ) -> None:
        call = inspect.signature(trl.GRPOTrainer).bind(*arguments, **keywords)
        require_free_options(engine_options or {})
        require_supported_arguments(call.arguments)
        if (config := call.arguments.get("args")) is not None:
            require_supported_config(config)
            if config.use_vllm:  # the engine takes vLLM's place, so TRL must not start that
                call.arguments["args"] = copy.copy(config)
                call.arguments["args"].use_vllm = False
        model = call.arguments["model"]
        if not isinstance(model, str) and "forward" in vars(base_model(model)):
            patch(model)  # it refuses another library's forward, which would otherwise be dropped with TRL's
        super().__init__(*call.args, **call.kwargs)

        if self.aux_loss_enabled:
            raise InputError(
                f"router_aux_loss_coef={self.router_aux_loss_coef} is not supported, as the routers have no auxiliary "
                "loss; give GRPOConfig(router_aux_loss_coef=0)"
            )
        # It chooses LongRoPE's angles, so the sampler and both models must have the same.
        max_model_len = (
            (engine_options or {}).get("max_model_len")
            or self.args.vllm_max_model_length
            or max_model_len_of(base_model(self.model))
        )
        _patch_after_trl(self.model, share_prefixes, max_model_len)
        if self.ref_model is not None:
            _patch_after_trl(self.ref_model, share_prefixes, max_model_len)
        if self.loss_type == "vespo":  # it needs a ratio for each token
            self.vllm_importance_sampling_mode = self.args.vllm_importance_sampling_mode.replace("sequence", "token")

        options = {
            "device": self.accelerator.device.type,
            "dtype": sampler_dtype(self.args, self.accelerator.mixed_precision, dtype_name(self.model.dtype)),
            "gpu_memory_utilization": self.args.vllm_gpu_memory_utilization,
        }
        options |= dict(engine_options or {}) | {"max_model_len": max_model_len}
        self._sampler = PolicySampler(self.model, self._tokenizer, options)
        self._params = sampling_params(self.args, end_tokens=self.eos_token_ids, context=self._sampler.context)
        self._sampled_step: int | None = None  # the step whose weights the engine has
        self._share_prefixes = share_prefixes
        self._eval_batches = 0
        self._first_seed = 0
        self._rows_of_all_processes = 0

    @property
    def engine(self) -> Engine:
        """This process's engine, with the weights that it last sampled from."""
        return self._sampler.engine

    def train(self, *arguments: Any, **keywords: Any) -> Any:
        """Train as TRL does, and then end the engine's ranks. A later call starts them again."""
        self._stop_sampler()  # the weights may have changed since an evaluation, or come from a checkpoint
        try:
            return super().train(*arguments, **keywords)
        finally:
            self._stop_sampler()

    def evaluation_loop(self, *arguments: Any, **keywords: Any) -> Any:
        """Evaluate as TRL does, on the current weights. Outside `train`, end the engine's ranks afterwards."""
        self._eval_batches = 0
        try:
            return super().evaluation_loop(*arguments, **keywords)
        finally:
            if not self.is_in_train:
                self._stop_sampler()

    def _stop_sampler(self) -> None:
        self._sampler.close()
        self._sampled_step = None

    def _prepare_inputs(self, generation_batch: Any) -> Any:
        """Return the next batch, and make new rollouts when TRL would."""
        if self._share_prefixes and self.model.training:
            with profiling_context(self, "_prepare_inputs"):  # TRL logs this time
                return self._next_batch_in_order(generation_batch)
        return super()._prepare_inputs(generation_batch)

    def _next_batch_in_order(self, generation_batch: Any) -> Any:
        """Cut the next batch from the rollouts, without TRL's shuffle.

        So a prompt's samples follow each other. The data loader has shuffled the prompts.
        """
        is_first_batch = self._buffered_inputs is None
        if is_first_batch and not self.args.ignore_data_skip:  # a resumed run skips the batches that it has had
            self._step = self.state.global_step * self.args.gradient_accumulation_steps
        batch_count = self.args.steps_per_generation
        if is_first_batch or self._step % (batch_count * self.num_iterations) == 0:
            rollouts = self._generate_and_score_completions(generation_batch)
            self._buffered_inputs = split_tensor_dict(rollouts, batch_count)
        return self._buffered_inputs[self._step % batch_count]

    def _generate(self, prompts: list[Any]) -> Any:
        """Make the rollouts of this process's part of a batch, with the current weights.

        The copies of a prompt may reach several processes. So each row's seed follows from its place in the whole run.
        Copies then differ, and the first turns depend neither on the number of processes nor on a resume.
        """
        if self._sampled_step != self.state.global_step:
            self._sampler.follow()
            self._sampled_step = self.state.global_step
        if self.model.training:
            batch = f"train {self._step}"
        else:
            batch = f"eval {self.state.global_step} {self._eval_batches}"
            self._eval_batches += 1
        digest = hashlib.blake2b(f"{self.args.seed} {batch}".encode(), digest_size=7).digest()
        self._first_seed = int.from_bytes(digest) + self.accelerator.process_index * len(prompts)
        self._rows_of_all_processes = self.accelerator.num_processes * len(prompts)
        return super()._generate(prompts)

    def _generate_single_turn(
        self, prompt_ids: list[list[int]], images: Any, num_generations: int
    ) -> tuple[list[list[int]], list[list[float]], None]:
        """Return a completion and its logprobs for each prompt, which TRL has repeated. No mask of tokens is needed."""
        _refuse_images(images)
        seeds = range(self._first_seed, self._first_seed + len(prompt_ids))
        self._first_seed += self._rows_of_all_processes  # for the turn after a tool's reply
        samples = self._sampler.sample(prompt_ids, seeds, self._params)
        return [sample.token_ids for sample in samples], [sample.logprobs for sample in samples], None

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        images: Any = None,
        sampling_mask: None = None,
    ) -> tuple[Tensor, Tensor | None, None]:
        """Return the completions' logprobs under the sampler's settings, and on request their entropies."""
        _refuse_images(images)
        settings = {name: getattr(self._params, name) for name in ("temperature", *FILTERS)}
        rows = batch_size or len(input_ids)
        by_chunk = []
        for ids, mask in zip(input_ids.split(rows), attention_mask.split(rows), strict=True):
            with self.accelerator.autocast():
                scores = logprobs(model, ids, mask, entropy=compute_entropy, **settings)
            by_chunk.append(scores if compute_entropy else [scores])
        completion_scores = [torch.cat(chunks)[:, -logits_to_keep:] for chunks in zip(*by_chunk, strict=True)]
        return completion_scores[0], completion_scores[1] if compute_entropy else None, None

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        """Compute TRL's loss, with its correction for the sampler's logprobs. That is 1, and TRL logs it."""
        self.use_vllm = True
        try:
            loss = super()._compute_loss(model, inputs)
        finally:
            self.use_vllm = False
        gaps = self._metrics["train" if self.model.training else "eval"].get(_LARGEST_GAP)
        if gaps and gaps[-1]:
            warn("the model's logprobs differ from the sampler's; look for a hook or a callback that changes the model")
        return loss
