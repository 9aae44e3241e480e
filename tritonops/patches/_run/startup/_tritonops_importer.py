"""Telling who imports a name that is too common to claim from everyone. `run` asks this before torch is loaded."""

import sys
import types

_MACHINERY = ("importlib", "_frozen_importlib", "sitecustomize", "tritonops.patches.")


def importer_mentions(word: str | None) -> bool:
    """Whether the code that is importing now has `word` among its names or strings. Any code mentions None."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").startswith(_MACHINERY):
        frame = frame.f_back
    return word is None or (frame is not None and _mentions(frame.f_code, word))


def _mentions(code: types.CodeType, word: str) -> bool:
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return word in (*code.co_names, *code.co_consts) or any(_mentions(each, word) for each in inner)
