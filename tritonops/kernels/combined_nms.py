"""TensorFlow's multi-class NMS: every class of every image is a list of its own, and the survivors are merged."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops._dtypes import compute_dtype
from tritonops.kernels._lists import list_and_start, list_grid
from tritonops.kernels._math import maximum, minimum
from tritonops.kernels._ranking import descending_order
from tritonops.kernels.boxes import load_four
from tritonops.kernels.nms import nms_padded

BLOCK = tl.constexpr(128)


@triton.jit(do_not_specialize=["limit", "list_stride", "stride"], do_not_specialize_on_alignment=["scores"])
def _pool_kernel(scores, survivors, pooled, limit, list_stride, stride) -> None:
    """The score of each slot of `survivors` [lists, limit]. An unused one gets -inf, which no survivor has."""
    row, first = list_and_start(limit, BLOCK)
    slot = first + tl.arange(0, BLOCK)
    box = tl.load(survivors + row * limit + slot, slot < limit, -1)
    score = tl.load(scores + row * list_stride + box * stride, box >= 0).to(pooled.dtype.element_ty)
    tl.store(pooled + row * limit + slot, tl.where(box >= 0, score, float("-inf")), slot < limit)


@triton.jit(
    do_not_specialize=["pool", "limit", "total", "clip", "box_image", "box_row", "box_class", "box_column"],
    do_not_specialize_on_alignment=["boxes"],
)
def _merge_kernel(
    boxes, survivors, pooled, order, out_boxes, out_scores, out_classes, out_counts,
    pool, limit, total, clip, box_image, box_row, box_class, box_column,
) -> None:  # fmt: skip
    """Writes the best `total` of an image's `pool` slots, then zeros."""
    image, first = list_and_start(total, BLOCK)
    rank = first + tl.arange(0, BLOCK)
    survivors, pooled, order = survivors + image * pool, pooled + image * pool, order + image * pool
    slot = tl.load(order + rank, rank < pool, 0)
    box = tl.load(survivors + slot, (rank < pool) & (rank < total), -1)
    found, label = box >= 0, slot // limit

    boxes += image * box_image + box * box_row + label * box_class
    corners = load_four(boxes, box_column, found, out_boxes.dtype.element_ty)
    row = image * total + rank
    for i in tl.static_range(4):
        corner = corners[i]
        if clip != 0:
            corner = maximum(minimum(corner, 1.0), 0.0)
        tl.store(out_boxes + 4 * row + i, tl.where(found, corner, 0), rank < total)
    tl.store(out_scores + row, tl.load(pooled + slot, found, 0), rank < total)
    tl.store(out_classes + row, tl.where(found, label, 0), rank < total)

    # Detections come first, so just one row is the last of them; or, with none, the first row stands in for it.
    follows = (rank + 1 < pool) & (rank + 1 < total)
    followed = tl.load(survivors + tl.load(order + rank + 1, follows, 0), follows, -1) >= 0
    tl.store(out_counts + image + 0 * rank, rank + found, (found | (rank == 0)) & ~followed)


def combined_nms(
    boxes: Tensor, scores: Tensor, per_class: int, total: int, iou_threshold: float, score_threshold: float, clip: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    images, count, classes = scores.shape
    new = scores.new_empty if scores.numel() and total else scores.new_zeros
    outputs = (
        new(images, total, 4, dtype=compute_dtype(boxes)),
        new(images, total, dtype=compute_dtype(scores)),
        new(images, total, dtype=torch.float32),
        new(images, dtype=torch.int32),
    )
    if not (scores.numel() and total):
        return outputs

    # No class can place more than `total` boxes, so none looks for more.
    limit = min(per_class, total, count)
    class_boxes, class_scores = boxes.transpose(1, 2).flatten(0, 1), scores.mT.flatten(0, 1).contiguous()
    survivors, _ = nms_padded(class_boxes, class_scores, iou_threshold, limit, None, score_threshold, "unordered")
    pooled = outputs[1].new_empty(images, classes * limit)
    _pool_kernel[list_grid(images * classes, limit, BLOCK.value)](
        class_scores, survivors, pooled, limit, *class_scores.stride()
    )
    _merge_kernel[list_grid(images, total, BLOCK.value)](
        boxes, survivors, pooled, descending_order(pooled), *outputs, classes * limit, limit, total, int(clip),
        *boxes.expand(-1, -1, classes, -1).stride(),
    )  # fmt: skip
    return outputs
