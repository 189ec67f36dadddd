"""Draws live and reserved bytes over time: a row for each workload, a column for each allocator."""

import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from engine.cli.files import check_destination
from engine.cli.terminal import escaped, size_text
from engine.errors import ConfigError
from engine.files.writing import replacing
from memory.compare import Measurement

_POINTS = 100
_LIVE, _RESERVED = "#9ecae1", "#d94801"


def check_possible(path: Path) -> None:
    check_destination(path, (".png", ".svg", ".pdf"))
    if importlib.util.find_spec("matplotlib") is None:
        raise ConfigError("--plot needs the extra `plot`: pip install matplotlib")


def draw(path: Path, results: Mapping[str, Sequence[Measurement]]) -> None:
    from matplotlib.figure import Figure

    columns = max(map(len, results.values()))
    figure = Figure((2.9 * columns, 1.75 * len(results) + 0.8), layout="constrained")
    grid = figure.subplots(len(results), columns, sharex=True, squeeze=False)
    for row, (work, measurements) in zip(grid, results.items()):
        usual = min(each.peak_reserved for each in measurements)
        # One scale for a row, but for an allocator that would flatten the others.
        top = max(each.peak_reserved for each in measurements if each.peak_reserved <= 3 * usual)
        for axes, each in zip(row, measurements):
            live, reserved = _peaks(each.timeline).T / (1 << 20)
            share = np.linspace(0, 100, len(live))
            axes.fill_between(share, live, step="post", color=_LIVE, lw=0, label="live")
            axes.step(share, reserved, where="post", color=_RESERVED, lw=1.1, label="reserved")
            axes.set(xlim=(0, 100), ylim=(0, 1.1 * max(top, each.peak_reserved, 1) / (1 << 20)))
            title = f"{escaped(each.allocator)}: {size_text(each.peak_reserved)}"
            axes.set_title(f"{title}, {each.raw_calls:,} raw calls", size=9, parse_math=False)
            axes.tick_params(labelsize=8)
            axes.spines[["top", "right"]].set_visible(False)
            if each.peak_reserved > top:
                axes.tick_params("y", labelcolor=_RESERVED)
                axes.text(0.97, 0.12, "own scale", transform=axes.transAxes, ha="right", size=8)
        row[0].set_ylabel(f"{escaped(Path(work).name)}\nMiB", parse_math=False)
    figure.supxlabel("% of the requests", size=10)
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=100)


def _peaks(timeline: Sequence[tuple[int, int]]) -> np.ndarray:
    """The most that was live and reserved in each stretch, so that no spike is lost."""
    points = np.array(timeline or [(0, 0)], np.float64)
    starts = np.arange(_POINTS) * len(points) // _POINTS
    peaks = np.maximum.reduceat(points, starts)
    return np.concatenate([peaks, peaks[-1:]])
