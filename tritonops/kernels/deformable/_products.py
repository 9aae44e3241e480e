"""Batched matrix products whose sums and results are never below float32."""

import functools

import torch
from torch import Tensor

HALVES = (torch.float16, torch.bfloat16)
# The most terms that one product adds up. A library may add them one after another, each rounding by 2**-24 of the sum.
DEPTH, HALF_DEPTH = 512, 16384


def multiply(first: Tensor, second: Tensor, out: Tensor | None = None) -> Tensor:
    """`torch.bmm`, with a long sum cut into blocks that torch then adds as a tree. The result is contiguous."""
    groups, rows, depth = first.shape
    limit, columns = HALF_DEPTH if first.dtype in HALVES else DEPTH, second.shape[2]
    if depth <= limit or first.dtype == torch.float64:
        return _multiply(first, second, out)
    blocks, size = _blocks(depth, limit)
    left, right = _in_blocks(first, 2, blocks, size), _in_blocks(second, 1, blocks, size)
    total, end = torch.sum(_multiply(left, right).view(groups, blocks, rows, columns), 1, out=out), blocks * size
    return total if end == depth else total.add_(_multiply(first[:, :, end:], second[:, end:]))


@functools.lru_cache(256)
def _blocks(depth: int, limit: int) -> tuple[int, int]:
    """Their number and size. Blocks that divide the depth save a product for the rest."""
    fewest = -(-depth // limit)
    blocks = next((count for count in range(fewest, 2 * fewest) if depth % count == 0), depth // limit)
    return blocks, min(depth // blocks, limit)


def _in_blocks(matrices: Tensor, axis: int, blocks: int, size: int) -> Tensor:
    """A batch of the first `blocks` slices of each matrix along `axis`."""
    (groups, rows, columns), strides = matrices.shape, matrices.stride()
    shape = (blocks, size, columns) if axis == 1 else (blocks, rows, size)
    steps = size * strides[axis], *strides[1:]
    if groups == 1:
        return matrices.as_strided(shape, steps)
    return matrices.as_strided((groups, *shape), (strides[0], *steps)).flatten(0, 1)


def _multiply(first: Tensor, second: Tensor, out: Tensor | None = None) -> Tensor:
    """With a float32 result the partial sums are float32 too, whatever torch's flags allow for half results.

    Autocast leaves a call with `out` alone.
    """
    half = first.dtype in HALVES
    if out is None:
        out = first.new_empty(*first.shape[:2], second.shape[2], dtype=torch.float32 if half else first.dtype)
    if not half:
        return torch.bmm(first, second, out=out)
    if first.is_cpu:  # it stands for a device, but has no `out_dtype`. The terms are exact, so the sums are the same.
        return torch.bmm(first.float(), second.float(), out=out)
    return torch.bmm(first, second, out_dtype=torch.float32, out=out)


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
