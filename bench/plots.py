"""Draws a result's size sweeps, a panel for each."""

import hashlib
import json
import math
from pathlib import Path

from bench import tables
from bench.results import Result

COLUMNS = 3
Point = tuple[int, float, float, float]  # the size, and the quartiles in milliseconds
Panels = dict[tuple[str, str], dict[str, list[Point]]]  # by title and unit, then by contender


def panels(result: Result) -> Panels:
    found: Panels = {}
    for row in result["benchmarks"]:
        if row["sweep"] and row["passed"]:
            lines = found.setdefault((f"{row['op']}, {row['direction']}", row["sweep"]["unit"]), {})
            for name, cost in (tables.our_name(result), row["ours"]), *((p["name"], p["cost"]) for p in row["peers"]):
                if cost:
                    seconds = cost["seconds"]
                    point = row["sweep"]["size"], seconds["q1"] * 1e3, seconds["median"] * 1e3, seconds["q3"] * 1e3
                    lines.setdefault(name, []).append(point)
    return found


def digest(result: Result) -> str:
    """Of what the plot shows. It is stored in the image, whose pixels vary with matplotlib's version."""
    return hashlib.sha256(json.dumps([tables.title(result), list(panels(result).items())]).encode()).hexdigest()


def draw(result: Result, path: Path) -> None:
    from matplotlib.figure import Figure  # only drawing needs it
    from matplotlib.ticker import NullFormatter

    sweeps = panels(result)
    columns, rows = min(COLUMNS, len(sweeps)), math.ceil(len(sweeps) / COLUMNS)
    figure = Figure(figsize=(max(4 * columns, 8), 3 * rows + 0.4), layout="constrained")
    figure.suptitle(tables.title(result))
    names = list(dict.fromkeys(name for lines in sweeps.values() for name in lines))
    for index, ((title, unit), lines) in enumerate(sweeps.items()):
        axes = figure.add_subplot(rows, columns, index + 1)
        for name, points in lines.items():
            sizes, q1, median, q3 = zip(*sorted(points), strict=True)
            colour = f"C{names.index(name)}"
            axes.loglog(sizes, median, "o-" if name == names[0] else "s--", color=colour, markersize=4, label=name)
            axes.fill_between(sizes, q1, q3, color=colour, alpha=0.2, linewidth=0)
        axes.set(title=title, xlabel=unit, ylabel=f"ms a call on the {'CPU' if tables.on_cpu(result) else 'GPU'}")
        ticks = sorted({point[0] for points in lines.values() for point in points})
        axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks], fontsize=8)
        axes.set_xticks([], minor=True)
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
        low, high = axes.get_ylim()
        axes.set_ylim(10 ** math.floor(math.log10(low)), 10 ** math.ceil(math.log10(high)))  # at least two labels
        axes.grid(alpha=0.3)
        axes.legend(fontsize=8, loc="upper left")
    figure.savefig(path, dpi=90, metadata={"Description": digest(result)})
