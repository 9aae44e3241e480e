"""Instance masks at a bit for each pixel."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tritonops._core.checks import check_tensor, checked_float, detached, no_boxes_as
from tritonops._core.dtypes import NUMBERS
from tritonops._core.sizes import unusual
from tritonops._core.tensors import Record
from tritonops._core.wrapper import operator
from tritonops.kernels.masks.outputs import empty_words, record_length
from tritonops.ops.masks import MAX_SIDE, checked_size

MAX_PIXELS = 2**30  # the kernels number a mask's pixels in 32 bits
MASK_TYPES = (torch.bool, *NUMBERS)


@dataclass(frozen=True, eq=False, repr=False)
class PackedMasks(Record):
    """Masks `[N, H, W]` at a bit for each pixel, as `pack_masks` and `decode_rle` return them.

    Index it as you would the first dimension of a tensor. The result is always a `PackedMasks`, of one mask for an
    integer. Only a bool tensor as the index costs a host sync. The layout is private, so store masks as RLE.
    """

    _words: Tensor
    _height: int
    _width: int

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self._words.shape[0], self._height, self._width))

    @property
    def device(self) -> torch.device:
        return self._words.device

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "PackedMasks":
        """The same masks on `device`."""
        return PackedMasks(self._words.to(device=device, non_blocking=non_blocking), self._height, self._width)

    def area(self) -> Tensor:
        """int64 `[N]`: how many pixels of each mask are set. Packing has counted them, so it reads no pixel."""
        bands = (self._height + 31) // 32
        return self._words[:, 2 * bands : 3 * bands].sum(1)

    def __len__(self) -> int:
        return self._words.shape[0]

    def __iter__(self) -> Iterator["PackedMasks"]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> "PackedMasks":
        if isinstance(index, tuple) or getattr(index, "ndim", 0) > 1:
            raise IndexError("PackedMasks takes one index, of at most one dimension, which chooses whole masks")
        if isinstance(index, Tensor) and not index.dim():
            index = index[None]  # torch would wait for its value
        words = self._words[index, :]  # so that torch can't take a list for one index of each dimension
        if words.dim() > 2:
            raise IndexError(f"an index of PackedMasks must choose masks, got {index!r:.80}")
        return PackedMasks(torch.atleast_2d(words), self._height, self._width)

    def __repr__(self) -> str:
        return f"PackedMasks(shape={list(self.shape)}, device='{self.device}')"


torch.export.register_dataclass(PackedMasks, serialized_type_name="tritonops.PackedMasks")


def pack_masks(
    masks: Tensor, *, size: Sequence[int] | None = None, threshold: float = 0.0, boxes: Tensor | None = None
) -> PackedMasks:
    """Resizes, thresholds and crops masks, and packs them to bits. It takes one launch and no host sync.

    The resized values are never stored. They are computed in float32, or in float64 for such masks.

    Args:
        masks: `[N, h, w]` logits, probabilities, integers or bool.
        size: `(H, W)`, to resize as `interpolate(mode="bilinear", align_corners=False)` does. Each is at most 2**23,
            and together they are at most 2**30 pixels.
        threshold: a pixel is set where its value is above this, so never where it is NaN.
        boxes: `[N, 4]` as `(x1, y1, x2, y2)`, in pixels of the result. A mask keeps only the pixels with
            `x1 <= x < x2` and `y1 <= y < y2`, and none if its box isn't finite.

    Returns:
        `PackedMasks` of shape `[N, H, W]`.
    """
    check_tensor("masks", masks, "N", "h", "w", dtypes=MASK_TYPES)
    count, height, width = masks.shape
    check_mask_size("masks", height, width)
    if size is not None:
        is_empty = height * width == 0
        height, width = checked_size("size", size)
        check_mask_size("size", height, width)
        if unusual(is_empty & (height * width > 0), "masks without pixels"):
            raise ValueError(f"masks must have pixels to be resized, got shape {list(masks.shape)}")
    if boxes is not None:
        check_tensor("boxes", boxes := no_boxes_as(boxes, 4), count, 4)
        boxes = detached(boxes)
    words = _pack_masks(detached(masks), height, width, checked_float("threshold", threshold), boxes)
    return PackedMasks(words, height, width)


def unpack_masks(packed: PackedMasks) -> Tensor:
    """Packed masks as a bool tensor. It makes no host sync.

    Args:
        packed: of shape `[N, H, W]`.

    Returns:
        bool `[N, H, W]`.
    """
    if not isinstance(packed, PackedMasks):
        raise TypeError(f"packed must be a PackedMasks, got {type(packed).__name__}")
    _, height, width = checked_shape("packed", packed)
    return _unpack_masks(packed._words, height, width)


def check_mask_size(name: str, height: int, width: int) -> None:
    if unusual((height > MAX_SIDE) | (width > MAX_SIDE) | (height * width > MAX_PIXELS), "masks of this size"):
        raise ValueError(f"{name} must be at most 2**23 pixels a side and 2**30 in all, got {height} x {width}")


def checked_shape(name: str, masks: Tensor | PackedMasks) -> tuple[int, int, int]:
    """Of an argument that takes dense or packed masks."""
    if isinstance(masks, PackedMasks):
        check_tensor(name, masks._words, "N", record_length(masks._height, masks._width), dtypes=(torch.int32,))
        return masks._words.shape[0], masks._height, masks._width
    if not isinstance(masks, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor or a PackedMasks, got {type(masks).__name__}")
    check_tensor(name, masks, "N", "H", "W", dtypes=MASK_TYPES)
    count, height, width = masks.shape
    check_mask_size(name, height, width)
    return count, height, width


def words_of(masks: Tensor | PackedMasks, height: int, width: int) -> Tensor:
    """What operators take, for masks that have been checked. A dense mask is set where it is above 0."""
    return masks._words if isinstance(masks, PackedMasks) else _pack_masks(detached(masks), height, width, 0.0, None)


@operator("masks.packed_masks", "N _ _, N 4")
def _pack_masks(masks: Tensor, height: int, width: int, threshold: float, boxes: Tensor | None) -> Tensor:
    return empty_words(masks, masks.shape[0], height, width)


@operator("masks.packed_masks", "N _")
def _unpack_masks(masks: Tensor, height: int, width: int) -> Tensor:
    return masks.new_empty(masks.shape[0], height, width, dtype=torch.bool)
