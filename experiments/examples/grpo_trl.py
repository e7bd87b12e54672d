"""The same GRPO in TRL's `GRPOTrainer`, with the engine as its `rollout_func`. It needs `pip install trl`.

python -m samesum.experiments.examples.grpo_trl --steps 2
torchrun --nproc-per-node 2 -m samesum.experiments.examples.grpo_trl --steps 2
"""

import tempfile
from functools import partial
from typing import Any

import torch
import transformers
import typer
from datasets import Dataset
from torch import Tensor
from trl import GRPOConfig, GRPOTrainer

from samesum import Engine
from samesum.experiments.examples.grpo import checksum
from samesum.experiments.examples.sums import LEARNING_RATE, SMOLLM2, TEMPERATURE, problems, reward
from samesum.experiments.examples.trl_rollouts import rollouts
from samesum.integrations.transformers import logprobs, patch

GROUP = 4


class OnPolicyTrainer(GRPOTrainer):
    """A `GRPOTrainer` whose logprobs have the sampler's bits.

    TRL multiplies by the head and takes the softmax itself, with other roundings. This class bypasses both.
    """

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor, None]:
        with self.accelerator.autocast():
            all_logprobs = logprobs(model, input_ids, attention_mask, temperature=self.temperature)
            token_logprobs = all_logprobs[:, -logits_to_keep:]
        # Over sampled tokens, the mean of the negated logprobs estimates the entropy.
        return token_logprobs, -token_logprobs.detach(), None

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        """Print how many logprobs equal the sampler's. Training itself does not need this extra pass."""
        ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], dim=1)
        mask = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], dim=1)
        is_token = inputs["completion_mask"].bool()
        with torch.no_grad():
            trainer_logprobs = self._get_per_token_logps_and_entropies(model, ids, mask, is_token.shape[1])[0]
        equal = int((trainer_logprobs == inputs["sampling_per_token_logps"])[is_token].sum())
        print(f"step {self.state.global_step + 1}: {equal} of {int(is_token.sum())} logprobs equal the sampler's")
        return super()._compute_loss(model, inputs)


def rewards(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """Return each completion's reward. TRL passes the data set's column `answer` by its name."""
    return list(map(reward, completions, answer))


def main(model: str = SMOLLM2, steps: int = 20, tp: int = 1) -> None:
    texts, answers = problems(2 * steps, 0)
    policy = patch(transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32))
    # Under torchrun each process samples its own prompts, so each needs an engine with ranks of its own.
    with tempfile.TemporaryDirectory() as folder, Engine(model, tp=tp, dtype="bfloat16", launcher="own") as engine:
        config = GRPOConfig(
            folder,
            max_steps=steps,
            per_device_train_batch_size=2 * GROUP,
            num_generations=GROUP,
            max_completion_length=4,
            temperature=TEMPERATURE,
            learning_rate=LEARNING_RATE,
            bf16=True,
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            report_to="none",
        )
        data = Dataset.from_dict({"prompt": texts, "answer": answers})
        OnPolicyTrainer(policy, rewards, config, data, rollout_func=partial(rollouts, engine)).train()
    print(f"the weights' checksum is {checksum(policy)}")


if __name__ == "__main__":
    typer.run(main)
