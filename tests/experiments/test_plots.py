import numpy as np
import pytest

from samesum.experiments import Plot
from samesum.experiments.harness.plots import COLOURS, draw, figure_of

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


def test_a_rate_gets_no_error_bar_from_times_and_a_misspelt_column_a_warning():
    with pytest.warns(UserWarning, match="column 'nme', which no row has"):
        figure = figure_of(Plot(x="n", y="per_s", lines="nme"), [{"n": 1, "per_s": 500, "samples": [1.5, 2, 2.5]}])
    assert not figure.axes[0].collections


def test_a_figure_without_samples_has_no_error_bar():
    figure = figure_of(Plot(x="n", y="n", panels="name"), ROWS)
    assert [(len(axes.collections), axes.lines[0].get_color()) for axes in figure.axes] == [(0, COLOURS[0])] * 2


@pytest.mark.parametrize("bars", [False, True])
def test_the_same_rows_give_the_same_files_even_if_none_has_the_column(bars):
    for y in ("step_ms", "absent"):
        images = draw(plot := Plot(x="n", y=y, bars=bars), ROWS)
        assert images[".pdf"].startswith(b"%PDF") and images == draw(plot, ROWS)
