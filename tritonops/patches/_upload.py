"""Sending a few numbers to the device without waiting for it."""

from typing import Any

import torch
from torch import Tensor

from tritonops._core.routing import GPU_TYPES


def upload(numbers: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.tensor(numbers, device=device)` waits for all queued work. A copy from pinned memory joins the queue."""
    staged = torch.as_tensor(numbers, dtype=dtype)
    if staged.is_cpu and device.type in GPU_TYPES and not torch.compiler.is_compiling():
        staged = staged.pin_memory()  # torch holds on to the block until it has been read
    # The host may read its own memory at once, so a copy from a device to there must have finished.
    return staged.to(device, non_blocking=device.type in GPU_TYPES or staged.device == device)


def may_upload(value: Tensor, *_args: Any, **_kwargs: Any) -> bool:
    """A CUDA graph would replay an upload from memory that has since been freed."""
    return torch.compiler.is_compiling() or not (value.is_cuda and torch.cuda.is_current_stream_capturing())


def are_numbers(values: Any) -> bool:
    """Libraries also take tensors for such constants, which may be on the device already or need a gradient."""
    return isinstance(values, list | tuple) and all(isinstance(value, int | float) for value in values)
