"""Draws the README's plot from a record of `jobs`: our speed over vLLM's, for each job and model."""

from pathlib import Path

import numpy as np
import typer
from matplotlib.figure import Figure

from samesum.core.records import read_record
from samesum.experiments.benchmarks.whole_jobs import START_UP

MODEL_NAMES = {"llama8b": "Llama 3.1 8B", "qwen3moe": "Qwen3-30B-A3B"}


def speed_figure(record_path: Path) -> Figure:
    """Draw a bar for each model and job, whose height is vLLM's time over ours."""
    record = read_record(record_path)
    rows = [row for row in record["rows"] if row["case"] != START_UP]
    jobs = list(dict.fromkeys(row["case"] for row in rows))
    models = list(dict.fromkeys(row["kernel"] for row in rows))
    speeds = {(row["kernel"], row["case"]): row["peer_us"] / row["ours_us"] for row in rows}

    figure = Figure(figsize=(9, 2.6), layout="constrained")
    axes = figure.subplots()
    bar_width = 0.8 / len(models)
    for index, model in enumerate(models):
        places = np.arange(len(jobs)) + bar_width * (index - (len(models) - 1) / 2)
        bars = axes.bar(places, [speeds[model, job] for job in jobs], bar_width, label=MODEL_NAMES.get(model, model))
        axes.bar_label(bars, fmt="%.2f", fontsize="small", label_type="center", color="white")
    axes.axhline(1, color="black", linewidth=1)
    axes.set_xticks(range(len(jobs)), jobs)
    axes.set_ylabel("times vLLM's speed")
    axes.set_title(f"Against {rows[0]['peer']}, measured on one {record['provenance']['card']}", fontsize="medium")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    return figure


def main(record: Path, out: Path) -> None:
    """Draw the speeds in RECORD into the image OUT."""
    speed_figure(record).savefig(out, dpi=110)


if __name__ == "__main__":
    typer.run(main)
