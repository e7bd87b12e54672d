"""GRPO with LoRA that is exactly on-policy: one `Trainer` samples with the adapter that it trains.

python -m samesum.experiments.examples.grpo_lora --tp 2 --dp 2 --save adapter
"""

import statistics
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import typer

from samesum import Generation, LoRA, Trainer
from samesum.experiments.examples.sums import SMOLLM2, TEMPERATURE, loss_weights, problems, reward

LORA = LoRA(r=16, alpha=32)
LEARNING_RATE = 5e-4  # With PEFT on a CPU, the reward rose more slowly at 2e-4, and fell again at 1e-3.
PACK_TOKENS = 256  # A step then has several packs, for the DP replicas to share.


class Size(NamedTuple):
    """The size of a run. A step samples `group` answers of up to `tokens` tokens to each of `prompts` sums."""

    steps: int = 12
    prompts: int = 8
    group: int = 8
    tokens: int = 4
    shots: int = 0  # solved sums before each prompt, which a pack computes once


QUICK = Size(steps=2, prompts=2, group=2, tokens=2, shots=3)


class Step(NamedTuple):
    """What one training step reports: its samples' mean reward, their importance ratios, and its work."""

    reward: float
    ratios: np.ndarray  # the trainer's probability over the sampler's, for each sampled token
    computed_tokens: int


def _text(sample: Generation) -> str:
    """Return a sample's text. A preset has no tokenizer, so its token ids stand in."""
    return str(sample.token_ids) if sample.text is None else sample.text


def train(trainer: Trainer, size: Size) -> Iterator[Step]:
    """Take GRPO steps, and yield a report of each."""
    while trainer.steps < size.steps:
        texts, answers = problems(size.prompts, trainer.steps, size.shots)
        samples = trainer.generate(
            texts,
            n=size.group,
            max_tokens=size.tokens,
            temperature=TEMPERATURE,
            seed=trainer.steps,
            logprobs_mode="processed_logprobs",
        )
        rewards = [reward(_text(sample), answers[index // size.group]) for index, sample in enumerate(samples)]
        sequences = [sample.prompt_token_ids + sample.token_ids for sample in samples]
        weights = [row.tolist() for row in loss_weights(samples, rewards, size.group)]
        step = trainer.step(sequences, weights, temperature=TEMPERATURE)
        log_ratios = [
            np.subtract(logprobs[-len(sample.token_ids) :], sample.logprobs)
            for sample, logprobs in zip(samples, step.logprobs, strict=True)
        ]
        yield Step(statistics.fmean(rewards), np.exp(np.concatenate(log_ratios)), step.computed_tokens)


def checksum(trainer: Trainer) -> str:
    """Return the CRC-32 of the adapter's master weights, by which two runs can be compared."""
    total = 0
    for matrix in trainer.state_dict("masters").values():
        total = zlib.crc32(matrix.numpy().tobytes(), total)
    return f"{total:08x}"


def main(
    model: str = SMOLLM2,
    steps: int = Size().steps,
    shots: int = Size().shots,
    lr: float = LEARNING_RATE,
    tp: int = 1,
    dp: int = 1,
    save: Path | None = None,
    quick: bool = False,
) -> None:
    """Train an adapter on sums, and write it to the folder `--save`.

    `--shots` puts so many solved sums before each prompt. `--quick` takes two steps of `tiny` on the CPU.
    """
    size = QUICK if quick else Size(steps=steps, shots=shots)
    options: dict[str, Any] = {"model": "tiny", "layers": 1, "device": "cpu"} if quick else {"model": model}
    with Trainer(**options, lora=LORA, lr=lr, pack_tokens=PACK_TOKENS, share_prefixes=True, tp=tp, dp=dp) as trainer:
        for mean, ratios, computed_tokens in train(trainer, size):
            print(
                f"step {trainer.steps}: reward {mean:.3f}, {computed_tokens} tokens computed, "
                f"{(ratios == 1).sum()} of {len(ratios)} ratios are exactly 1"
            )
        print(f"the adapter's checksum is {checksum(trainer)}")
        if save:
            trainer.save(save)


if __name__ == "__main__":
    typer.run(main)
