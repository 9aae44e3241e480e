"""Argument checks shared by the families. Each error names the argument, what is wanted and what came."""

import math
import numbers
import operator
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from tritonops._core.dtypes import NUMBERS
from tritonops._core.routing import GPU_TYPES
from tritonops._core.sizes import differ, unusual
from tritonops._core.torch_private import assert_later
from tritonops._core.transforms import refuse_tracing

_SEQUENCES = (list, tuple)


def check_tensor(name: str, value: Any, *shape: Any, dtypes: Collection[torch.dtype] = NUMBERS) -> None:
    """In `shape`, a string stands for any size and a leading `...` for any number of dimensions."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
    if value.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {value.layout}")
    if value.dtype not in dtypes:
        wanted = ", ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise TypeError(f"{name} must have one of the types {wanted}; got {value.dtype}")
    if not _fits(value.shape, shape):
        wanted = ", ".join("..." if size is ... else str(size) for size in shape)
        raise ValueError(f"{name} must have shape [{wanted}], got {list(value.shape)}")


def _fits(sizes: Sequence[int], shape: Sequence[Any]) -> bool:
    place = len(sizes) - len(shape)
    if place < -1 or (place and not (shape and shape[0] is ...)):
        return False
    unequal = differ if is_compiling() else operator.ne
    for wanted in shape:
        if type(wanted) is not str and wanted is not ... and unequal(sizes[place], wanted):
            return False
        place += 1  # `enumerate` and `zip` are slower, and every call passes here several times
    return True


def detached(tensor: Tensor) -> Tensor:
    """Asking is much quicker than `detach`."""
    return tensor.detach() if tensor.requires_grad else tensor


def no_boxes_as(boxes: Any, numbers: int) -> Any:
    """A tensor without rows, such as `torch.tensor([])`, as [0, numbers]. Peers let those through."""
    if not isinstance(boxes, Tensor) or not boxes.dim() or boxes.shape[1:] == (numbers,):
        return boxes
    return boxes.reshape(0, numbers) if unusual(boxes.shape[0] == 0, "an empty tensor of another shape") else boxes


def check_broadcast(name1: str, first: Tensor, name2: str, second: Tensor, trailing: int) -> None:
    """All but the last `trailing` dimensions of the two must broadcast."""
    for size1, size2 in zip(first.shape[:-trailing][::-1], second.shape[:-trailing][::-1], strict=False):
        if unusual((size1 != size2) & (size1 != 1) & (size2 != 1), "leading dimensions that don't broadcast"):
            raise ValueError(
                f"the leading dimensions of {name1} and {name2} must broadcast, "
                f"got shapes {list(first.shape)} and {list(second.shape)}"
            )


def check_one_device(names: Sequence[str], values: Sequence[Any]) -> None:
    """Tensors among `values`, or in lists among them, must share a device."""
    first_name, first_device = "", None
    for name, value in zip(names, values, strict=False):
        for item in value if isinstance(value, _SEQUENCES) else (value,):
            if not isinstance(item, Tensor):
                continue
            if first_device is None:
                first_name, first_device = name, item.device
            elif item.device != first_device:
                raise ValueError(f"{name} must be on {first_device} like {first_name}, got {item.device}")


def check_values(holds: Tensor, error: type[Exception], message: str) -> None:
    """All of `holds` must be true. A GPU isn't waited for: it fails an assertion, as at an index out of range."""
    holds = holds.all()
    if holds.device.type in GPU_TYPES or holds.is_meta:
        return assert_later(holds, message)
    holds = holds if holds.is_cpu else holds.cpu()  # other devices may lack the assertion
    try:
        assert_later(holds, message)
    except RuntimeError:
        raise error(message) from None


def check_choice(name: str, value: Any, options: Sequence[str]) -> None:
    if value not in options:
        raise ValueError(f"Invalid value {value!r}: {name} must be one of {', '.join(map(repr, options))}")


def checked_flag(name: str, value: Any) -> bool:
    if type(value) is not bool and not isinstance(value := _scalar(name, value), int | np.bool_):
        raise TypeError(f"{name} must be a bool, got {type(value).__name__}")
    return bool(value)


def checked_float(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """A real number in [low, high], so never NaN."""
    if type(value) is not float and type(value) is not int:
        value = _scalar(name, value)
        if isinstance(value, bool) or not isinstance(value, float | int | numbers.Real | torch.SymFloat | torch.SymInt):
            raise TypeError(f"{name} must be a real number, got {type(value).__name__}")
    number = float(value)
    if not low <= number <= high:
        raise ValueError(f"{name} must be in [{low}, {high}], got {number}")
    return number


def checked_int(name: str, value: Any, low: int | None = 0, high: int | None = None) -> int:
    """An integer in [low, high]."""
    number: Any = value
    if type(value) is not int:
        value = _scalar(name, value)
        if isinstance(value, bool) or not isinstance(value, int | numbers.Integral | torch.SymInt):
            raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
        number = value if isinstance(value, torch.SymInt) else int(value)
    if is_compiling():
        low = low if low is not None and unusual(number < low, f"{name} below {low}") else None
        high = high if high is not None and unusual(number > high, f"{name} above {high}") else None
    if low is not None and number < low:
        raise ValueError(f"{name} must be at least {low}, got {number}")
    if high is not None and number > high:
        raise ValueError(f"{name} must be at most {high}, got {number}")
    return number


def checked_items(name: str, values: Any) -> list[Any]:
    """The items of a list, tuple, array or tensor."""
    if not hasattr(values, "__len__") or isinstance(values, str) or getattr(values, "ndim", 1) == 0:
        raise TypeError(f"{name} must be a sequence of numbers, got {values!r}")
    return list(values)


def checked_host_values(name: str, value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A few numbers, such as image sizes, that may come as a list, an array or a CPU tensor: a tensor on `device`."""
    if not isinstance(value, Tensor):
        try:
            value = _stacked(value, dtype)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"{name} must be a tensor, an array or a list of numbers ({error})") from None
    check_tensor(name, value, ...)
    value = value.detach()
    if not value.is_cpu or device.type == "cpu":
        return value
    # A copy from unpinned memory may wait for the device. torch holds on to the pinned block until it has been read.
    queued = device.type in GPU_TYPES
    staged = torch.empty_like(value, pin_memory=queued and not is_compiling()).copy_(value)
    return staged.to(device, non_blocking=queued)


def _stacked(value: Any, dtype: torch.dtype) -> Tensor:
    """Tensors among the items stay on their device, so none is waited for."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, list | tuple) and any(isinstance(item, Tensor | np.ndarray | list | tuple) for item in value):
        return torch.stack([_stacked(item, dtype) for item in value])
    return torch.tensor(value.tolist() if isinstance(value, np.ndarray) else value, dtype=dtype, device="cpu")


def _scalar(name: str, value: Any) -> Any:
    """torch's own operators take a one-element array or tensor for a number, at the price of a sync."""
    if isinstance(value, np.ndarray) and value.size == 1:
        return value.item()
    if not isinstance(value, Tensor) or value.numel() != 1:
        return value
    refuse_tracing(f"argument {name}")
    if value.requires_grad or forward_ad.unpack_dual(value).tangent is not None:
        raise TypeError(f"{name} is read as a plain number and gets no gradient, but the tensor given requires one")
    return value.item()
