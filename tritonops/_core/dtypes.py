"""The types in which operators compute."""

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)  # torch has little arithmetic for these
NUMBERS = FLOATS + INTEGERS + WIDE_UNSIGNED
EXACT_CELLS = 2**24  # up to here a float32 position can tell a map's cells apart


def compute_dtype(*tensors: Tensor) -> torch.dtype:
    """float64 if any tensor has it; float32 for everything else, integers included."""
    for tensor in tensors:
        if tensor.dtype is torch.float64:
            return torch.float64
    return torch.float32
