"""Batched matrix products whose sums and results are never below float32."""

import functools

import torch
from torch import Tensor

HALVES = (torch.float16, torch.bfloat16)


def multiply(first: Tensor, second: Tensor) -> Tensor:
    """With a float32 result the partial sums are float32 too, whatever torch's flags allow for half results."""
    if first.dtype not in HALVES:
        return torch.bmm(first, second)
    if first.is_cpu:  # it stands for a device, but has no `out_dtype`. The terms are exact, so the sums are the same.
        return torch.bmm(first.float(), second.float())
    return torch.bmm(first, second, out_dtype=torch.float32)


def has_half_products(tensor: Tensor) -> bool:
    """Whether it has a half type that `multiply` takes on its device."""
    return tensor.dtype in HALVES and _multiplies(tensor.device, tensor.dtype)


@functools.cache
def _multiplies(device: torch.device, dtype: torch.dtype) -> bool:
    """That depends on the maker, the GPU's age and the build of torch, and only trying tells."""
    ones = torch.ones(2, 8, 8, dtype=dtype, device=device)
    try:
        multiply(ones, ones)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return False
    return True
