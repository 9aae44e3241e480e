"""Whether the installed library's code is what a replacement was written for."""

import inspect
from collections.abc import Mapping
from typing import Any

from tritonops.patches._engine.fingerprint import fingerprint
from tritonops.patches._engine.parts import Function, Library, Part
from tritonops.patches._engine.places import Place, autograd_function_of

LACKING = "this version lacks it"


def objections_to(library: Library, found: Mapping[str, Place]) -> dict[str, str | None]:
    """For each part, why it must be left alone, if it must. `found` is the result of `places_of`."""
    return {part.name: _objection(library, part, found) for part in library.parts}


def _objection(library: Library, part: Part, found: Mapping[str, Place]) -> str | None:
    if any(name not in found for name in (part.name, *part.held_as)):
        return LACKING
    try:
        original = found[part.name].get()
        if part.like:
            theirs = _parameters(original)
            return None if theirs == _parameters(part.like)[: len(theirs)] else "its arguments differ"
        code = [original, *(found[name].get() for name in part.covers)]
        digest = fingerprint(*code)
    except Exception:  # in another version, the name may stand for anything
        return "its source code can't be found"
    if any(_is_wrapped_by_another(library, function) for function in code):
        return "other code has wrapped it"
    return None if digest in part.known else f"its code, {digest}, is of no version that tritonops knows"


def _parameters(function: Function) -> list[tuple[str, Any]]:
    kind = autograd_function_of(function)
    parameters = list(inspect.signature(kind.forward if kind else function).parameters.values())
    return [(parameter.name, parameter.default) for parameter in parameters[1 if kind else 0 :]]


def _is_wrapped_by_another(library: Library, function: Any) -> bool:
    """A wrapper made with `functools.wraps` shows the source of what it wraps, but keeps its own globals."""
    packages = {"torch", library.name, *library.companions, *(name.partition(".")[0] for name in library.importers)}
    while hasattr(function, "__wrapped__"):
        if inspect.isfunction(function) and function.__globals__.get("__name__", "").partition(".")[0] not in packages:
            return True
        function = function.__wrapped__
    return False
