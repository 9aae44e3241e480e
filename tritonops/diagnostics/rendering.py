"""Lays out rows of text, for a terminal, for Markdown and for Jupyter. The first row is the header."""

import html
from collections.abc import Sequence

Rows = Sequence[Sequence[str]]


def _aligned(rows: Rows) -> list[list[str]]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [list(map(str.ljust, row, widths)) for row in rows]


def as_text(rows: Rows) -> str:
    return "\n".join("   ".join(row).rstrip() for row in _aligned(rows))


def as_markdown(rows: Rows, aligned: bool = False) -> str:
    header, *body = _aligned(rows) if aligned else rows
    rule = ["-" * len(cell) if aligned else "---" for cell in header]
    return "\n".join((" | " if aligned else "|").join(["", *row, ""]).strip() for row in (header, rule, *body))


def as_report(headline: str, rows: Rows, notes: Sequence[str]) -> str:
    return "\n\n".join([headline, as_text(rows), *notes])


def as_html(headline: str, rows: Rows, notes: Sequence[str], alarm: str) -> str:
    """The word `alarm` stands out wherever it is."""

    def marked(text: str) -> str:
        return html.escape(text).replace(alarm, f'<b style="color:#d33">{alarm}</b>')

    def line(row: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f'<{tag} style="text-align:left">{marked(cell)}</{tag}>' for cell in row) + "</tr>"

    body = "".join(line(row, "td") for row in rows[1:])
    items = "".join(f"<li>{marked(note)}</li>" for note in notes)
    table = f"<table><thead>{line(rows[0], 'th')}</thead><tbody>{body}</tbody></table>"
    return f"<p><b>{marked(headline)}</b></p>{table}" + (f"<ul>{items}</ul>" if notes else "")
