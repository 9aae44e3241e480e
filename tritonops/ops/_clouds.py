"""Checks that the operators on point clouds share."""

from typing import Any

from torch import Tensor

from tritonops._core.checks import check_one_device, check_tensor, checked_int, checked_items
from tritonops._core.dtypes import FLOATS, INTEGERS
from tritonops._core.sizes import unusual

MAX_COUNT = 2**30


def check_count(name: str, count: int, things: str) -> None:
    if unusual(count > MAX_COUNT, f"more than 2**30 {things}"):
        raise ValueError(f"{name} must have at most 2**30 {things}, got {count}")


def check_points(name: str, points: Tensor, *leading: Any) -> None:
    check_tensor(name, points, *leading, 3, dtypes=FLOATS)
    check_count(name, points.shape[-2], "points")


def check_clouds(name1: str, first: Tensor, name2: str, second: Tensor) -> None:
    check_points(name1, first, "B", "N")
    check_points(name2, second, first.shape[0], "M")
    if first.device != second.device:
        check_one_device((name1, name2), (first, second))


def checked_counts(names: tuple[str, str], first: Tensor | None, second: Tensor | None) -> tuple[Tensor, Tensor]:
    if first is None or second is None:
        raise ValueError(f"{names[0]} and {names[1]} must be given together")
    check_tensor(names[0], first, "B", dtypes=INTEGERS)
    check_tensor(names[1], second, first.shape[0], dtypes=INTEGERS)
    return first, second


def is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def checked_triple(name: str, value: Any, low: int, high: int) -> list[int]:
    """An integer for each of three axes, or one for all."""
    items = checked_items(name, value) if is_sequence(value) else [value] * 3
    if len(items) != 3:
        raise ValueError(f"{name} must be an integer or three of them, got {value!r}")
    return [checked_int(name, item, low, high) for item in items]
