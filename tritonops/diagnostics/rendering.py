"""Lays out rows of text, for a terminal and for Jupyter."""

import html
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tritonops.diagnostics.timing import Cost

Rows = Sequence[Sequence[str]]
GPU_COLUMNS = ("Host, µs", "Device, µs", "Peak MiB", "Launches", "Syncs")


def figure(value: float | None, scale: float = 1) -> str:
    if value is None:
        return "-"
    return f"{value * scale:,.0f}" if value * scale >= 100 else f"{value * scale:.3g}"


def gpu_figures(cost: "Cost") -> list[str]:
    times = figure(cost["host_seconds"], 1e6), figure(cost.get("device_seconds"), 1e6)
    return [*times, figure(cost["peak_bytes"], 2**-20), figure(cost.get("launches")), figure(cost["syncs"])]


def speed(cost: "Cost", ours: "Cost") -> str:
    """A contender's latency in words. Within 5% it is taken for noise."""
    ratio = cost["seconds"]["median"] / ours["seconds"]["median"]
    factor = max(ratio, 1 / ratio)
    words = f"{figure(factor)}\N{MULTIPLICATION SIGN} {'slower' if ratio > 1 else 'faster'}"
    return words if factor > 1.05 else "about the same"


def as_text(rows: Rows) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def as_report(headline: str, rows: Rows, notes: Sequence[str]) -> str:
    return "\n\n".join([headline, as_text(rows), *notes])


def as_html(headline: str, rows: Rows, notes: Sequence[str], alarm: str) -> str:
    """The first row is the header. The word `alarm` stands out wherever it is."""

    def marked(text: str) -> str:
        return html.escape(text).replace(alarm, f'<b style="color:#d33">{alarm}</b>')

    def line(row: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f'<{tag} style="text-align:left">{marked(cell)}</{tag}>' for cell in row) + "</tr>"

    body = "".join(line(row, "td") for row in rows[1:])
    items = "".join(f"<li>{marked(note)}</li>" for note in notes)
    table = f"<table><thead>{line(rows[0], 'th')}</thead><tbody>{body}</tbody></table>"
    return f"<p><b>{marked(headline)}</b></p>{table}" + (f"<ul>{items}</ul>" if notes else "")
