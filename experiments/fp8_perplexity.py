"""A checkpoint's perplexity under each FP8 scheme, on the CPU. A language model wrote the texts for this project.

python -m samesum.experiments.fp8_perplexity HuggingFaceTB/SmolLM2-135M-Instruct papers/results/fp8_perplexity.json
"""

import math
import statistics
from pathlib import Path
from typing import Any

import typer

from samesum import Engine
from samesum.core.files import require_writable, write_whole
from samesum.core.numerics.fp8 import SCHEMES, TENSOR
from samesum.core.serving.prompts import read_prompts
from samesum.experiments.records import record_text

TEXTS = Path(__file__).with_name("texts")


def perplexity_row(model: str, scheme: str | None) -> dict[str, Any]:
    options = {"quantization": scheme, "calibration_prompts": TEXTS / "calibration.txt" if scheme == TENSOR else None}
    # Small steps stay in the CPU's cache.
    with Engine(model, device="cpu", dtype="bfloat16", max_num_batched_tokens=256, **options) as engine:
        logprobs = [x for score in engine.score(read_prompts(TEXTS / "evaluation.txt")) for x in score.logprobs]
    return {
        "weights": scheme or "bfloat16",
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
