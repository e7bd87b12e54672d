"""`samesum doctor`."""

import json
import time
from pathlib import Path

import pytest

from samesum.core.cards import Card, why_unsupported
from samesum.core.records import read_table
from samesum.core.settings.protocols import push_rounds
from samesum.doctor import machine, probes, run
from samesum.doctor.machine import Node, node_findings
from samesum.torch_backend import Ranks
from samesum.torch_backend.kernels.tiles import specialised_tile

TOPOLOGY = """\t\x1b[4mGPU0\tGPU1\tGPU2\tNIC0\tCPU Affinity\x1b[0m
GPU0\t X \tNV18\tSYS\tPIX\t0-47
GPU1\tNV18\t X \tSYS\tSYS\t0-47
GPU2\tSYS\tSYS\t X \tSYS\t48-95
NIC0\tPIX\tSYS\tSYS\t X
"""


def by_name(findings):
    return {finding["what"]: finding for finding in findings}


def test_it_runs_what_it_can_and_its_record_tunes_a_plan(samesum, device, borrowed_ranks):
    status, out, _ = samesum("doctor", "--device", device, "--tp", 3)
    found = by_name(read_table("doctor.json", "findings")["rows"])
    assert status == 0 and " 0 fail" in out, out
    for probe in probes.probes(3):
        cannot = device == "cpu" and probe.transport in ("symmetric", "nccl")
        assert found[probe.what]["status"] == ("skipped" if cannot else "pass")
    assert found[run.HANDOVER]["status"] == ("skipped" if device == "cpu" else "pass")
    assert "on 2 ranks" in found["all-reduce time, ours"]["detail"]

    record = json.loads(Path("doctor.json").read_text())
    for kind, expected in (("shared", "has no measured timing"), ("measured", "links of 2 ranks: doctor.json")):
        Path("doctor.json").write_text(json.dumps(record | {"rows": [row | {"kind": kind} for row in record["rows"]]}))
        assert expected in "".join(samesum("plan", "--model", "llama-3.1-8b", "--tp", 2, "--fit", "doctor.json")[1:])
    assert "no links for 4 ranks" in samesum("plan", "--model", "llama-3.1-8b", "--tp", 4, "--fit", "doctor.json").err
    assert ("protocol limits" in found) == (device == "cuda")
    model = "tiny" if device == "cpu" else "llama-3.1-8b"
    assert samesum("plan", "--model", model, "--tp", 2, "--thresholds", "doctor.json").status == 0


def test_a_wrong_order_and_a_stall_each_fail_with_a_remedy(samesum, monkeypatch, borrowed_ranks):
    class Misordered(probes.Probe):
        def on_rank(self, group):
            return probes.Probe(*self._replace(options={"order": "rank-narrow"})).on_rank(group)

    right = next(probe for probe in probes.probes(4) if probe.what == "all_reduce, gloo")
    monkeypatch.setattr(run, "probes", lambda _: [Misordered(*right._replace(what="misordered")), right])
    monkeypatch.setattr(run.Doctor, "_timed", lambda *_: [])
    status, out, _ = samesum("doctor", "--device", "cpu")
    assert "records a failure" in samesum("plan", "--fit", "doctor.json").err
    assert status == 1 and "elements differ" in out and "remedy for misordered: " in out and "1 pass, 1 fail" in out

    class Stalled(Ranks):
        def run(self, fn, **options):
            return super().run(lambda _: time.sleep(60), **options)

    with Stalled(2) as ranks:
        (visit := run.Doctor(ranks, deadline=0.5)).examine()
    [finding] = visit.findings
    assert finding["status"] == "fail" and "--timeout" in finding["remedy"]


def test_a_driver_whose_gpus_torch_cannot_use_is_a_failure(samesum, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    monkeypatch.setattr(machine, "which", lambda name: name)
    monkeypatch.setattr(run.Doctor, "examine", lambda _: None)
    status, out, _ = samesum("doctor")
    assert status == 1 and "torch finds no GPU" in out and samesum("doctor", "--device", "cpu").status == 0


def test_a_card_that_is_too_old_fails_by_name_and_nothing_runs_on_it(samesum, monkeypatch, borrowed_ranks):
    node = Node(["Tesla T4"], [], "", why_unsupported(Card("Tesla T4", 75)))
    monkeypatch.setattr(run, "describe_node", lambda _: node)
    status, out, _ = samesum("doctor", "--device", "cpu")
    assert status == 1 and "Tesla T4 (sm_75) is too old" in out and "0 pass, 1 fail" in out


def test_the_matmuls_are_large_enough_for_hoppers_kernel():
    assert all(specialised_tile(n * probes.OWN_ROWS, probes.COLUMNS, 1, size) for n in range(2, 9) for size in (1, 2))


def test_each_protocol_is_probed_alone_and_in_the_fused_norm():
    own = [probe for probe in probes.probes(2) if probe.transport == "symmetric"]
    taken = [(probe.op, push_rounds(1000, probe.tuning)) for probe in own]
    assert sorted(taken) == [(op, rounds) for op in ("all_reduce", "all_reduce_norm") for rounds in range(3)]


def test_described_nodes():
    found = by_name(node_findings(Node(["H100"] * 3, [], TOPOLOGY)))
    assert found["links"]["detail"] == "NV18 for 1 of 3 pairs, SYS for 2 of 3 pairs"
    assert found["cards"]["status"] == found["peer access"]["status"] == "pass"
    found = by_name(node_findings(Node(["H100", "A100"], [(1, 0)], "")))
    assert "CUDA_VISIBLE_DEVICES" in found["cards"]["remedy"] and found["links"]["status"] == "skipped"
    assert found["peer access"]["status"] == "fail" and "GPU 1 cannot reach GPU 0" in found["peer access"]["detail"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(("--timeout", 0), "--timeout is 0"), (("--device", "tpu"), "tpu"), (("--out", "no/doctor.json"), "cannot write")],
)
def test_bad_flags(samesum, flags, cause):
    status, _, err = samesum("doctor", *flags)
    assert status == 2 and cause in err
