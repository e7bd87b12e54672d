"""An engine that samples with the current weights of a model of transformers, or of PEFT."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from accelerate.utils import is_peft_model

from samesum.core.errors import InputError
from samesum.core.model.tensors import SELECTION_BIAS
from samesum.core.scratch import ScratchFolder
from samesum.core.settings.sampling_params import SamplingParams
from samesum.engine import Engine, loaded_model
from samesum.outputs import Generation

_ADAPTER = "policy"
# These options of `Engine` decide the bits, or the model. So they follow from the trainer, or keep their defaults.
_FIXED_OPTIONS = frozenset(
    {"model", "revision", "layers", "load_format", "dtype", "quantization", "device", "backend", "launcher"}
    | {"invariance", "order", "order_above", "bits_version", "lora_modules"}
)


def base_model(model: Any) -> Any:
    """Return the model of transformers that a model of PEFT wraps. Any other model is its own."""
    return model.get_base_model() if is_peft_model(model) else model


def require_free_options(options: Mapping[str, Any]) -> None:
    """Raise `InputError` if the options of an engine would make it sample from another model than the trainer's."""
    if fixed := options.keys() & _FIXED_OPTIONS:
        raise InputError(f"the engine must compute as the trainer does; drop {min(fixed)} from engine_options")


class PolicySampler:
    """Samples from a policy that another library trains. Its engine has private ranks, which start at the first call.

    Args:
        policy: A patched model, or a model of PEFT around one.
        tokenizer: The tokenizer, for stop texts.
        options: The options of the `Engine`.
    """

    def __init__(self, policy: Any, tokenizer: Any, options: Mapping[str, Any]) -> None:
        self._policy = policy
        self._adapter = _ADAPTER if is_peft_model(policy) else None
        if self._adapter:
            lora = policy.active_peft_config
            options = {"max_lora_rank": max([lora.r, *lora.rank_pattern.values()]), **options}

        # The policy may exist only in memory. So the engine opens its config, and gets every weight from it.
        self._folder = ScratchFolder("samesum-policy-")
        model = base_model(policy)
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__]
        if model.lm_head.weight is not model.get_input_embeddings().weight:  # Mistral 3's config ties them by default
            config.tie_word_embeddings = False
        config.save_pretrained(self._folder.path)
        tokenizer.save_pretrained(self._folder.path)
        self.engine = Engine(self._folder.path, load_format="dummy", launcher="own", **options)
        self._has_frozen_weights = False

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its completion may have together."""
        return loaded_model(self.engine).checkpoint.spec.context

    def follow(self) -> None:
        """Give the engine the policy's weights. Frozen ones go only once, and an adapter is never merged."""
        model = base_model(self._policy)
        weights = {
            name.replace(".base_layer", ""): parameter
            for name, parameter in model.named_parameters()
            if ".lora_" not in name and (parameter.requires_grad or not self._has_frozen_weights)
        }
        # A router's selection bias is a buffer, and a callback that balances the experts may change it at any step.
        for name, buffer in model.named_buffers():
            if name.endswith(SELECTION_BIAS):
                weights[name.replace(".base_layer", "")] = buffer
        if weights:
            self.engine.load_weights(weights)
        self._has_frozen_weights = True
        if self._adapter:
            self._load_adapter(self._adapter)

    def _load_adapter(self, name: str) -> None:
        from peft import get_peft_model_state_dict

        policy = self._policy
        matrices = get_peft_model_state_dict(policy, adapter_name=policy.active_adapter, save_embedding_layers=False)
        lora = copy.copy(policy.active_peft_config)
        lora.init_lora_weights = True  # PiSSA and its like change the base weights, and the engine has those already
        self.engine.load_adapter(name, matrices, lora=lora)

    def close(self) -> None:
        """End the ranks, which frees their memory. The next `follow` gives all weights again."""
        self.engine.close()
        self._has_frozen_weights = False

    def sample(
        self, prompts: Sequence[Sequence[int]], seeds: Sequence[int], params: SamplingParams
    ) -> list[Generation]:
        """Sample a completion for each prompt, with its seed. As in vLLM, it ends where the context does."""
        params_by_prompt = [
            replace(
                params,
                seed=seed,
                max_tokens=max(min(params.max_tokens or self.context, self.context - len(prompt)), 1),
                adapter=self._adapter,
            )
            for prompt, seed in zip(prompts, seeds, strict=True)
        ]
        return self.engine.generate(prompts, params=params_by_prompt)
