"""Argument checks shared by the families. Each error names the argument, what is wanted and what came."""

import math
import numbers
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritonops._dtypes import FLOATS, INTEGERS


def check_tensor(name: str, value: Any, *shape: Any, dtypes: Collection[torch.dtype] = FLOATS + INTEGERS) -> None:
    """In `shape`, a string stands for any size and a leading `...` for any number of dimensions."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
    if value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {value.layout}")
    if value.dtype not in dtypes:
        wanted = ", ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise TypeError(f"{name} must have one of the types {wanted}; got {value.dtype}")
    if not _fits(value.shape, shape):
        wanted = ", ".join("..." if size is ... else str(size) for size in shape)
        raise ValueError(f"{name} must have shape [{wanted}], got {list(value.shape)}")


def _fits(sizes: Sequence[int], shape: Sequence[Any]) -> bool:
    if shape and shape[0] is ...:
        shape = shape[1:]
        sizes = sizes[max(len(sizes) - len(shape), 0) :]
    if len(sizes) != len(shape):
        return False
    return all(isinstance(wanted, str) or size == wanted for size, wanted in zip(sizes, shape, strict=True))


def check_one_device(names: Sequence[str], values: Sequence[Any]) -> None:
    """Tensors among `values`, or in lists among them, must share a device."""
    first_name, first_device = "", None
    for name, value in zip(names, values, strict=False):
        for item in value if isinstance(value, list | tuple) else (value,):
            if not isinstance(item, Tensor):
                continue
            if first_device is None:
                first_name, first_device = name, item.device
            elif item.device != first_device:
                raise ValueError(f"{name} must be on {first_device} like {first_name}, got {item.device}")


def check_choice(name: str, value: Any, options: Sequence[str]) -> None:
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}")


def checked_float(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """A real number in [low, high], so never NaN."""
    value = _scalar(value)
    if isinstance(value, bool) or not isinstance(value, float | int | numbers.Real | torch.SymFloat | torch.SymInt):
        raise TypeError(f"{name} must be a real number, got {type(value).__name__}")
    number = float(value)
    if not low <= number <= high:
        raise ValueError(f"{name} must be in [{low}, {high}], got {number}")
    return number


def checked_int(name: str, value: Any, low: int | None = 0) -> int:
    """An integer of at least `low`."""
    value = _scalar(value)
    if isinstance(value, bool) or not isinstance(value, int | numbers.Integral | torch.SymInt):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    number: Any = value if isinstance(value, int | torch.SymInt) else int(value)
    if low is not None and number < low:
        raise ValueError(f"{name} must be at least {low}, got {number}")
    return number


def checked_host_values(name: str, value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A few numbers, such as image sizes, that may come as a list, an array or a CPU tensor: a tensor on `device`."""
    if not isinstance(value, Tensor):
        try:
            value = torch.tensor(_plain(value), dtype=dtype, device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"{name} must be a tensor, an array or a list of numbers ({error})") from None
    check_tensor(name, value, ...)
    value = value.detach()
    # The clone is unpinned, so it is staged before `to` returns: no wait for the device, and no race with the caller.
    return value.clone().to(device, non_blocking=True) if value.is_cpu and device.type != "cpu" else value


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, Tensor | np.ndarray) else value


def _scalar(value: Any) -> Any:
    """torch's own operators take a one-element tensor for a number, at the price of a sync."""
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
