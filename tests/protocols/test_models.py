"""Spin goes through every run of each protocol's model. Without any one of its safeguards, it finds a fault."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.protocols
FOLDER = Path(__file__).parent
WRONG_READ, DEADLOCK = "assertion violated", "invalid end state"
# By model and safeguard, what goes wrong without it.
FAULTS = {
    "push": {"SECOND_INBOX": DEADLOCK, "EPOCH_IN_THE_WORD": WRONG_READ, "BLOCK_BARRIER": DEADLOCK},
    "staged": {
        **{f"BARRIER_{when}_THE_{what}": WRONG_READ for when in ("BEFORE", "AFTER") for what in ("SUM", "GATHER")},
        "RELEASE": WRONG_READ,
        "ACQUIRE": WRONG_READ,
        "WRAPPING_COMPARISON": WRONG_READ,
        "ROOM_FOR_A_PEER_AHEAD": DEADLOCK,
    },
    "dispatch": dict.fromkeys(
        ("SECOND_HALF", "COUNT_OF_THE_BLOCKS", "RELEASE_ON_ARRIVAL", "WAIT_FOR_THE_PEERS", "ACQUIRE"), WRONG_READ
    ),
    "scatter": dict.fromkeys(("BARRIER_BEFORE_THE_ROWS", "BARRIER_AFTER_THE_ROWS", "RELEASE", "ACQUIRE"), WRONG_READ),
    "arrivals": dict.fromkeys(("GRID_BARRIER", "CLEARING", "WAIT_FOR_A_PIECE", "RELEASE", "ACQUIRE"), WRONG_READ),
    "forks": {"ROOM_FOR_BOTH": DEADLOCK},
}


def search(folder, model, *definitions, optimise=False):
    shutil.copytree(FOLDER, folder, dirs_exist_ok=True)
    for command in (
        ["spin", *(f"-D{x}" for x in definitions), "-a", f"{model}.pml"],
        ["gcc", "-w", f"-O{int(optimise)}", "-DSAFETY", "-DCOLLAPSE", "-DVECTORSZ=2048", "-o", "pan", "pan.c"],
    ):
        subprocess.run(command, cwd=folder, check=True)
    return subprocess.run(["./pan", "-n"], cwd=folder, capture_output=True, text=True, timeout=100).stdout


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("model", FAULTS)
def test_no_run_deadlocks_or_reads_a_wrong_value(tmp_path, model, ranks):
    report = search(tmp_path, model, f"RANKS={ranks}", optimise=ranks > 2)
    assert "errors: 0" in report and not re.search("too small|not completed", report), report


@pytest.mark.parametrize(("model", "safeguard"), [(model, name) for model, names in FAULTS.items() for name in names])
def test_each_safeguard_is_needed(tmp_path, model, safeguard):
    assert f"pan:1: {FAULTS[model][safeguard]}" in search(tmp_path, model, "RANKS=2", f"NO_{safeguard}")
