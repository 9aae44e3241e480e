"""Masks from prototypes, and their IoU, without full-size floats. The parameters keep Ultralytics' names."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from tritonops.ops import mask_overlap
from tritonops.ops.packed_masks import PackedMasks, pack_masks, unpack_masks
from tritonops.patches._engine import Refusal
from tritonops.patches._upload import upload

STRIDE = 4  # input pixels to a cell of the prototypes
LOGITS_AT_ONCE = 1 << 24
FAR = 1e9  # where an infinite corner is put, since to `pack_masks` it would be no box
UNDER_ONE = 1 - 2**-24


def process_mask(
    protos: Tensor, masks_in: Tensor, bboxes: Tensor, shape: Sequence[int], upsample: bool = False
) -> Tensor:
    if upsample:
        return _drawn(protos, masks_in, bboxes, shape)
    size = protos.shape[1:]
    scales = [size[1] / shape[1], size[0] / shape[0]] * 2
    return _drawn(protos, masks_in, bboxes * upload(scales, torch.float32, bboxes.device), size)


def process_mask_native(
    protos: Tensor, masks_in: Tensor, bboxes: Tensor, shape: Sequence[int], *, refines: bool = True
) -> Tensor:
    """The picture lies in the middle of the padded input.

    Since 8.4.175 the logits are first refined, until the picture's edges fall between two cells.
    """
    cells = protos.shape[1:]
    window = _picture_in([STRIDE * side for side in cells], shape)
    factor = STRIDE // math.gcd(STRIDE, *(end for span in window for end in (span.start, span.stop))) if refines else 1
    return _drawn(protos, masks_in, bboxes, shape, factor, _picture_in([factor * side for side in cells], shape))


def _picture_in(frame: Sequence[int], picture: Sequence[int]) -> list[slice]:
    scale = min(outer / inner for outer, inner in zip(frame, picture, strict=True))
    sides = [max(round(side * scale), 1) for side in picture]
    return [slice((outer - side) // 2, (outer + side) // 2) for outer, side in zip(frame, sides, strict=True)]


def _drawn(
    protos: Tensor, coefficients: Tensor, boxes: Tensor, size: Sequence[int], factor: int = 1,
    window: Sequence[slice] = (),
) -> Tensor:  # fmt: skip
    def of(some: Tensor, corners: Tensor) -> Tensor:
        logits = (some @ basis).unflatten(1, protos.shape[1:])
        if factor > 1:
            logits = interpolate(logits[None], scale_factor=factor, mode="bilinear")[0]
        return unpack_masks(pack_masks(logits[(..., *window)], size=size, boxes=corners))

    basis, limits = protos.flatten(1).float(), boxes.to(protos.device, torch.float32).clamp(-FAR, FAR)
    step = max(LOGITS_AT_ONCE // (basis.shape[1] * factor**2), 1)
    parts = [*map(of, coefficients.split(step), limits.split(step))]
    return (parts[0] if len(parts) == 1 else torch.cat(parts)).view(torch.uint8)


def has_masks(protos: Tensor, masks_in: Tensor, bboxes: Tensor, *_args: object, **_kwargs: object) -> bool:
    """Ultralytics spreads a single box over all masks."""
    return 0 < len(masks_in) == len(bboxes)


def keeps_their_size(
    protos: Tensor, masks_in: Tensor, bboxes: Tensor, shape: Any, upsample: bool = False, *_args: Any, **_kwargs: Any
) -> bool:
    return not upsample


def mask_iou(mask1: Tensor, mask2: Tensor, eps: float = 1e-7) -> Tensor:
    """It also takes soft masks, so one sync asks whether these are."""
    packed = [_packed(masks) for masks in (mask1, mask2)]
    overlaps = mask_overlap.mask_iou(*packed)
    # The sizes of a mask's values add up to its number of values from 1 up only if all are 0 or 1.
    excess = [
        torch.linalg.vector_norm(dense, 1, 1) != bits.area() for dense, bits in zip((mask1, mask2), packed, strict=True)
    ]
    if torch.cat(excess).any():
        raise Refusal
    return overlaps


def _packed(masks: Tensor) -> PackedMasks:
    """Their shape is lost, but any rows will do."""
    return pack_masks(masks.unflatten(1, (math.gcd(masks.shape[1], 512), -1)), threshold=UNDER_ONE)


def are_plain_floats(mask1: Tensor, mask2: Tensor, eps: float = 1e-7) -> bool:
    """In other types, and under autocast, Ultralytics rounds or wraps around. Its IoU has a gradient."""
    return (
        eps == 1e-7
        and all(masks.dtype == torch.float32 and masks.dim() == 2 and masks.numel() for masks in (mask1, mask2))
        and not (torch.is_grad_enabled() and (mask1.requires_grad or mask2.requires_grad))
        and not torch.is_autocast_enabled(mask1.device.type)
        and not torch.compiler.is_compiling()
    )
