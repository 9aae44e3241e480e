"""MMEngine's checkpoints hold its own objects beside the weights, which `torch.load` has refused since torch 2.6.

Loading stays restricted. Only its logs, schedules and settings are allowed too, and only within MMEngine's loader.
"""

import contextlib
import threading
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch
from mmengine.config import ConfigDict
from mmengine.logging import HistoryBuffer
from mmengine.optim.scheduler import OneCycleParamScheduler

from tritonops.patches._engine.parts import Function


class _Allowance:
    """torch has one list for the process, so our part of it must stay until the last thread has loaded."""

    def __init__(self) -> None:
        self._lock, self._loads, self._granted = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            already = torch.serialization.get_safe_globals()  # leaving the block would withdraw the user's too
            missing = [item for item in _ALLOWED if item not in already]
            self._granted.enter_context(torch.serialization.safe_globals(missing))
            self._loads += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._loads -= 1
            if not self._loads:
                self._granted.close()


_allowance = _Allowance()


def load(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    with _allowance:
        return original(*args, **kwargs)


_METHODS: dict[type, tuple[str, ...]] = {
    HistoryBuffer: ("current", "max", "mean", "min"),
    OneCycleParamScheduler: ("_annealing_cos", "_annealing_linear"),
}


def _method(owner: Any, name: str) -> Any:
    """A pickle names a method through `getattr`, which unrestricted would reach any code."""
    if not any(owner is kind and name in names for kind, names in _METHODS.items()):
        raise UnpicklingError(
            f"the checkpoint asks for the attribute {name!r} of {owner!r}, which MMEngine never saves"
        )
    return getattr(owner, name)


_ALLOWED: list[Any] = [
    *_METHODS,
    ConfigDict,
    (_method, "builtins.getattr"),
    bytes,  # an empty array's data is pickled as a call of this
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdSU"},
    *(
        (rebuild, f"numpy.{core}.multiarray.{rebuild.__name__}")  # type: ignore[union-attr]
        for rebuild in (np.zeros(0).__reduce__()[0], np.float64().__reduce__()[0])
        for core in ("core", "_core")  # as NumPy 1 and 2 write it
    ),
]
