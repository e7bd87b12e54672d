"""The engine as the `rollout_func` of TRL's `GRPOTrainer`."""

from typing import Any

from samesum import Engine


def rollouts(engine: Engine, prompts: list[str], trainer: Any) -> dict[str, Any]:
    """Sample one completion for each of this process's prompts, with the trainer's current weights.

    TRL repeats each prompt and splits the batch evenly over its processes, so the copies of a prompt may reach several
    engines. Each row is seeded by its number in the whole run. Copies then differ wherever they are sampled, and the
    samples do not depend on the number of processes.
    """
    accelerator = trainer.accelerator
    first_row = (trainer.state.global_step * accelerator.num_processes + accelerator.process_index) * len(prompts)
    engine.load_weights(trainer.model.named_parameters())
    samples = engine.generate(
        prompts,
        max_tokens=trainer.args.max_completion_length,
        temperature=trainer.temperature,
        seed=list(range(first_row, first_row + len(prompts))),
        logprobs_mode="processed_logprobs",
    )
    return {
        "prompt_ids": [sample.prompt_token_ids for sample in samples],
        "completion_ids": [sample.token_ids for sample in samples],
        "logprobs": [sample.logprobs for sample in samples],
    }
