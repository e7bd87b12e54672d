"""Plots how the gap between two runs grows from op to op."""

import io
import math
from pathlib import Path

from samesum.core.diff.activations import Divergence
from samesum.core.errors import require_choice
from samesum.core.files import require_writable, write_whole

MOST_TICKS = 16


def require_plot_path(path: Path) -> None:
    require_choice("the plot's suffix", path.suffix.lower(), (".png", ".svg", ".pdf"))
    require_writable(path)


def plot_gaps(divergence: Divergence, path: Path) -> None:
    """Save a plot of each op's relative gap, above one of the share of its elements that differ."""
    from matplotlib.figure import Figure

    gaps = divergence.gaps
    first = divergence.first
    figure = Figure(figsize=(8, 5), layout="constrained")
    gap_axes, share_axes = figure.subplots(2, sharex=True)

    gap_axes.plot([gap.relative for gap in gaps], marker=".", linewidth=0.8)
    gap_axes.set_ylabel("relative RMS gap")
    if positive := [gap.relative for gap in gaps if 0 < gap.relative < math.inf]:
        # The axis is linear below the least gap, so that ops with equal bits show at zero.
        gap_axes.set_yscale("symlog", linthresh=10 ** math.floor(math.log10(min(positive))), linscale=0.5)
    title = f"first difference: layer {first.layer}, {first.op}" if first else "same bits"
    gap_axes.set_title(title, parse_math=False)

    share_axes.plot([100 * gap.differing / gap.compared for gap in gaps], marker=".", linewidth=0.8)
    first_op_of_layer: dict[int, int] = {}
    for index, gap in enumerate(gaps):
        if gap.layer is not None:
            first_op_of_layer.setdefault(gap.layer, index)
    ticks = sorted(first_op_of_layer)[:: len(first_op_of_layer) // MOST_TICKS + 1]
    xlabel = "layer (a point for each op)" if ticks else "op"
    share_axes.set(ylabel="elements that differ (%)", ylim=(-3, 103), xlabel=xlabel)
    if ticks:
        share_axes.set_xticks([first_op_of_layer[layer] for layer in ticks], list(map(str, ticks)))

    for axes in (gap_axes, share_axes):
        axes.grid(alpha=0.3)
    image = io.BytesIO()
    figure.savefig(image, format=path.suffix.lower()[1:], dpi=130)
    write_whole(path, image.getvalue())
