"""Batched matrix products whose sums and results are never below float32."""

import functools

import torch
from torch import Tensor

HALVES = (torch.float16, torch.bfloat16)
# The most terms that one product adds up. A library may add them one after another, each rounding by 2**-24 of the sum.
DEPTH, HALF_DEPTH = 512, 16384


def multiply(first: Tensor, second: Tensor) -> Tensor:
    """`torch.bmm`, with a long sum cut into blocks that torch then adds as a tree."""
    groups, rows, depth = first.shape
    limit = HALF_DEPTH if first.dtype in HALVES else DEPTH
    if depth <= limit or first.dtype == torch.float64:
        return _multiply(first, second)
    fewest = -(-depth // limit)
    # Blocks that divide the depth save a product for the rest.
    blocks = next((count for count in range(fewest, 2 * fewest) if depth % count == 0), depth // limit)
    size = min(depth // blocks, limit)
    end = blocks * size
    left = first[:, :, :end].unflatten(2, (blocks, size)).transpose(1, 2).flatten(0, 1)
    right = second[:, :end].unflatten(1, (blocks, size)).flatten(0, 1)
    total = _multiply(left, right).view(groups, blocks, rows, second.shape[2]).sum(1)
    return total if end == depth else total.add_(_multiply(first[:, :, end:], second[:, end:]))


def _multiply(first: Tensor, second: Tensor) -> Tensor:
    """With a float32 result the partial sums are float32 too, whatever torch's flags allow for half results."""
    if first.dtype not in HALVES:
        return torch.bmm(first, second)
    if first.is_cpu:  # it stands for a device, but has no `out_dtype`. The terms are exact, so the sums are the same.
        return torch.bmm(first.float(), second.float())
    return torch.bmm(first, second, out_dtype=torch.float32)


def has_half_products(tensor: Tensor) -> bool:
    """Whether it has a half type that `multiply` takes on its device."""
    if tensor.dtype not in HALVES:
        return False
    cuda = torch.backends.cuda
    return _multiplies(tensor.device, tensor.dtype, cuda.matmul.allow_fp16_accumulation, cuda.preferred_blas_library())


@functools.cache
def _multiplies(device: torch.device, dtype: torch.dtype, *_settings: object) -> bool:
    """That depends on the maker, the GPU's age, the build of torch and its settings, and only trying tells."""
    # During a backward pass, torch has AMD's MI200 round float16 operands to bfloat16. No error shows that.
    on_amd = device.type == "cuda" and torch.version.hip
    if on_amd and dtype == torch.float16 and torch.cuda.get_device_properties(device).gcnArchName.startswith("gfx90a"):
        return False
    ones = torch.ones(2, 8, 8, dtype=dtype, device=device)
    try:
        multiply(ones, ones)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return False
    return True
