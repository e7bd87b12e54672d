"""Fits the cost model's links to the timings that NVIDIA's AIConfigurator publishes for H100 SXM nodes.

They are in `h100_sxm/comm` of ai-dynamo/aiconfigurator (Apache-2.0), as Parquet; this reads them as CSV.
"""

import csv
from functools import partial
from pathlib import Path

import typer

from samesum.core.cost.constants import PUBLISHED_RECORD
from samesum.core.cost.curves import SUM, Curve, error_percent, error_summary
from samesum.core.cost.links import NCCL_ALL_REDUCE, fit_links, message
from samesum.core.errors import InputError
from samesum.core.files import numbered_lines, read_text, require_writable, write_whole
from samesum.core.records import read_record, record_text
from samesum.exits import with_exit_status
from samesum.experiments.harness.tables import write_reports

QUESTION = "How well do link curves fitted to half of the published sizes predict the other half?"
NCCL_CURVES = {"all_reduce": NCCL_ALL_REDUCE, "alltoall": "all_to_all"}

Times = dict[tuple[str, int, str], list[tuple[int, float]]]


def _read(path: Path, curves: dict[str, str]) -> tuple[Times, dict[str, str]]:
    """Return a table's 16-bit timings, and its last row, which names the version and the device.

    An engine's timings count only if they are from CUDA graphs. `curves` maps an op's name to that of its curve.
    """
    times: Times = {}
    try:
        for row in csv.DictReader(line for _, line in numbered_lines(read_text(path), path)):
            dtype = row.get("nccl_dtype") or row["allreduce_dtype"]
            op = row["op_name"]
            if dtype in ("half", "bfloat16") and not row["kernel_source"].endswith("eager"):
                size_bytes = 2 * int(row["message_size"])
                latency_us = 1000 * float(row["latency"])
                key = (curves.get(op, op), int(row["num_gpus"]), "measured")
                times.setdefault(key, []).append((size_bytes, latency_us))
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not one of AIConfigurator's tables: {error}") from None
    if min((len(dict(line)) for line in times.values()), default=0) < 2:
        raise InputError(f"{path} needs two 16-bit sizes of each collective")
    return times, row


def main(nccl: Path, vllm: Path, sglang: Path, out: Path, commit: str = "095f58a51") -> None:
    """vLLM's all-reduce stands for ours. SGLang's is not fitted: it shows how much the choice of kernel matters."""
    require_writable(out)
    if out.exists():
        read_record(out)
    nccl_times, nccl_row = _read(nccl, NCCL_CURVES)
    vllm_times, vllm_row = _read(vllm, {})
    sglang_times, sglang_row = _read(sglang, {})
    rows = fit_links(vllm_times | nccl_times)
    errors = [
        error_percent(Curve(row["latency_us"], row["per_us"], SUM).us(message(size)), us)
        for row in rows[: len(vllm_times)]
        for size, us in sglang_times.get((row["curve"], row["ranks"], row["kind"]), ())
    ]
    if not errors:
        raise InputError(f"{vllm} and {sglang} have no rank count in common")
    rows.append({"check": f"all_reduce against SGLang {sglang_row['version']}"} | error_summary(errors))
    source = f"NVIDIA AIConfigurator {commit}, vLLM {vllm_row['version']} and NCCL {nccl_row['version']}"
    about = {"question": QUESTION, "plot": None, "source": source}
    write_whole(out, record_text(PUBLISHED_RECORD, nccl_row["device"], rows, **about))
    write_reports(out)


if __name__ == "__main__":
    with_exit_status(partial(typer.run, main))
