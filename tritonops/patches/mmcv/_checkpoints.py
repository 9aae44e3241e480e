"""MMEngine's checkpoints hold its own objects beside the weights, which `torch.load` has refused since torch 2.6.

Loading stays restricted. Only its logs, schedules and settings are allowed too, and only within MMEngine's loader.
"""

from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch
from mmengine.config import ConfigDict
from mmengine.logging import HistoryBuffer
from mmengine.optim.scheduler import OneCycleParamScheduler

from tritonops.patches._engine.parts import Function


def load(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    already = torch.serialization.get_safe_globals()  # leaving the block would withdraw the user's too
    with torch.serialization.safe_globals([item for item in _ALLOWED if item not in already]):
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
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdSU"},
    *(
        (rebuild, f"numpy.{core}.multiarray.{rebuild.__name__}")  # type: ignore[union-attr]
        for rebuild in (np.zeros(0).__reduce__()[0], np.float64().__reduce__()[0])
        for core in ("core", "_core")  # as NumPy 1 and 2 write it
    ),
]
