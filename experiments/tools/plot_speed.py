"""Draws the README's plot from records of `jobs`: our speed over vLLM's, for each job and model."""

from pathlib import Path

import numpy as np
import typer
from matplotlib.figure import Figure

from samesum.core.records import read_record
from samesum.experiments.benchmarks.whole_jobs.catalog import START_UP

MODEL_NAMES = {
    "llama8b": "Llama 3.1 8B",
    "llama8b-fp8": "Llama 3.1 8B, FP8",
    "qwen3moe": "Qwen3-30B-A3B",
    "qwen3-1.7b": "Qwen3-1.7B",
    "gemma3-4b": "Gemma 3 4B",
    "deepseek-v2-lite": "DeepSeek-V2-Lite",
}


def speed_figure(*record_paths: Path) -> Figure:
    """Draw a bar for each model and job, whose height is vLLM's time over ours. A model may lack some jobs."""
    records = [read_record(path) for path in record_paths]
    rows = [row for record in records for row in record["rows"] if row["case"] != START_UP]
    cards = " or ".join(dict.fromkeys(record["provenance"]["card"] for record in records))
    jobs = list(dict.fromkeys(row["case"] for row in rows))
    models = list(dict.fromkeys(row["kernel"] for row in rows))
    speeds = {(row["kernel"], row["case"]): row["peer_us"] / row["ours_us"] for row in rows}

    figure = Figure(figsize=(9, 2.6), layout="constrained")
    axes = figure.subplots()
    bar_width = 0.8 / len(models)
    for index, model in enumerate(models):
        places = np.arange(len(jobs)) + bar_width * (index - (len(models) - 1) / 2)
        heights = [speeds.get((model, job), np.nan) for job in jobs]
        bars = axes.bar(places, heights, bar_width, label=MODEL_NAMES.get(model, model))
        axes.bar_label(bars, fmt="%.2f", fontsize="small", label_type="center", color="white")
    axes.axhline(1, color="black", linewidth=1)
    axes.set_xticks(range(len(jobs)), jobs)
    axes.set_ylabel("times vLLM's speed")
    axes.set_title(f"Against {rows[0]['peer']}, measured on one {cards}", fontsize="medium")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    return figure


def main(records: list[Path], out: Path) -> None:
    """Draw the speeds in RECORDS into the image OUT."""
    speed_figure(*records).savefig(out, dpi=110)


if __name__ == "__main__":
    typer.run(main)
