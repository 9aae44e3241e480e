"""Tensors to NumPy arrays and back."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def to_numpy(value: Any) -> Any:
    """Tensors become read-only arrays, also inside lists; bfloat16, which NumPy lacks, becomes float32."""
    if isinstance(value, list | tuple):
        return [to_numpy(item) for item in value]
    if not isinstance(value, Tensor):
        return value
    array = (value.cpu().float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    array.flags.writeable = False  # it may share the caller's memory
    return array


def from_numpy(result: Any, promised: Any) -> Any:
    """Gives the reference's result the types, device and strides of the `promised` tensors."""
    if not isinstance(promised, Tensor):
        return type(promised)(from_numpy(*pair) for pair in zip(result, promised, strict=True))
    array = np.asarray(result)
    if not array.flags.writeable or any(step < 0 for step in array.strides):
        array = array.copy()
    tensor = torch.from_numpy(array)
    if tensor.shape != promised.shape:  # it has an `unknown_size`
        promised = promised.new_empty(tensor.shape)
    layouts = [(t.dtype, t.device, t.stride()) for t in (tensor, promised)]
    return tensor if array.flags.owndata and layouts[0] == layouts[1] else promised.copy_(tensor)
