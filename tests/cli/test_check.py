import json

import pytest

from samesum import Order
from samesum.check import run
from samesum.core.numerics.fp8 import SCHEMES
from samesum.core.settings import Settings
from samesum.torch_backend.passes import dispatch
from samesum.torch_backend.passes.graphs import PassReport
from tests.checkpoints import save_small


def test_the_main_job(samesum, device):
    status, out, _ = samesum("check", "--device", device, "--json")
    rows = json.loads(out)["rows"]
    assert status == 0
    assert {(row["status"], row["comparison"], row["differing"]) for row in rows} == {("pass", "bits", 0)}
    *invariant, by_size = rows
    assert {row["tp"] for row in invariant} == {1, 2, 3, 4, 8}
    assert {(row["batch"], row["phase"]) for row in invariant} == {
        ("together", "prefill"),
        ("alone", "prefill"),
        ("together", "decode"),
        ("cut", "prefill"),
    }
    assert {row["passes"] for row in rows} == {"", "sp", "sp+async-tp", "fusion", "sp+fusion", "sp+async-tp+fusion"}
    assert {row["transport"] for row in rows} == ({"gloo"} if device == "cpu" else {"symmetric", "nccl", "gloo"})
    assert min(row["compared"] for row in invariant) > 100_000
    assert by_size["expected_to_differ"] and by_size["changed_with_batch"]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_other_dtypes_on_the_gpu(samesum, dtype):
    status, out, _ = samesum("check", "--device", "cuda", "--dtype", dtype, "--tp", "3", "--transport", "symmetric")
    assert (status, out.count("same bits")) == (0, 8)


def test_a_wrong_order_fails_and_so_does_a_by_size_row_that_does_not_differ(samesum, monkeypatch, tmp_path):
    class Wrong(run.TorchRunner):
        def __init__(self, checkpoint, settings, *rest):
            if settings.in_leaves:
                Settings.reduction = Order("rank")  # in the rank's process only
            super().__init__(checkpoint, settings, *rest)

    monkeypatch.setattr(run, "TorchRunner", Wrong)
    monkeypatch.setattr(run, "Order", lambda *_, **__: Order("rank"))
    status, out, _ = samesum("check", "--device", "cpu", "--tp", "4", "--model", save_small(tmp_path), "--layers", 1)
    assert status == 1
    assert "FAIL: TP 4, together, prefill, pairwise-narrow: against JAX: hidden states, the first is at" in out
    assert "expected to change with the batch, and did not" in out
    assert "0 rows agree with JAX, 9 fail" in out


def test_a_pass_that_rewrites_nothing_fails_its_row(samesum, monkeypatch, tmp_path):
    class Idle(run.TorchRunner):
        def __init__(self, *arguments):
            dispatch.norm_fusion = lambda _: PassReport("fusion")  # in the rank's process only
            super().__init__(*arguments)

    monkeypatch.setattr(run, "TorchRunner", Idle)
    status, out, _ = samesum("check", "--device", "cpu", "--tp", "2", "--model", save_small(tmp_path), "--layers", 1)
    assert (status, out.count("the pass fusion rewrote nothing")) == (1, 3)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_fp8_with_the_passes_on_and_off(samesum, scheme, tmp_path):
    model = save_small(tmp_path, num_hidden_layers=1)
    status, out, _ = samesum("check", "--device", "cpu", "--tp", "4", "--model", model, "--quantization", scheme)
    assert (status, out.count("same bits")) == (0, 8)
    assert f"bfloat16 and {scheme}" in out
