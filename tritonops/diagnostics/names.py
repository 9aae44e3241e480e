"""Operators' names on the command line."""

import argparse
import difflib
from collections.abc import Collection, Sequence

from tritonops.compat import mmcv


def chosen(parser: argparse.ArgumentParser, given: Sequence[str], known: Collection[str]) -> list[str]:
    """The names meant, or all if none is given. A prefix is needed only where two functions share a name."""
    spellings = {name.rpartition(".")[2]: name for name in known}
    spellings |= {f"compat.mmcv.{name}": name for name in known if name in mmcv.__all__} | {
        name: name for name in known
    }
    for name in given:
        if name not in spellings:
            close = difflib.get_close_matches(name, spellings)
            hint = f". Did you mean {' or '.join(close)}?" if close else ""
            parser.error(f"OPERATOR must be one of {', '.join(known)}; got {name!r}{hint}")
    return list(dict.fromkeys(spellings[name] for name in given or known))
