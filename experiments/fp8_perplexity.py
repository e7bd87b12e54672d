"""A checkpoint's perplexity under each FP8 scheme, on the CPU. A language model wrote the texts for this project.

python -m samesum.experiments.fp8_perplexity HuggingFaceTB/SmolLM2-135M-Instruct papers/results/fp8_perplexity.json
"""

import math
import statistics
from pathlib import Path
from typing import Any

import typer

from samesum.backends import calibrate, run_requests
from samesum.core.files import require_writable, write_whole
from samesum.core.model.checkpoint import Checkpoint, open_checkpoint
from samesum.core.numerics.fp8 import SCHEMES
from samesum.core.serving.prompts import Tokenizer, read_prompts
from samesum.core.serving.scheduler import Request
from samesum.core.settings import Settings
from samesum.experiments.records import record_text

TEXTS = Path(__file__).with_name("texts")
SETTINGS = Settings(max_num_batched_tokens=256)  # small steps stay in the cache


def _prompts(checkpoint: Checkpoint, name: str) -> list[tuple[int, ...]]:
    return list(Tokenizer(checkpoint).encode(read_prompts(TEXTS / f"{name}.txt")))


def perplexity_row(model: str, scheme: str | None) -> dict[str, Any]:
    checkpoint = open_checkpoint(model, quantization=scheme)
    if checkpoint.needs_calibration:
        checkpoint = calibrate("torch", checkpoint, SETTINGS, _prompts(checkpoint, "calibration"))
    results = run_requests("torch", checkpoint, SETTINGS, list(map(Request, _prompts(checkpoint, "evaluation"))))
    logprobs = [logprob for result in results for logprob in result.logprobs]
    return {
        "weights": scheme or SETTINGS.dtype,
        "tokens": len(logprobs),
        "perplexity": math.exp(-statistics.fmean(logprobs)),
    }


def main(model: str, out: Path) -> None:
    require_writable(out)
    rows = []
    for scheme in (None, *SCHEMES):
        rows.append(row := perplexity_row(model, scheme))
        row["over_bfloat16"] = row["perplexity"] / rows[0]["perplexity"]
        print("{weights}: {perplexity:.3f} on {tokens} tokens, {over_bfloat16:.4f} of bfloat16's".format(**row))
    write_whole(out, record_text("fp8_perplexity", "CPU", rows, model=model))


if __name__ == "__main__":
    typer.run(main)
