"""Results that come from another process, and that rows take as they come."""

import os

import psutil
import pytest

from samesum import RankError
from samesum.experiments import Context, Experiment, run
from samesum.experiments.harness import workers

# It writes its process id as a result, and then stalls.
STALLING = """
import json, os, sys, time
with open(sys.argv[2], "a") as results:
    print(json.dumps(["process", os.getpid()]), file=results)
print("now stalling")
time.sleep(60)
"""


@pytest.fixture
def stalling(tmp_path, monkeypatch):
    """Start a worker that gives only the first of its two results, and return its generator and its process id."""
    (tmp_path / "stalling.py").write_text(STALLING)
    monkeypatch.setattr(workers.tempfile, "tempdir", os.fspath(tmp_path))
    results = workers.results_of("it", "stalling", {}, count=2, environment={"PYTHONPATH": os.fspath(tmp_path)})
    _, process = next(results)
    assert psutil.pid_exists(process)
    return results, process


def test_closing_the_results_ends_the_worker_and_leaves_no_file(stalling, tmp_path):
    results, process = stalling
    results.close()
    assert not psutil.pid_exists(process) and not list(tmp_path.glob("samesum-*"))


def test_a_worker_that_stalls_is_ended_and_its_output_is_kept(stalling, tmp_path, monkeypatch):
    results, process = stalling
    monkeypatch.setattr(workers, "RESULT_DEADLINE_S", 0.5)
    with pytest.raises(RankError, match=r"(?s)it gave no result for 0\.5 s.*now stalling"):
        next(results)
    [log] = tmp_path.glob("samesum-*")
    assert not psutil.pid_exists(process) and log.read_text() == "now stalling\n"


def test_a_source_runs_on_between_rows_and_is_closed_before_the_next_starts(tmp_path):
    events = []

    def row(context, case):
        def start(_finished):
            events.append(f"start {case['source']}")
            try:
                yield from {"x": 1, "y": 2}.items()
            finally:
                events.append(f"close {case['source']}")

        return {"value": context.streamed(case["source"], case["key"], start)}

    cases = [{"source": source, "key": key} for source, key in ("ax", "ay", "by", "bx", "ax")]
    rows = run(Experiment(name="streams", question="?", cases=lambda _: cases, row=row), tmp_path)
    assert [row["value"] for row in rows] == [1, 2, 2, 1, 1]
    assert events == ["start a", "close a", "start b", "close b"]
    with pytest.raises(KeyError, match="a gave no value for z"):
        row(Context(), {"source": "a", "key": "z"})
