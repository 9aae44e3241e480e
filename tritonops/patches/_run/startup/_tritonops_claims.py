"""Some names are too common to claim from everyone. `run` asks about those before torch is loaded."""

import sys
import types
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

_MACHINERY = ("importlib", "_frozen_importlib", "sitecustomize", "tritonops.patches.", __name__)


class Spec(ModuleSpec):
    """A module that `is_private` leaves `sys.modules` as its import ends, so that only its importer has it."""

    is_private = False

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "_initializing" and not value and self.is_private:
            sys.modules.pop(self.name, None)


def is_claimed(name: str, path: Any, word: str | None) -> bool:
    """Whether the module that is being imported, or the code that imports it, mentions `word`, if there is one."""
    if word is None or _importer_mentions(word):
        return True
    found: Any = PathFinder.find_spec(name, path)
    return bool(found and Path(found.origin or "").is_file()) and word.encode() in Path(found.origin).read_bytes()


def _importer_mentions(word: str) -> bool:
    frame: types.FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").startswith(_MACHINERY):
        frame = frame.f_back
    return frame is not None and _mentions(frame.f_code, word)


def _mentions(code: types.CodeType, word: str) -> bool:
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return word in (*code.co_names, *code.co_consts) or any(_mentions(each, word) for each in inner)
