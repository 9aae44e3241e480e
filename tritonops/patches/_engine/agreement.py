"""Whether our result is a library's, but for rounding."""

import math
from typing import Any

import torch
from torch import Tensor

from tritonops._core.dtypes import compute_dtype
from tritonops._core.tensors import tensors_in

TOLERANCE = 1e-4
SHAKE = 1e-4  # far above float32's rounding, in which some of our decisions are made whatever the inputs' type


def agree(ours: Any, theirs: Any, tolerance: float = TOLERANCE, strays: float = 0.0) -> bool:
    """Floats may differ by `tolerance` times their tensor's largest. Of other elements, a share of `strays` may."""
    if isinstance(theirs, dict):
        return (
            isinstance(ours, dict)
            and list(ours) == list(theirs)
            and agree([*ours.values()], [*theirs.values()], tolerance, strays)
        )
    if isinstance(theirs, list | tuple):
        alike = isinstance(ours, list | tuple) and len(ours) == len(theirs)
        return alike and all(agree(one, other, tolerance, strays) for one, other in zip(ours, theirs, strict=True))
    if not (isinstance(ours, Tensor) and isinstance(theirs, Tensor)):
        return type(ours) is type(theirs) and ours == theirs
    if (ours.shape, ours.device) != (theirs.shape, theirs.device):
        return False
    if not (theirs.is_floating_point() and theirs.numel()):
        return int((ours != theirs).count_nonzero()) <= math.ceil(strays * theirs.numel())
    ours, theirs = (tensor.detach().to(compute_dtype(ours, theirs)) for tensor in (ours, theirs))
    largest = theirs.abs().nan_to_num_(0, 0).max().item()
    return torch.allclose(ours, theirs, 0, tolerance * largest, equal_nan=True)


def tolerance_for(arguments: Any) -> float:
    """A library computes in the type of its inputs."""
    steps = [torch.finfo(tensor.dtype).eps for tensor in tensors_in(arguments) if tensor.is_floating_point()]
    return max([TOLERANCE, *(4 * step for step in steps)])


def shaken(seed: int, tensor: Tensor) -> Tensor:
    """In float64 and slightly moved, so that no two values are tied and none is on a threshold."""
    device = torch.device("cpu") if tensor.device.type == "mps" else tensor.device  # which has no float64
    noise = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64, device="cpu")
    return tensor.detach().to(device).double() * (1 - SHAKE * noise).to(device)
