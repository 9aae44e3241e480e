"""A patch is never the slower choice: where no kernel of ours runs, the library may be the better one."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from tritonops._core import routing


def device_without_kernels(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """The type of the call's device, unless it has kernels or the user has chosen a backend."""
    if routing.choice.name != "auto":
        return None
    found = _device_type(args) or _device_type(kwargs.values())
    return None if found in routing.GPU_TYPES else found


def cannot_run_there(error: RuntimeError) -> bool:
    """In the words of torch's dispatcher, and of MMCV's."""
    return isinstance(error, NotImplementedError) or "implementation for device" in str(error)


def _device_type(values: Iterable[Any]) -> str | None:
    """The first that isn't the CPU, since sizes and labels may stay there."""
    found = None
    for value in values:
        if isinstance(value, Tensor):
            if not value.is_cpu:
                return "cuda" if value.is_cuda else value.device.type  # `.device` makes an object
            found = "cpu"
        elif isinstance(value, list | tuple | dict):
            inner = _device_type(value.values() if isinstance(value, dict) else value)
            if inner not in (None, "cpu"):
                return inner
            found = found or inner
    return found
