"""torchvision reads 0 at an infinite offset, as half precision can give, where our operator gives NaN."""

from typing import Any

import torch
from torch import Tensor

from tritonops.ops import deform_conv


def deform_conv2d(input: Tensor, offset: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if isinstance(offset, Tensor) and offset.is_floating_point():
        largest = torch.finfo(offset.dtype).max
        offset = offset.clamp(-largest, largest)
    return deform_conv.deform_conv2d(input, offset, *args, **kwargs)
