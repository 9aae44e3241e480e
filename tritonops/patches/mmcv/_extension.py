"""`mmcv.ops` can't be imported without a module `mmcv._ext`, so where none loads, one stands in."""

import importlib
import sys
import types
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from typing import Any

from tritonops.compat.mmcv._entries import ENTRIES
from tritonops.patches._engine.patch import is_patched
from tritonops.patches._engine.trial import checking
from tritonops.patches.mmcv._tracing import traceable

NAME = "mmcv._ext"


class _StandIn(types.ModuleType):
    """Has every operator, so that MMCV's modules import. It runs those that we have, while the patch is in force."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        ours = traceable(ENTRIES[name]) if name in ENTRIES else None

        def entry_point(*args: Any, **kwargs: Any) -> Any:
            if ours and (is_patched("mmcv") or checking.runs_original):  # probes come before the patch
                return ours(*args, **kwargs)
            raise NotImplementedError(
                f"MMCV's compiled operator {name!r} can't run: this MMCV has no extension that loads, and no "
                "tritonops.patch_mmcv() that is in force replaces this call"
            )

        setattr(self, name, entry_point)
        return entry_point

    @staticmethod
    def get_compiler_version() -> str:
        """As `collect_env` reports it for mmcv-lite."""
        return "n/a"

    get_compiling_cuda_version = get_compiler_version


def is_stand_in() -> bool:
    return isinstance(sys.modules.get(NAME), _StandIn)


def provide_extension() -> str | None:
    """Returns a note for the user if the stand-in was needed."""
    mmcv: Any = sys.modules["mmcv"]
    try:
        importlib.import_module(NAME)
    except ImportError as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == NAME
        reason = "has no compiled extension" if absent else f"has an extension that doesn't load ({error})"
        mmcv._ext = sys.modules[NAME] = _StandIn(NAME)
        mmcv._ext.__spec__ = ModuleSpec(NAME, Loader())  # MMEngine looks for one before it treats DCN's layers as such
        return f"MMCV {mmcv.__version__} {reason}: an operator that tritonops lacks raises when called."
    return None
