"""Lays out rows of text, for a terminal and for Jupyter."""

import html
from collections.abc import Sequence

Rows = Sequence[Sequence[str]]


def as_text(rows: Rows) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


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
