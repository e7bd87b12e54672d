"""How the gap between two runs grows."""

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
    from matplotlib.figure import Figure

    figure, gaps, first = Figure(figsize=(8, 5), layout="constrained"), divergence.gaps, divergence.first
    size, share = figure.subplots(2, sharex=True)
    size.plot([gap.relative for gap in gaps], marker=".", linewidth=0.8)
    size.set_ylabel("relative RMS gap")
    if positive := [gap.relative for gap in gaps if 0 < gap.relative < math.inf]:
        # The axis is linear below the least gap, so that ops with equal bits show at zero.
        size.set_yscale("symlog", linthresh=10 ** math.floor(math.log10(min(positive))), linscale=0.5)
    size.set_title(f"first difference: layer {first.layer}, {first.op}" if first else "same bits", parse_math=False)
    share.plot([100 * gap.differing / gap.compared for gap in gaps], marker=".", linewidth=0.8)
    starts = {gap.layer: index for index, gap in reversed(list(enumerate(gaps))) if gap.layer is not None}
    ticks = sorted(starts)[:: len(starts) // MOST_TICKS + 1]
    share.set(
        ylabel="elements that differ (%)", ylim=(-3, 103), xlabel="layer (a point for each op)" if ticks else "op"
    )
    if ticks:
        share.set_xticks([starts[layer] for layer in ticks], list(map(str, ticks)))
    for axes in (size, share):
        axes.grid(alpha=0.3)
    figure.savefig(image := io.BytesIO(), format=path.suffix.lower()[1:], dpi=130)
    write_whole(path, image.getvalue())
