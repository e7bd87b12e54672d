from dataclasses import replace
from pathlib import Path
from unittest import SkipTest

import numpy as np
import pytest

from samesum import InputError
from samesum.core.records import read_record
from samesum.experiments import Context, Experiment, Plot, run
from samesum.experiments.harness.plots.figure import draw, figure_of
from samesum.experiments.harness.plots.panels import COLOURS
from samesum.experiments.performance import speed
from samesum.experiments.tools.plot_speed import speed_figure
from tests.commands import ROOT

ROWS = [
    {"n": n, "name": name, "step_ms": 3.0 * n, "samples": {"step": [1000 * n * k for k in (1, 2, 3, 5, 9)]}}
    for name in ("ours", "theirs")
    for n in (1, 2)
]


@pytest.mark.parametrize("bars", [False, True])
def test_error_bars_span_the_quartiles_in_the_figures_unit(bars):
    figure = figure_of(Plot(x="n", y="step_ms", lines="name", bars=bars), ROWS)
    for lines in figure.axes[0].collections:
        np.testing.assert_allclose(np.array(lines.get_segments())[..., int(not bars)], [[2, 5], [4, 10]])
    assert len(figure.axes[0].collections) == 2 and "quartiles" in figure.get_suptitle()
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["ours", "theirs"]


def test_microseconds_that_reach_a_second_are_drawn_in_seconds():
    rows = [{"job": "a", "ours_us": 2.5e6}, {"job": "b", "ours_us": 5e4}]
    [axes] = figure_of(Plot(x="job", y="ours_us", y_label="µs", bars=True), rows).axes
    assert (axes.get_xlabel(), [bar.get_width() for bar in axes.patches]) == ("s", [2.5, 0.05])


def test_a_rate_gets_no_error_bar_from_times():
    figure = figure_of(Plot(x="n", y="per_s"), [{"n": 1, "per_s": 500, "samples": [1.5, 2, 2.5]}])
    assert not figure.axes[0].collections


def test_a_figure_without_samples_has_no_error_bar():
    figure = figure_of(Plot(x="n", y="n", panels="name"), ROWS)
    assert [(len(axes.collections), axes.lines[0].get_color()) for axes in figure.axes] == [(0, COLOURS[0])] * 2


@pytest.mark.parametrize("bars", [False, True])
def test_the_same_rows_give_the_same_files(bars):
    images = draw(plot := Plot(x="n", y="step_ms", bars=bars), ROWS)
    assert images[".pdf"].startswith(b"%PDF") and images == draw(plot, ROWS)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *(({part: "nme"}, "column 'nme', which no row has") for part in ("x", "y", "lines", "panels")),
        ({"y": ["nme", "stp"]}, "column 'nme', which no row has"),
        ({"where": {"nme": "ours"}}, "column 'nme', which no row has"),
        ({"where": {"name": "mine"}}, "blank: no row fits where"),
        ({"where": {"name": "diverged"}}, "blank: no row that it picks has a finite"),
        ({"x": "name", "log_x": True}, "its x is text"),
    ],
)
def test_a_plot_that_cannot_show_what_it_names_is_refused(change, message):
    rows = [*ROWS, {"n": 1, "name": "diverged", "step_ms": float("nan")}]
    with pytest.raises(InputError, match=message):
        draw(Plot(**{"x": "n", "y": "step_ms"} | change), rows)


def test_one_of_several_columns_may_be_absent_with_a_warning():
    with pytest.warns(UserWarning, match="leaves out the column 'baseline_ms'"):
        assert figure_of(Plot(x="n", y=["step_ms", "baseline_ms"]), ROWS).axes[0].lines


def test_a_run_keeps_its_rows_if_the_plot_is_refused_and_has_no_plot_if_its_cases_were_skipped(tmp_path):
    def suffixes():
        return {path.suffix for path in tmp_path.iterdir()}

    def skip(context, case):
        raise SkipTest("needs a GPU")

    plot = Plot(x="n", y="ms")
    experiment = Experiment(name="a", question="?", cases=lambda _: [{"n": 1}], row=lambda *_: {"ms": 2}, plot=plot)
    with pytest.raises(InputError, match=r"a\.json: the plot names the column 'us'"):
        run(replace(experiment, plot=replace(plot, y="us")), tmp_path)
    assert suffixes() == {".json", ".md", ".tex", ".csv"}
    run(experiment, tmp_path)
    assert ".png" in suffixes()
    run(replace(experiment, row=skip), tmp_path)
    assert suffixes() == {".json", ".md", ".tex", ".csv"}


@pytest.mark.parametrize("values", [(0, 1e-6, 30), (0, 0, 0), (-2, 0, 500)])
def test_zeros_lie_inside_a_log_axis(values):
    [axes] = figure_of(Plot(x="a", y="b", log_x=True, log_y=True), [{"a": x, "b": x} for x in values]).axes
    axes.figure.draw_without_rendering()
    places = (axes.transData + axes.transAxes.inverted()).transform([(x, x) for x in values])
    assert ((places > 0) & (places < 1)).all()
    assert (np.diff(np.unique(places[:, 1])) > 0.05).all()


def test_the_plot_of_every_committed_record_has_points():
    records = {path: read_record(path) for path in (ROOT / "papers/results").glob("*.json")}
    plotted = {path: record for path, record in records.items() if record["provenance"].get("plot")}
    assert plotted
    for path, record in plotted.items():
        figure = figure_of(Plot.read(record["provenance"]["plot"], path), record["rows"])
        assert all(axes.lines or axes.patches for axes in figure.axes), path


@pytest.mark.parametrize("part", ["families", "training", "trainer"])
def test_a_part_of_the_speed_experiment_plots_its_own_rows(part):
    rows = read_record(ROOT / f"papers/results/speed_{part}.json")["rows"]
    assert figure_of(speed.EXPERIMENT.plot(Context(part=part)), rows).axes[0].patches


def test_the_readmes_plot_shows_the_baselines_time_over_ours():
    path = Path(__file__).parents[2] / "papers/results/jobs.json"
    rows = [row for row in read_record(path)["rows"] if row["case"] != "start-up"]
    [axes] = speed_figure(path).axes
    assert [bar.get_height() for bar in axes.patches] == [row["peer_us"] / row["ours_us"] for row in rows]
