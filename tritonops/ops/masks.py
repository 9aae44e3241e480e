"""Instance masks: pasting them into an image, and their bounding boxes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritonops._core.checks import check_tensor, checked_float, checked_int
from tritonops._core.dtypes import FLOATS, INTEGERS, WIDE_UNSIGNED
from tritonops._core.sizes import unusual
from tritonops._core.wrapper import operator

MAX_SIDE = 2**23  # pixel centres are exact in float32 up to here
MAX_PIXELS, MAX_PADDING = 2**36, 2**10


def paste_masks(
    masks: Tensor, boxes: Tensor, image_size: Sequence[int], padding: int = 1, *, threshold: float | None = None
) -> Tensor:
    """torchvision's `paste_masks_in_image`: stretches each mask over its box. It takes one launch and no host sync.

    A box that is outside the image, or not finite, gives zeros.

    Args:
        masks: `[N, 1, h, w]`.
        boxes: `[N, 4]` as `(x1, y1, x2, y2)`.
        image_size: `(H, W)`, each at most 2**23 and together at most 2**36 pixels.
        padding: cells of zeros put around each mask, so that its edge fades. The box grows to match. At most 1,024.
        threshold: if given, return where the values are above it.

    Returns:
        `[N, 1, H, W]`: bool with `threshold`; otherwise of the masks' type, and differentiable in them.
    """
    check_tensor("masks", masks, "N", 1, "h", "w", dtypes=FLOATS)
    count, _, rows, columns = masks.shape
    if unusual((rows < 1) | (rows > MAX_SIDE) | (columns < 1) | (columns > MAX_SIDE), "masks of this size"):
        raise ValueError(f"masks must be 1 to {MAX_SIDE} cells high and wide, got shape {list(masks.shape)}")
    check_tensor("boxes", boxes, count, 4)
    height, width = checked_size("image_size", image_size)
    if unusual(height * width > MAX_PIXELS, "an image of more than 2**36 pixels"):
        raise ValueError(f"image_size must have at most 2**36 pixels, got {height} x {width}")
    level = None if threshold is None else checked_float("threshold", threshold)
    if boxes.requires_grad:
        boxes = boxes.detach()
    return _paste_masks(masks, boxes, height, width, checked_int("padding", padding, 0, MAX_PADDING), level)


def masks_to_boxes(masks: Tensor) -> Tensor:
    """The smallest box around each mask's non-zero pixels. It makes no host sync.

    Args:
        masks: `[N, H, W]`, of any real type or bool.

    Returns:
        float32 `[N, 4]`: the first and last column and row, as `(x1, y1, x2, y2)`. An empty mask gives zeros.
    """
    check_tensor("masks", masks, "N", "H", "W", dtypes=(*FLOATS, *INTEGERS, torch.bool, *WIDE_UNSIGNED))
    for side in masks.shape[1:]:
        checked_int("a side of masks", side, 0, MAX_SIDE)
    return _masks_to_boxes(masks.detach())


def checked_size(name: str, size: Any) -> tuple[int, int]:
    if not hasattr(size, "__len__") or getattr(size, "ndim", 1) == 0 or len(size) != 2:
        raise ValueError(f"{name} must be a pair (height, width), got {size!r}")
    height, width = size
    return checked_int(name, height, 0, MAX_SIDE), checked_int(name, width, 0, MAX_SIDE)


@operator("masks.masks", "_ _ _")
def _masks_to_boxes(masks: Tensor) -> Tensor:
    return masks.new_empty(masks.shape[0], 4, dtype=torch.float32)


@operator("masks.masks", "N 1 _ _, N 4")
def _paste_masks(
    masks: Tensor, boxes: Tensor, height: int, width: int, padding: int, threshold: float | None
) -> Tensor:
    return masks.new_empty(masks.shape[0], 1, height, width, dtype=masks.dtype if threshold is None else torch.bool)


@operator("masks.masks", "N 1 _ _, N 4", kind="backward")
def _paste_masks_backward(grad: Tensor, boxes: Tensor, rows: int, columns: int, padding: int) -> Tensor:
    return grad.new_empty(grad.shape[0], 1, rows, columns)


def _save_boxes(ctx: Any, inputs: tuple[Any, ...], _output: Tensor) -> None:
    masks, boxes, _, _, padding, _ = inputs
    ctx.save_for_backward(boxes)
    ctx.options = (*masks.shape[2:], padding)


_paste_masks.register_autograd(
    lambda ctx, grad: (_paste_masks_backward(grad, *ctx.saved_tensors, *ctx.options),), _save_boxes
)
