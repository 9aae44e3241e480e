"""`mmcv.ops` can't be imported without a module `mmcv._ext`, so where none loads, one stands in."""

import importlib
import sys
import types
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from typing import Any, NoReturn

import mmcv

NAME = "mmcv._ext"


class _Absent(types.ModuleType):
    """Has every operator, so that MMCV's modules import, and runs none."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)

        def lacking(*_args: Any, **_kwargs: Any) -> NoReturn:
            raise NotImplementedError(
                f"MMCV's compiled operator {name!r} can't run: this MMCV has no extension that loads, and no "
                "tritonops.patch_mmcv() that is in force replaces this call"
            )

        return lacking

    @staticmethod
    def get_compiler_version() -> str:
        """As `collect_env` reports it for mmcv-lite."""
        return "n/a"

    get_compiling_cuda_version = get_compiler_version


def provide_extension() -> str | None:
    """Returns a note for the user if the stand-in was needed."""
    try:
        importlib.import_module(NAME)
    except ImportError as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == NAME
        reason = "has no compiled extension" if absent else f"has an extension that doesn't load ({error})"
        mmcv._ext = sys.modules[NAME] = _Absent(NAME)
        mmcv._ext.__spec__ = ModuleSpec(NAME, Loader())  # MMEngine looks for one before it treats DCN's layers as such
        return f"MMCV {mmcv.__version__} {reason}: an operator that tritonops lacks raises when called."
    return None
