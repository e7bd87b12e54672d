"""The handover that `check` and `doctor` try can fail. On a CPU the buckets travel as bytes."""

from types import SimpleNamespace

import pytest
import torch

from samesum.backends.on_ranks import OnRanks
from samesum.check import handover as handover_check
from samesum.check import run as check_run
from samesum.core.settings.settings import Settings
from samesum.doctor import run as doctor_run
from samesum.torch_backend import Ranks
from samesum.torch_backend.runtime import handover

pytestmark = pytest.mark.usefixtures("borrowed_ranks")


@pytest.fixture(autouse=True)
def _a_cpu_stands_in(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(OnRanks, "takes_directly", lambda _, x: isinstance(x, torch.Tensor))
        monkeypatch.setattr(handover, "SharedBytes", lambda n, _: SimpleNamespace(tensor=torch.zeros(n).byte()))
        for module in (check_run, doctor_run):
            monkeypatch.setattr(module, "why_no_handover", lambda *_: "")


def test_it_passes_and_fails_once_a_tensor_is_lost(device, monkeypatch):
    row = check_run._handover_row(Settings(device=device), 2)
    assert (row.status, row.tp, row.compared, row.differing) == ("pass", 2, 16, 0), row.reason

    send = handover._send

    def losing_a_tensor(pieces, source, *arguments):
        send(pieces, lambda name: torch.zeros_like(source(name)) if "k_proj" in name else source(name), *arguments)

    monkeypatch.setattr(handover, "_send", losing_a_tensor)
    row = check_run._handover_row(Settings(device=device), 2)
    assert row.status == "fail" and row.differing and "against the same weights from a file" in row.reason


@pytest.mark.parametrize("device", ["cpu"])
def test_a_librarys_error_is_a_finding_with_a_remedy(device, monkeypatch):
    monkeypatch.setattr(handover, "SharedBytes", lambda *_: SimpleNamespace().reserved)
    doctor = doctor_run.Doctor(Ranks(2), deadline=60)
    doctor._hand_over()
    [finding] = doctor.findings
    assert finding["status"] == "fail" and "no attribute 'reserved'" in finding["detail"]
    assert "on the CPU" in finding["remedy"]


@pytest.mark.parametrize("device", ["cpu"])
def test_it_is_not_tried_where_nothing_would_be_handed_over(device, monkeypatch):
    assert handover_check.why_no_handover("cpu", None) == "needs a GPU"
    assert not handover_check.why_no_handover("cuda", None)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "the ranks themselves" in handover_check.why_no_handover("cuda", "external")
