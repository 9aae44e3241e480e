"""Pages of the docs of which a command writes a part."""

from collections.abc import Sequence
from pathlib import Path

END = "<!-- to here -->"


def beginning(command: str) -> str:
    return f"<!-- `{command}` writes from here -->"


def rewrite(page: Path, command: str, paragraphs: Sequence[str]) -> str:
    """The page's text, with `paragraphs` between the two markers."""
    before, begin, rest = page.read_text(encoding="utf-8").partition(beginning(command))
    _, end, after = rest.partition(END)
    if not end:
        raise ValueError(f"{page} must have the line {beginning(command)} and then the line {END}")
    return before + "\n\n".join([begin, *paragraphs, end]) + after
