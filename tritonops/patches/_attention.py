"""Deformable attention as the libraries' modules and cores call it."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritonops._core import routing
from tritonops.ops.attention import attend_from_offsets
from tritonops.patches._engine import twice_differentiable
from tritonops.patches._engine.parts import Function

Shapes = Tensor | Sequence[Sequence[int]]


def nearest_shapes(value: Tensor, on_device: Tensor | None, on_host: Shapes | None) -> Tensor:
    """The shapes come twice. A kernel takes those on the device, which saves an upload; the reference the others."""
    uses_device = torch.compiler.is_compiling() or routing.uses_kernel(routing.choice.name, value.device)
    return torch.as_tensor(on_device if on_host is None or (uses_device and on_device is not None) else on_host)


def by_level(levels: int, locations: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Some releases give levels and points one axis, in either or both."""
    return (
        locations.unflatten(3, (levels, -1)) if locations.dim() == 5 else locations,
        weights.unflatten(3, (levels, -1)) if weights.dim() == 4 else weights,
    )


def attend(
    module: Any, core: Function, sizes: tuple[int, int, int], query: Tensor, cells: Tensor, padding: Tensor | None,
    references: Tensor, shapes: Tensor, starts: Tensor | None, strict: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """A module with Deformable DETR's four linear layers, for `sizes` heads, levels and points. Also gives the logits.

    `core(value, locations, weights)` is the library's, for second derivatives.
    """
    value = module.value_proj(cells)
    value = (value if padding is None else value.masked_fill(padding[..., None], 0)).unflatten(2, (sizes[0], -1))
    offsets = module.sampling_offsets(query).unflatten(2, (*sizes, 2))
    logits = module.attention_weights(query).unflatten(2, sizes)
    references = references.expand(*query.shape[:2], -1, -1)
    attended = _fused(functools.partial(_unfused, core), value, shapes, starts, references, offsets, logits, strict)
    return module.output_proj(attended), logits


def softmax_over_samples(logits: Tensor) -> Tensor:
    return logits.flatten(3).softmax(-1).view(logits.shape)


_fused = twice_differentiable(attend_from_offsets)


def _unfused(
    core: Function, value: Tensor, shapes: Tensor, _starts: Any, references: Tensor, offsets: Tensor, logits: Tensor,
    _strict: bool,
) -> Tensor:  # fmt: skip
    centres, sides = references[:, :, None, :, None].tensor_split([2], -1)
    steps = sides / (2 * offsets.shape[4]) if sides.shape[-1] else 1 / shapes.to(offsets).flip(1)[:, None]
    return core(value, centres + offsets * steps, softmax_over_samples(logits))
