"""`samesum check`."""

from dataclasses import asdict, replace
from typing import Annotated

import typer

from samesum.backends import calibrate
from samesum.check.rows import Report, Row
from samesum.check.schedules import random_prompts
from samesum.cli.flags import Json, with_options
from samesum.cli.help import GROUPS
from samesum.cli.tables import print_table
from samesum.core.launchers import is_first_process
from samesum.core.numerics.constants import LEAVES
from samesum.core.records import record_text
from samesum.core.scheduling.memory import model_bytes, require_host_memory
from samesum.core.settings.pass_ranges import Passes
from samesum.core.text.tokenizer import Tokenizer
from samesum.options import Options, whole_numbers


def _result(row: Row) -> str:
    """Return the words in a row's last column."""
    if row.status != "pass":
        return "FAIL" if row.status == "fail" else "skipped"
    if row.expected_to_differ:
        return f"differs by {'DP' if row.phase == 'train' else 'batch'}, as expected"
    if row.comparison == "bits":
        return "same bits"
    return f"within bound: error {row.error:.1e}, JAX's {row.reference_error:.1e}"


def _print(title: str, report: Report) -> None:
    """Print the rows as a table, then the reasons for failures and skips, the notes and the totals."""
    has_cross_counts = any(row.cross_compared for row in report.rows)
    lines = []
    for row in report.rows:
        switched_on = "+".join(filter(None, (row.passes, row.features))) or "-"
        configuration = (row.tp, row.dp, row.batch, row.phase, row.transport, row.order, switched_on)
        counts = [row.compared, row.differing]
        if has_cross_counts:
            counts += [row.cross_compared, row.cross_differing]
        lines.append((*configuration, *counts, f"{row.seconds:.2f}", _result(row)))
    print(title)
    cross_titles = ("cross-compared", "differ") if has_cross_counts else ()
    figures = ("compared", "differ", *cross_titles, "seconds")
    print_table(("TP", "DP", "batch", "phase", "transport", "order", "with"), figures, lines, last="result")
    for row in report.rows:
        if row.reason:
            print(f"{_result(row)}: TP {row.tp}, {row.batch}, {row.phase}, {row.order}: {row.reason}")
    for note in report.notes:
        print(note)
    statuses = [row.status for row in report.rows]
    counts_text = f"{statuses.count('pass')} rows pass, {statuses.count('fail')} fail"
    print(f"{counts_text}, {statuses.count('skipped')} skipped. Times are {report.timing} and include any compilation.")


@with_options(without=("tp", "backend", "thresholds", *GROUPS["Batching"], *GROUPS["Adapters"]))
def check(
    options: Options,
    tp: Annotated[
        list[str] | None, typer.Option("--tp", "--tensor-parallel-size", help="TP sizes.", show_default="1,2,3,4,8")
    ] = None,
    reference_prompts: Annotated[
        int | None, typer.Option(min=1, help="How many of the 24 prompts JAX computes.", show_default="by model size")
    ] = None,
    training: Annotated[bool, typer.Option(help="Also train for two steps on each layout.")] = True,
    as_json: Json = False,
) -> None:
    """Run the PyTorch path in each schedule and compare its bits with JAX's. Exits 1 on a mismatch."""
    sizes = whole_numbers("--tp", tp)
    largest_default_tp = max(LEAVES // max(options.dp, 1), 1)
    checkpoint, settings = replace(options, tp=max(sizes, default=largest_default_tp)).resolve()
    copies = 2 if settings.device == "cpu" else 1  # JAX's, and the ranks'
    require_host_memory(copies * model_bytes(checkpoint.spec, settings.dtype, 0))

    one_rank = replace(settings.plain(), tp=1, passes=Passes(), invariance="full", order=None)
    if checkpoint.needs_calibration and not options.calibration_prompts:
        checkpoint = calibrate("torch", checkpoint, one_rank, random_prompts(checkpoint.spec, checkpoint.seed))
    elif prompts := options.calibration(checkpoint, Tokenizer(checkpoint)):
        checkpoint = calibrate("torch", checkpoint, one_rank, prompts)

    from samesum.check.run import run_check

    report = run_check(checkpoint, settings, sizes, reference_prompts, trains=training)
    if is_first_process() and as_json:
        context = {
            "model": checkpoint.name,
            "layers": checkpoint.spec.layers,
            "dtype": settings.dtype,
            "quantization": checkpoint.spec.quantization,
            "invariance": settings.invariance,
            "bits_version": settings.bits_version,
            "arithmetic": report.arithmetic,
            "seed": checkpoint.seed,
            "timing": report.timing,
            "notes": report.notes,
        }
        print(record_text("check", report.device_name, [asdict(row) for row in report.rows], **context), end="")
    elif is_first_process():
        dtypes = " and ".join(filter(None, (settings.dtype, checkpoint.spec.quantization)))
        title = f"{checkpoint.name}, {dtypes}, invariance {settings.invariance}, on {report.device_name}"
        _print(f"{title}, against JAX {report.arithmetic}", report)
    raise typer.Exit(0 if report.passed else 1)
