"""GRPO that is exactly on-policy: the engine samples, and a patched model of transformers trains with torch's AdamW.

python -m samesum.experiments.examples.grpo --steps 20 --tp 2
"""

import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers
import typer
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from samesum import Engine, Generation
from samesum.experiments.examples.sums import LEARNING_RATE, SMOLLM2, TEMPERATURE, advantages, problems, reward
from samesum.integrations.transformers import logprobs, patch

CLIP = 0.2


class Step(NamedTuple):
    """What one training step reports: its samples' mean reward, and their importance ratios."""

    reward: float
    ratios: Tensor  # the trainer's probability over the sampler's, for each sampled token


def sampled_logprobs(model: Any, samples: list[Generation]) -> list[Tensor]:
    """Return the trainer's logprobs of each sample's new tokens."""
    rows = [torch.tensor(sample.prompt_token_ids + sample.token_ids) for sample in samples]
    ids = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left").to(model.device)
    with torch.autocast(model.device.type, torch.bfloat16):
        all_logprobs = logprobs(model, ids, ids >= 0, temperature=TEMPERATURE)
    return [row[-len(sample.token_ids) :] for row, sample in zip(all_logprobs, samples, strict=True)]


def train(
    model: Any, engine: Engine, steps: int, prompts: int, group: int, tokens: int, lr: float, shots: int = 0
) -> Iterator[Step]:
    """Take GRPO steps, and yield a report of each.

    `model` holds the fp32 master weights, which the engine rounds as autocast does.
    """
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    for step in range(steps):
        texts, answers = problems(prompts, step, shots)
        samples = engine.generate(
            texts, n=group, max_tokens=tokens, temperature=TEMPERATURE, seed=step, logprobs_mode="processed_logprobs"
        )
        rewards = [reward(sample.text or "", answers[index // group]) for index, sample in enumerate(samples)]
        lengths = [len(sample.token_ids) for sample in samples]
        token_advantages = torch.tensor(advantages(rewards, group).repeat(lengths)).float()
        sampler_logprobs = torch.tensor([logprob for sample in samples for logprob in sample.logprobs])
        trainer_logprobs = torch.cat(sampled_logprobs(model, samples)).cpu()
        ratios = (trainer_logprobs - sampler_logprobs).exp()
        loss = -torch.minimum(ratios * token_advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * token_advantages).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        engine.load_weights(model.named_parameters())
        yield Step(sum(rewards) / len(rewards), ratios.detach())


def checksum(model: torch.nn.Module) -> str:
    """Return the CRC-32 of all parameters, by which two runs can be compared."""
    total = 0
    for parameter in model.parameters():
        total = zlib.crc32(parameter.detach().cpu().numpy().data, total)
    return f"{total:08x}"


def main(
    model: str = SMOLLM2,
    steps: int = 20,
    prompts: int = 4,
    group: int = 4,
    tokens: int = 4,
    shots: int = 0,
    lr: float = LEARNING_RATE,
    tp: int = 1,
    device: str = "cuda" if torch.cuda.is_available() else "cpu",
) -> None:
    """Each step samples `--group` answers of up to `--tokens` tokens to each of `--prompts` sums.

    `--shots` puts so many solved sums before each prompt. The patched model computes them once for all samples.
    """
    policy = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).to(device)
    patch(policy, share_prefixes=True)
    with Engine(model, tp=tp, dtype="bfloat16", device=device) as engine:
        reports = train(policy, engine, steps, prompts, group, tokens, lr, shots)
        for number, (mean, ratios) in enumerate(reports, 1):
            print(f"step {number}: reward {mean:.3f}, {int((ratios == 1).sum())} of {len(ratios)} ratios are exactly 1")
    print(f"the weights' checksum is {checksum(policy)}")


if __name__ == "__main__":
    typer.run(main)
