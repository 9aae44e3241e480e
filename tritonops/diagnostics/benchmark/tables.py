"""Costs as the cells of a table."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tritonops.diagnostics.benchmark.timing import Cost

GPU_COLUMNS = ("Host, µs", "Device, µs", "Peak MiB", "Launches", "Syncs")


class Line(NamedTuple):
    name: str
    answer: str  # such as "agrees" or "DIFFERS"
    cost: Cost | None


def contenders(groups: Iterable[tuple[str, Sequence[Line]]], on_gpu: bool, ours: str) -> list[list[str]]:
    """A row for each contender of each titled group. The first of a group is `ours`."""
    columns = GPU_COLUMNS if on_gpu else ()
    table = [["", "", "Answer", "Latency, ms", *columns, f"Against {ours}"]]
    for title, (first, *others) in groups:
        for line in first, *others:
            cost, fair = line.cost, line is not first and "DIFFERS" not in (line.answer, first.answer)
            figures = [milliseconds(cost), *(gpu_figures(cost) if cost else ["-"] * len(columns))][: 1 + len(columns)]
            verdict = speed(cost, first.cost) if cost and first.cost and fair else ""
            table.append([title * (line is first), line.name, line.answer, *figures, verdict])
    return table


def figure(value: float | None, scale: float = 1) -> str:
    if value is None:
        return "-"
    return f"{value * scale:,.0f}" if value * scale >= 100 else f"{value * scale:.3g}"


def milliseconds(cost: Cost | None) -> str:
    return figure(cost["seconds"]["median"] if cost else None, 1e3)


def gpu_figures(cost: Cost) -> list[str]:
    times = figure(cost["host_seconds"], 1e6), figure(cost.get("device_seconds"), 1e6)
    return [*times, figure(cost["peak_bytes"], 2**-20), figure(cost.get("launches")), figure(cost["syncs"])]


def speed(cost: Cost, ours: Cost) -> str:
    """A contender's latency in words. Within 5% it is taken for noise."""
    ratio = cost["seconds"]["median"] / ours["seconds"]["median"]
    factor = max(ratio, 1 / ratio)
    words = f"{figure(factor)}\N{MULTIPLICATION SIGN} {'slower' if ratio > 1 else 'faster'}"
    return words if factor > 1.05 else "about the same"
