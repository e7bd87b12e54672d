import json
from dataclasses import replace

import numpy as np
import pytest

from samesum import InputError
from samesum.core.cost.constants import LINK_RECORD, built_in
from samesum.core.cost.curves import ROOFLINE, SUM, Curve, Point, fit, fit_on_half
from samesum.core.cost.links import WAVE, Cluster, Links, Overlapped, fit_links
from samesum.core.cost.steps import ONE_NODE, predict
from samesum.core.cost.work import kernels_of
from samesum.core.model.kernels import Step
from samesum.core.model.presets import PRESETS
from samesum.core.settings.pass_ranges import ASYNC_TP, FUSION, NO_PASSES, SP
from samesum.core.settings.settings import Settings
from tests.commands import ROOT
from tests.costs import made_up

BIG = PRESETS["llama-3.3-70b"]
DECODE, PREFILL = Step(8, 1, 1024), Step(8, 1024, 1024)


def straight_links(ranks=4, kind="measured"):
    """5 us, and 1000 bytes a microsecond."""
    line = [(4**n, 5 + 4**n / 1000) for n in range(1, 14)]
    rows = fit_links({(op, ranks, kind): line for op in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")})
    return {"name": LINK_RECORD, "provenance": {"card": "a test"}, "rows": rows}


@pytest.mark.parametrize("power", [SUM, ROOFLINE])
def test_a_fit_finds_the_curve_in_spite_of_noise_and_an_outlier(power):
    truth, noise = Curve(3, {"bytes": 100, "flops": 5000}, power), np.random.default_rng(0).normal(1, 0.02, 49)
    works = [{"bytes": 4**a, "flops": 8**b} for a in range(1, 8) for b in range(1, 8)]
    points = [Point(0, work, truth.us(work) * factor) for work, factor in zip(works, noise, strict=True)]
    found = fit([*points, Point(0, works[0], 100)], power)
    assert found.latency_us == pytest.approx(3, rel=0.03) and found.per_us == pytest.approx(truth.per_us, rel=0.03)


def test_the_sizes_that_are_held_out_do_not_move_the_fit():
    clean = [Point(n, {"bytes": 10**n}, 2 + 10**n / 50) for n in range(1, 8)]
    first, second = (fit_on_half([p._replace(us=p.us * k ** (p.size % 2 == 0)) for p in clean], SUM) for k in (1, 2))
    assert first["per_us"] == second["per_us"] == {"bytes": 50} and first["held_out"] == 3
    assert (first["median_error_percent"], second["median_error_percent"]) == (0, 50)


def test_the_built_in_links_predict_their_held_out_sizes_within_10_percent():
    rows = json.loads((ROOT / "papers/results/published_link_fit.json").read_text())["rows"]
    curves = [row for row in rows if "curve" in row]
    assert {(row["curve"], row["ranks"]) for row in curves} == built_in().links.keys() and len(curves) == 15
    assert max(np.median(np.abs(row["samples"]["error_percent"])) for row in curves) < 10


def test_recorded_kernel_times_are_built_in():
    assert built_in().kernels.keys() == made_up().kernels.keys()


def test_a_refit_replaces_only_its_own_rank_count_and_a_shared_one_is_refused():
    refitted = made_up().updated(straight_links(), "mine")
    assert Links(refitted, 3, 3, ONE_NODE).us("all_reduce", 1e6) == pytest.approx(1005, rel=0.01)
    assert refitted.link("all_reduce", 8) == built_in().link("all_reduce", 8)
    with pytest.raises(InputError, match="mine has no measured timing"):
        made_up().updated(straight_links(kind="shared"), "mine")


@pytest.mark.parametrize(
    "damage", [{"latency_us": -1}, {"per_us": {"bytes": 1}}, {"ranks": "4"}, {"ranks": 5}, {"kind": "modelled"}]
)
def test_a_damaged_fit_is_refused(damage):
    (record := straight_links())["rows"][0] |= damage
    with pytest.raises(InputError, match=r"^mine (is damaged|has a curve)"):
        made_up().updated(record, "mine")


def test_overlap_hides_only_what_the_matmul_has_time_and_waves_for():
    links = Links(made_up().updated(straight_links(), "mine"), 4, 4, ONE_NODE)
    for op, matmul, expected in [
        ("reduce_scatter", None, 1005),
        ("reduce_scatter", Overlapped(1e5, 4 * WAVE), 5),  # the last wave is the rank's own rows
        ("all_gather", Overlapped(1e5, 4 * WAVE), 5 + 1000 * 20 / 132),
        ("reduce_scatter", Overlapped(1e5, 2 * WAVE), 5 + 1000 / 3),
        ("reduce_scatter", Overlapped(1e5, WAVE), 1005),
        ("reduce_scatter", Overlapped(400, 4 * WAVE), 1005 - 300),
    ]:
        assert links.exposed_us(op, 1e6, matmul) == pytest.approx(expected, rel=0.02)


def test_across_nodes_the_stated_network_bounds_a_collective():
    links = Links(made_up(), 16, 16, Cluster(gbps=8, latency_us=10))  # 1000 bytes a microsecond
    assert links.us("all_reduce", 1e8) == 2 * (10 + 1e8 / 2 / 1000)
    assert links.library_all_reduce_us(1e8) < links.us("all_reduce", 1e8) / 4


def test_tp_within_a_node_keeps_its_links_when_dp_crosses_nodes():
    alone, wide = (predict(BIG, Settings(tp=8, dp=dp), PREFILL, made_up()) for dp in (1, 4))
    assert alone == wide and ASYNC_TP in wide.passes


def test_a_step_on_one_rank_is_the_sum_of_its_kernels():
    time = {name: made_up().us(kernel) for name, kernel in kernels_of(BIG, BIG.blocks[0], Settings(), PREFILL).items()}
    head = time.pop("logits") + time.pop("softmax")
    expected = BIG.layers * (sum(time.values()) + time["norm"]) + time["norm"] + head
    assert predict(BIG, Settings(), PREFILL, made_up())[:2] == (pytest.approx(expected), 0)


def test_the_matmuls_work_is_two_flops_a_weight_and_token():
    kernels = kernels_of(BIG, BIG.blocks[0], Settings(tp=4), Step(1, 10, 10))
    flops = sum(kernels[name].work["flops"] for name in ("qkv", "out", "gate-up", "down"))
    assert flops == 2 * 10 * 8192 * (10240 + 8192 + 3 * 28672) / 4


def test_async_tp_and_a_split_pay_in_a_long_prefill_and_cost_in_decode():
    plain = Settings(tp=4, passes=NO_PASSES)
    split = replace(plain, enable_dbo=True, dbo_decode_token_threshold=2)
    for step, pays in ((DECODE, False), (PREFILL, True)):
        base = predict(BIG, plain, step, made_up()).us
        assert (predict(BIG, plain, step, made_up(), passes=(SP, ASYNC_TP)).us < base) == pays
        assert (predict(BIG, split, step, made_up()).us < base) == pays


def test_a_step_is_padded_and_gets_its_passes_as_in_the_engine():
    five, eight, long = (predict(BIG, Settings(tp=4), step, made_up()) for step in (Step(5, 1, 1024), DECODE, PREFILL))
    assert five == eight and eight.passes == (FUSION,) and long.passes == (SP, ASYNC_TP)
    assert predict(BIG, Settings(tp=4, enforce_eager=True), Step(5, 1, 1024), made_up()).us < five.us
