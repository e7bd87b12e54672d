"""`samesum doctor`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from samesum.cli.flags import Json
from samesum.cli.tables import print_table
from samesum.core.errors import InputError
from samesum.core.files import require_writable, write_whole
from samesum.core.launchers import existing_ranks, is_first_process, take_for_command
from samesum.core.records import DOCTOR, record_text
from samesum.core.settings.settings import MAX_SYMMETRIC_RANKS
from samesum.doctor.findings import Finding
from samesum.options import Launcher, default_device

SHARED_RANKS = 4  # on one device. Two ranks would hide a wrong order.


def _print_findings(findings: list[Finding]) -> None:
    """Print the findings as a table, and below it the remedy for each failure."""
    lines = []
    for finding in findings:
        status = "FAIL" if "remedy" in finding else finding["status"]
        lines.append((finding["what"], status, finding["detail"]))
    print_table(("what", "status", "detail"), (), lines)
    for finding in findings:
        if "remedy" in finding:
            print(f"remedy for {finding['what']}: {finding['remedy']}")


def doctor(
    world_size: Annotated[
        int | None, Option("--world-size", "--tp", min=2, help="Ranks.", show_default="one for each GPU, or 4")
    ] = None,
    device: Annotated[str | None, Option(help="cpu or cuda.", show_default="cuda if there is a GPU")] = None,
    timeout: Annotated[float, Option(help="Seconds for each step.")] = 120.0,
    out: Annotated[Path, Option(help="The record, which plan --fit and --thresholds take.")] = Path("doctor.json"),
    launcher: Launcher = None,
    as_json: Json = False,
) -> None:
    """Describe this node, check each protocol and fused op on it, and time its links. Exits 1 on a failure."""
    if not timeout > 0:
        raise InputError(f"--timeout is {timeout}; use a positive number of seconds")
    require_writable(out)
    take_for_command(launcher)
    from samesum.doctor.machine import unseen_gpus
    from samesum.doctor.run import Doctor, peer_timeout
    from samesum.torch_backend import Ranks
    from samesum.torch_backend.ranks.joining import count_gpus

    device_was_named = bool(device)
    device = device or default_device()
    gpus = min(count_gpus(), MAX_SYMMETRIC_RANKS) if device == "cuda" else 0
    default_size = gpus if gpus > 1 else SHARED_RANKS
    size = world_size or existing_ranks(launcher) or default_size
    if size < 2:
        raise InputError("doctor needs at least 2 ranks, and the launcher started 1")
    with Ranks(size, device=device, timeout=peer_timeout(timeout), launcher=launcher) as ranks:
        examination = Doctor(ranks, timeout)
        examination.examine()
    if device == "cpu" and not device_was_named:
        examination.findings += unseen_gpus()
    counts = Counter(finding["status"] for finding in examination.findings)
    if is_first_process():
        text = record_text(DOCTOR, examination.card, examination.rows())
        if as_json:
            print(text, end="")
        else:
            _print_findings(examination.findings)
        write_whole(out, text)
        if not as_json:
            print(f"{counts['pass']} pass, {counts['fail']} fail, {counts['skipped']} skipped. The record is {out}.")
    raise Exit(1 if counts["fail"] else 0)
