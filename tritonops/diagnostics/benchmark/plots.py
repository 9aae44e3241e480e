"""The figures of timings."""

import math
from collections.abc import Mapping

import matplotlib.pyplot as plt
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from tritonops.diagnostics.benchmark.timing import Cost
from tritonops.diagnostics.compare.plots import AGREED, EXTRA

COLUMNS = 3
Point = tuple[int, float, float, float]  # the size, and the quartiles in milliseconds
Panels = dict[tuple[str, str], dict[str, list[Point]]]  # by title and unit, then by contender


def bars(title: str, passes: Mapping[str, Mapping[str, Cost]], wrong: list[str], place: str) -> Figure:
    """A panel for each pass: the median latencies, with their quartiles."""
    size = max(4.5 * len(passes), 7), 1.3 + 0.45 * max(map(len, passes.values()))
    figure, (panels,) = plt.subplots(1, len(passes), figsize=size, squeeze=False, layout="constrained")
    figure.suptitle(title)
    for axes, (direction, costs) in zip(panels, passes.items(), strict=True):
        for name, cost in costs.items():
            q1, median, q3 = quartiles(cost)
            label, colour = (f"{name}\nDIFFERS", EXTRA) if name in wrong else (name, AGREED)
            drawn = axes.barh(label, median, 0.6, xerr=[[median - q1], [q3 - median]], color=colour, capsize=3)
            axes.bar_label(drawn, [f"{median:.3g}" if median < 100 else f"{median:,.0f}"], padding=4, fontsize=9)
        axes.set(title=direction, xlabel=f"ms a call on the {place}", xmargin=0.2)
        axes.invert_yaxis()
    return figure


def quartiles(cost: Cost) -> tuple[float, float, float]:
    return cost["seconds"]["q1"] * 1e3, cost["seconds"]["median"] * 1e3, cost["seconds"]["q3"] * 1e3


def sweeps(title: str, panels: Panels, place: str) -> Figure:
    columns, rows = min(COLUMNS, len(panels)), math.ceil(len(panels) / COLUMNS)
    figure = plt.figure(figsize=(max(4 * columns, 8), 3 * rows + 0.4), layout="constrained")
    figure.suptitle(title)
    names = list(dict.fromkeys(name for lines in panels.values() for name in lines))
    for index, ((heading, unit), lines) in enumerate(panels.items()):
        axes = figure.add_subplot(rows, columns, index + 1)
        for name, points in lines.items():
            sizes, q1, median, q3 = zip(*sorted(points), strict=True)
            colour = f"C{names.index(name)}"
            axes.loglog(sizes, median, "o-" if name == names[0] else "s--", color=colour, markersize=4, label=name)
            axes.fill_between(sizes, q1, q3, color=colour, alpha=0.2, linewidth=0)
        axes.set(title=heading, xlabel=unit, ylabel=f"ms a call on the {place}")
        ticks = sorted({point[0] for points in lines.values() for point in points})
        axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks], fontsize=8)
        axes.set_xticks([], minor=True)
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
        low, high = axes.get_ylim()
        axes.set_ylim(10 ** math.floor(math.log10(low)), 10 ** math.ceil(math.log10(high)))  # at least two labels
        axes.grid(alpha=0.3)
        axes.legend(fontsize=8)
    return figure
