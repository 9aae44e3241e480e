"""The table of entry points, and how they hand over their results."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from tritonops._core.checks import check_one_device, check_tensor, checked_int
from tritonops._core.dtypes import FLOATS

Function = TypeVar("Function", bound=Callable[..., Any])
Choice = TypeVar("Choice")

ENTRIES: dict[str, Callable[..., Any]] = {}


def entry(function: Function) -> Function:
    """Autograd doesn't see compiled code."""
    ENTRIES[function.__name__] = torch.no_grad()(function)
    return function


def fill(name: str, target: Tensor, result: Tensor) -> None:
    target.copy_(_shaped_like(name, target, result))


def add_to(name: str, target: Tensor, result: Tensor) -> None:
    """For the gradients that MMCV adds to what is there."""
    target.add_(_shaped_like(name, target, result))


def fill_start(name: str, target: Tensor, rows: Tensor) -> None:
    check_tensor(name, target, "room", *rows.shape[1:])
    if len(target) < len(rows):
        raise ValueError(f"{name} must have room for {len(rows)} rows, got shape {list(target.shape)}")
    target[: len(rows)] = rows


def _shaped_like(name: str, target: Tensor, result: Tensor) -> Tensor:
    """MMCV's own callers pass some outputs flat."""
    check_tensor(name, target, ...)
    if target.shape != result.shape and target.shape != (result.numel(),):
        raise ValueError(f"{name} must have shape {list(result.shape)}, got {list(target.shape)}")
    return result.reshape(target.shape)


def check_upstream(name: str, grad: Tensor, like: Tensor, *shape: Any) -> None:
    """The backward operators trust their arguments."""
    check_tensor(name, grad, *shape, dtypes=FLOATS)
    check_one_device(("the other tensors", name), (like, grad))


def chosen(name: str, code: int, *choices: Choice) -> Choice:
    return choices[checked_int(name, code, 0, len(choices) - 1)]
