"""The experiments that feed the cost model and the thresholds file, and those that it feeds."""

import json
from functools import partial

import pytest
import torch

from samesum import InputError
from samesum.core.cost.constants import KERNEL_RECORD, LINK_RECORD, Constants, built_in
from samesum.core.cost.steps import predict
from samesum.core.cost.work import kernels_of
from samesum.core.records import read_record
from samesum.experiments import Context
from samesum.experiments.communication import collectives, cost_model, published_overlap, thresholds
from samesum.experiments.performance import step_kernels
from samesum.experiments.tools import fit_links
from tests.commands import ROOT
from tests.costs import made_up

QUICK, GPU = Context(quick=True), Context(device="cuda")


def test_a_wrong_sum_is_never_timed(cpu_ranks):
    def planted(group):
        group.all_reduce = lambda x: x
        try:
            collectives.timed(group, QUICK, collectives.cases(QUICK)[0])
        except AssertionError as error:
            return str(error)
        finally:
            del group.all_reduce

    assert cpu_ranks.run(planted, world_size=2)[0].startswith("a wrong result")


def test_the_expected_all_to_all_is_what_the_library_gives(cpu_ranks):
    def agrees(group):
        x, expected = collectives._input_and_result(group, "all_to_all", 64, 0)
        return torch.equal(collectives._nccl(group, {"op": "all_to_all", "implementation": "NCCL"}, x)(), expected)

    assert cpu_ranks.run(agrees, world_size=4) == [True] * 4


def test_pytorchs_kernels_are_kept_from_sizes_at_which_they_could_stall():
    stalls = partial(collectives.could_stall, collectives.TWO_SHOT, sms=132)
    assert stalls(8 << 20, 8, 8) and not (stalls(24 << 10, 8, 8) or stalls(8 << 20, 4, 4) or stalls(8 << 20, 8, 1))


@pytest.mark.parametrize("experiment", [collectives, thresholds])
def test_cases_go_from_most_ranks_to_fewest(experiment):
    counts = [case["ranks"] for case in experiment.cases(GPU)]
    assert counts == sorted(counts, reverse=True) and set(counts) == {2, 4, 8}


def test_a_real_nodes_rows_refit_every_link():
    rows = [case | {"kind": "measured", "latency_us": 7 + case["kib"] / 100} for case in collectives.cases(GPU)]
    record = {"name": LINK_RECORD, "provenance": {}, "rows": collectives.link_fit(rows)}
    links = built_in().updated(record, "mine").links.values()
    assert [curve.us({"bytes": 1024e3}) for curve in links] == pytest.approx([17] * 15, rel=0.01)


def test_the_gpus_cases_pin_down_every_kernel_for_a_shard_that_they_leave_out():
    def time(case):
        checkpoint, settings, step = step_kernels._read(case)
        if case["op"] == step_kernels.WHOLE_STEP:
            return predict(checkpoint.spec, settings, step, made_up()).us
        return made_up().us(kernels_of(checkpoint.spec, checkpoint.spec.blocks[0], settings, step)[case["op"]])

    cases = step_kernels.cases(GPU)
    rows = step_kernels.kernel_fit([case | {"kind": "measured", "time_us": time(case)} for case in cases])
    fitted = Constants().updated({"name": KERNEL_RECORD, "provenance": {}, "rows": rows}, "mine")
    assert fitted.kernels.keys() == made_up().kernels.keys() and rows[-1]["worst_error_percent"] < 1
    checkpoint, settings, step = step_kernels._read(cases[0] | {"tp": 2})
    for kernel in kernels_of(checkpoint.spec, checkpoint.spec.blocks[0], settings, step).values():
        assert fitted.us(kernel) == pytest.approx(made_up().us(kernel), rel=0.02)


@pytest.mark.parametrize("experiment", [cost_model, published_overlap])
def test_the_modelled_records_are_those_of_the_built_in_constants(experiment):
    path = ROOT / f"papers/results/{experiment.EXPERIMENT.name}.json"
    assert [case | experiment.row(QUICK, case) for case in experiment.cases(QUICK)] == read_record(path)["rows"]


def test_the_model_gives_a_speed_for_every_published_figure_and_schedule(monkeypatch):
    for experiment in (cost_model, published_overlap):
        monkeypatch.setattr(experiment, "built_in", made_up)
    *gains, always = (published_overlap.row(QUICK, case)["modelled_speed"] for case in published_overlap.cases(QUICK))
    assert min(gains) > 1 > always
    first, *_, last = (cost_model.row(QUICK, case) for case in cost_model.cases(QUICK))
    assert first["kind"] == "modelled" and first["async_tp_speed"] < 1 < last["async_tp_speed"]


def test_published_tables_are_read_in_bytes_and_microseconds_and_from_graphs_only(tmp_path):
    def table(name, column, lines):
        head = f"version,device,op_name,kernel_source,{column},num_gpus,message_size,latency"
        rows = (f"1,H100,all_reduce,{line},2,{4**n},{ms + 4**n / 5e7}" for line, ms in lines for n in range(4, 15))
        (path := tmp_path / name).write_text("\n".join([head, *rows]))
        return path

    nccl = table("nccl.csv", "nccl_dtype", [("NCCL,half", 0.01), ("NCCL,int8", 1)])
    engine = table("engine.csv", "allreduce_dtype", [("custom_graph,bfloat16", 0.004), ("custom_eager,bfloat16", 1)])
    fit_links.main(nccl, engine, engine, out := tmp_path / "fit.json")
    ours, library, *_ = json.loads(out.read_text())["rows"]
    assert (ours["gb_per_s"], round(ours["latency_us"]), round(library["latency_us"])) == (100, 4, 10)
    with pytest.raises(InputError, match="not one of AIConfigurator's tables"):
        fit_links.main(out, engine, engine, tmp_path / "other.json")
