"""Operators' names on the command line."""

import argparse
import difflib
from collections.abc import Collection, Sequence


def chosen(parser: argparse.ArgumentParser, given: Sequence[str], known: Collection[str]) -> list[str]:
    """The names meant, or all if none is given. One that only `compat` has needs no prefix."""
    spellings = {name.rpartition(".")[2]: name for name in known} | {name: name for name in known}
    for name in given:
        if name not in spellings:
            close = difflib.get_close_matches(name, spellings)
            hint = f". Did you mean {' or '.join(close)}?" if close else ""
            parser.error(f"OPERATOR must be one of {', '.join(known)}; got {name!r}{hint}")
    return list(dict.fromkeys(spellings[name] for name in given or known))
