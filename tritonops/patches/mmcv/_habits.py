"""A few models pass arguments that MMCV never checks, and that would be a mistake from anyone else.

The patch wraps those models' methods, and the operators treat such arguments as MMCV does only while one of them runs.
"""

import threading
from typing import Any

from torch import Tensor

from tritonops.patches._engine.parts import Function


class _Caller(threading.local):
    def __init__(self) -> None:
        self.is_known = False


caller = _Caller()


def as_known_caller(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    previous, caller.is_known = caller.is_known, True
    try:
        return original(*args, **kwargs)
    finally:
        caller.is_known = previous


def points_as_read(points: Tensor) -> Tensor:
    """MMCV never looks at the number of columns, and takes the batch's first numbers three at a time."""
    if not (caller.is_known and isinstance(points, Tensor) and points.dim() == 3 and points.shape[2] > 3):
        return points
    clouds, count, _ = points.shape
    return points.flatten()[: clouds * count * 3].view(clouds, count, 3)


def maps_as_read(maps: Tensor, rows: int, columns: int) -> Tensor:
    """MMCV never looks at the size of offsets and masks, and takes as many of an image's first numbers as it needs."""
    _, channels, height, width = maps.shape
    if height * width <= rows * columns:
        return maps
    return maps.flatten(1)[:, : channels * rows * columns].unflatten(1, (channels, rows, columns))
