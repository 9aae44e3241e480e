"""MMEngine's checkpoints hold its logs beside the weights, which `torch.load` has refused since torch 2.6.

Loading stays restricted to weights: only what those logs are made of is allowed too, and only within MMEngine's loader.
"""

from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch
from mmengine.logging import HistoryBuffer

from tritonops.compat._engine.parts import Function


def load(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    already = torch.serialization.get_safe_globals()  # leaving the block would withdraw the user's too
    with torch.serialization.safe_globals([item for item in _ALLOWED if item not in already]):
        return original(*args, **kwargs)


def _statistic(owner: Any, name: str) -> Any:
    """A log names its statistics through `getattr`, which unrestricted would reach any code."""
    if owner is not HistoryBuffer or name not in ("current", "max", "mean", "min"):
        raise UnpicklingError(f"the checkpoint asks for the attribute {name!r} of {owner!r}, which isn't part of a log")
    return getattr(owner, name)


_ALLOWED: list[Any] = [
    HistoryBuffer,
    (_statistic, "builtins.getattr"),
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefd"},
    *(
        (rebuild, f"numpy.{core}.multiarray.{rebuild.__name__}")  # type: ignore[union-attr]
        for rebuild in (np.zeros(0).__reduce__()[0], np.float64().__reduce__()[0])
        for core in ("core", "_core")  # as NumPy 1 and 2 write it
    ),
]
