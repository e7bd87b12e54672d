"""`samesum plan`."""

import json
from dataclasses import replace
from itertools import groupby
from typing import Any

from samesum.cli.flags import Json, with_options
from samesum.cli.tables import print_table
from samesum.core.serving.plan import make_plan
from samesum.options import Options

PARTS = {
    "heads": "heads",
    "kv_heads": "KV heads",
    "mlp_columns": "MLP columns",
    "experts": "experts",
    "vocabulary": "vocabulary",
}


def _span(start: int, stop: int) -> str:
    return "-" if start == stop else str(start) if stop == start + 1 else f"{start}-{stop - 1}"


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def _print(plan: dict[str, Any]) -> None:
    parts = {name: title for name, title in PARTS.items() if any(row[name][1] for row in plan["ranks"])}
    print_table(
        ["rank", "replica", *parts.values()],
        ["weights", "KV a token", f"KV of {plan['kv_cache_tokens']} tokens"],
        [
            [row["rank"], row["replica"], *(_span(*row[name]) for name in parts)]
            + [_size(row[name]) for name in ("weight_bytes", "kv_bytes_per_token", "kv_cache_bytes")]
            for row in plan["ranks"]
        ],
    )
    print()
    print_table(
        ["tokens in a step", "passes"],
        ["most padded rows", "bytes that a rank sends"],
        [
            [
                _span(row["first"], row["last"] + 1),
                "+".join(row["passes"]) or "-",
                row["most_padded_rows"],
                f"{_size(row['wire_bytes_at_first'])} to {_size(row['wire_bytes_at_last'])}",
            ]
            for row in plan["token_ranges"]
        ],
    )
    print()
    rows = []
    for (padding, split), alike in groupby(plan["graphs"], lambda row: (row["most_padded_rows"], row["split"])):
        first, *_, last = list(alike) * 2
        sizes = f"{first['size']} to {last['size']} by {padding + 1}" if last is not first else first["size"]
        rows.append([sizes, "yes" if split else "no", padding, f"{padding / first['size']:.0%}"])
    print_table(["graph sizes", "split"], ["most padded rows", "most padded share"], rows) if rows else print(
        "no graphs"
    )


@with_options(without=("backend", "device", "load_format", "calibration_prompts", "seed", "timeout", "transport"))
def plan(options: Options, as_json: Json = False) -> None:
    """Print shards, memory, token ranges, graph sizes and bytes on the wire. Needs only a config."""
    checkpoint, settings = replace(options, device="cuda", load_format="dummy").resolve()
    made = make_plan(checkpoint.config, settings)
    if as_json:
        print(json.dumps({"model": checkpoint.name, "dtype": settings.dtype} | made))
        return
    dtypes = " and ".join(filter(None, (settings.dtype, checkpoint.config.quantization)))
    layout = f"invariance {settings.invariance}, TP {settings.tp} x DP {settings.dp}"
    print(f"{checkpoint.name}, {checkpoint.config.layers} layers, {dtypes}, {layout}\n")
    _print(made)
