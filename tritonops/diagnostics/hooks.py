"""Wrapping parts of Triton that a release may rename."""

import contextlib
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

INTERPRETED_RUN = "triton.runtime.interpreter:InterpretedFunction.run"
_ABSENT = object()


@contextlib.contextmanager
def hooked(name: str, replace: Callable[[Any], Any]) -> Iterator[bool]:
    """Inside, `module:attribute` is what `replace` makes of it. Yields whether this Triton has it."""
    try:
        original = pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        original = _ABSENT
    found = original is not _ABSENT
    with mock.patch(name.replace(":", "."), replace(original)) if found else contextlib.nullcontext():
        yield found
