"""How much instance masks overlap, and NMS by that."""

import torch
from torch import Tensor

from tritonops._core.checks import check_tensor, checked_float, detached
from tritonops._core.dtypes import FLOATS, INTEGERS
from tritonops._core.sizes import differ
from tritonops._core.wrapper import operator, unknown_size
from tritonops.ops.nms import LABEL_TYPES, check_candidate_count
from tritonops.ops.packed_masks import PackedMasks, checked_shape, words_of


def mask_iou(masks1: Tensor | PackedMasks, masks2: Tensor | PackedMasks, *, crowd: Tensor | None = None) -> Tensor:
    """The IoU of every pair of masks, from exact counts of pixels. It makes no host sync.

    A dense mask is set where it is above 0. It is packed first, so pack it yourself if you use it again.

    Args:
        masks1: `[N, H, W]`, dense or packed.
        masks2: `[M, H, W]`, likewise. Either may also be `decode_rle([])`.
        crowd: `[M]` bool or integers. Where it is set the divisor is the first mask's area, as with COCO's `iscrowd`.

    Returns:
        float32 `[N, M]`. An empty divisor gives 0.
    """
    count1, height, width = checked_shape("masks1", masks1)
    count2, rows, columns = checked_shape("masks2", masks2)
    check_candidate_count("masks1", count1)
    check_candidate_count("masks2", count2)
    # `decode_rle` can't know the size of an image without objects.
    if _has_no_size(masks1):
        masks1, height, width = masks2[:0], rows, columns
    elif _has_no_size(masks2):
        masks2 = masks1[:0]
    elif differ(rows, height) or differ(columns, width):
        raise ValueError(f"masks2 must have the size of masks1, {height} x {width}, got {rows} x {columns}")
    if crowd is not None:
        check_tensor("crowd", crowd, count2, dtypes=(torch.bool, *INTEGERS))
    words1 = words_of(masks1, height, width)
    words2 = words1 if masks2 is masks1 else words_of(masks2, height, width)
    return _mask_iou(words1, words2, height, width, crowd)


def _has_no_size(masks: Tensor | PackedMasks) -> bool:
    return isinstance(masks, PackedMasks) and (masks._height, masks._width) == (0, 0) and len(masks) == 0


def mask_nms(masks: Tensor | PackedMasks, scores: Tensor, iou_threshold: float, labels: Tensor | None = None) -> Tensor:
    """Greedy non-maximum suppression by `mask_iou`, with the order and the ties of `nms`.

    Args:
        masks: `[N, H, W]`, dense or packed. A dense mask is set where it is above 0. An empty one overlaps nothing.
        scores: `[N]`.
        iou_threshold: in [0, 1]. A mask is dropped if its IoU with a kept one is above it.
        labels: `[N]` categories, as in `batched_nms`. Only masks of the same category suppress each other.

    Returns:
        int64 `[K]`: the indices of the kept masks, by falling score. Reading `K` costs one host sync.
    """
    count, height, width = checked_shape("masks", masks)
    check_candidate_count("masks", count)
    check_tensor("scores", scores, count, dtypes=FLOATS + INTEGERS)
    iou_threshold = checked_float("iou_threshold", iou_threshold, 0, 1)
    if labels is not None:
        check_tensor("labels", labels, count, dtypes=LABEL_TYPES)
    return _mask_nms(words_of(masks, height, width), detached(scores), height, width, iou_threshold, labels)


@operator("masks.mask_overlap", "N S, M S, M")
def _mask_iou(masks1: Tensor, masks2: Tensor, height: int, width: int, crowd: Tensor | None) -> Tensor:
    return masks1.new_empty(masks1.shape[0], masks2.shape[0], dtype=torch.float32)


@operator("masks.mask_overlap", "N _, N, N", syncs=True)
def _mask_nms(
    masks: Tensor, scores: Tensor, height: int, width: int, iou_threshold: float, labels: Tensor | None
) -> Tensor:
    return masks.new_empty(unknown_size(), dtype=torch.int64)
