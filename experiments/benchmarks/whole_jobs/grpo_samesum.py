"""The worker that times GRPO steps on our trainer."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from samesum import LoRA, Trainer
from samesum.experiments.benchmarks.whole_jobs import grpo
from samesum.experiments.examples.sums import loss_weights
from samesum.experiments.harness.workers import Result, serve

PACK_TOKENS = 9216  # three whole groups of `rollouts`, each with its prompt once


def _wait_until_ready(trainer: Trainer) -> None:
    """Sample one token, which waits for the rank's GPU to finish loading or updating the weights."""
    trainer.generate([[1]], max_tokens=1)


def time_steps(
    *,
    folder: str,
    device: str,
    seed: int,
    small: bool,
    job: str,
    share_prefixes: bool,
    lora_rank: int | None = None,
    **engine_options: Any,
) -> Iterator[Result]:
    """Take GRPO steps with the model in `folder`, and yield one report of them all.

    With `lora_rank` they train an adapter on every projection, and not the whole model.
    """
    sizes = grpo.Sizes.of(job, small=small)
    prompts_by_step = grpo.prompt_texts(Path(folder), sizes, seed)
    settings: dict[str, Any] = {
        "lr": grpo.LEARNING_RATE,
        "betas": grpo.BETAS,
        "eps": grpo.EPS,
        "weight_decay": 0.0,
        "max_grad_norm": grpo.MAX_GRAD_NORM,
        "pack_tokens": PACK_TOKENS,
        "share_prefixes": share_prefixes,
        **engine_options,
    }
    lora = LoRA(r=lora_rank) if lora_rank else None
    grad_norms = []
    with Trainer(folder, lora=lora, device=device, seed=seed, save_on_error=False, **settings) as trainer:
        _wait_until_ready(trainer)
        clock = grpo.StepClock(sizes)
        for prompts in prompts_by_step:
            samples = trainer.generate(
                prompts, n=sizes.group, max_tokens=sizes.new_tokens, temperature=1.0, ignore_eos=True
            )
            clock.end_rollouts([sample.token_ids for sample in samples])
            rewards = [grpo.reward(sample.token_ids) for sample in samples]
            sequences = [sample.prompt_token_ids + sample.token_ids for sample in samples]
            weights = [row.tolist() for row in loss_weights(samples, rewards, sizes.group)]
            step = trainer.step(sequences, weights)
            _wait_until_ready(trainer)
            clock.end_step(sum(map(len, sequences)))
            grad_norms.append(step.grad_norm)
            for sample, logprobs in zip(samples, step.logprobs, strict=True):
                if logprobs[-sizes.new_tokens :] != sample.logprobs:
                    raise RuntimeError("the trainer's logprobs differ from the sampler's")
            clock.restart()
    yield grpo.STEPS, clock.report(grad_norms=grad_norms, settings=settings)


if __name__ == "__main__":
    serve(time_steps)
