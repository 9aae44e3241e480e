"""The tensors inside nested arguments and results."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

ALIGNMENT = 16  # Triton compiles anew for a pointer that isn't a multiple of this; more of an offset doesn't matter


class Record:
    """The base of our own dataclasses that hold tensors."""


def map_tensors(function: Callable[[Any], Any], value: Any, kind: type = Tensor) -> Any:
    """Applies `function` to every tensor, or every value of another `kind`, in lists, tuples, dicts and records."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, Record):
        return type(value)(**map_tensors(function, vars(value), kind))
    if isinstance(value, dict):
        return {key: map_tensors(function, item, kind) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item, kind) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, value)
    return found


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of storage lie from a tensor's first to its last."""
    return 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True)) if all(shape) else 0


def moved(value: Any, device: torch.device | str, copy: bool = False) -> Any:
    """`value` with its tensors on `device`. Unlike `.to`, this keeps gaps, zero strides and misalignment.

    An argument that is a `torch.device`, as `decode_rle` takes, moves too.
    """
    target = torch.device(device)

    def move(tensor: Tensor) -> Tensor:
        if not copy and tensor.device.type == target.type and target.index in (None, tensor.device.index):
            return tensor
        offset = tensor.storage_offset() % ALIGNMENT if tensor.numel() else 0
        length = offset + span(tensor.shape, tensor.stride())
        flat = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        flat.set_(tensor.untyped_storage(), tensor.storage_offset() - offset if length else 0, (length,), (1,))
        result = flat.to(target, copy=True).as_strided(tensor.shape, tensor.stride(), offset)
        return result.detach().requires_grad_(tensor.requires_grad)

    return map_tensors(lambda _: target, map_tensors(move, value), torch.device)
