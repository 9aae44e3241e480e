"""TensorFlow's multi-class NMS: every class of every image is a list of its own, and the survivors are merged."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from tritonops._core.dtypes import compute_dtype
from tritonops.kernels.boxes._loading import load_four
from tritonops.kernels.common.arithmetic import cdiv, maximum, minimum
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.lists import list_and_start, list_grid
from tritonops.kernels.common.ranking import (
    descending_order,
    empty_keys,
    order_of_keys,
    score_keys,
    widen_scores,
    worth_counting,
)
from tritonops.kernels.common.views import Matrices, Matrix
from tritonops.kernels.nms._greedy import Geometry
from tritonops.kernels.nms.nms import MAX_CANDIDATES, nms_padded

BLOCK, CLASSES = tl.constexpr(128), tl.constexpr(16)


class ClassBoxes(NamedTuple):
    """[B, N, classes, 4]."""

    data: Any
    image_stride: Any
    row_stride: Any
    class_stride: Any
    column_stride: Any


@kernel(unit=["scores.column_stride"])
def _by_class_kernel(scores, class_scores, keys, count, classes) -> None:
    """Transposes `scores` [B, count, classes] into a list for each class, and makes their keys if asked."""
    row, first = list_and_start(count, BLOCK)
    class_blocks = tl.cdiv(classes, CLASSES)
    image, label = row // class_blocks, row % class_blocks * CLASSES + tl.arange(0, CLASSES)[:, None]
    box = (first + tl.arange(0, BLOCK)).to(tl.int64)
    inside = (label < classes) & (box < count)
    at = scores.data + image * scores.batch_stride + box * scores.row_stride + label * scores.column_stride
    score, place = widen_scores(tl.load(at, inside)), (image * classes + label) * count + box
    tl.store(class_scores + place, score, inside)
    if keys is not None:
        tl.store(keys + place, score_keys(score), inside)


@kernel()
def _pool_kernel(class_scores, survivors, pooled, count, limit) -> None:
    """The score of each slot of `survivors` [lists, limit]. An unused one gets -inf, which no survivor has."""
    row, first = list_and_start(limit, BLOCK)
    slot = first + tl.arange(0, BLOCK)
    box = tl.load(survivors + row * limit + slot, slot < limit, -1)
    score = tl.load(class_scores + row * count + box, box >= 0)
    tl.store(pooled + row * limit + slot, tl.where(box >= 0, score, float("-inf")), slot < limit)


@kernel()
def _merge_kernel(
    boxes, survivors, pooled, order, out_boxes, out_scores, out_classes, out_counts, pool, limit, total, clip
) -> None:
    """Writes the best `total` of an image's `pool` slots, then zeros."""
    image, first = list_and_start(total, BLOCK)
    rank = first + tl.arange(0, BLOCK)
    survivors, pooled, order = survivors + image * pool, pooled + image * pool, order + image * pool
    slot = tl.load(order + rank, rank < pool, 0)
    box = tl.load(survivors + slot, (rank < pool) & (rank < total), -1)
    found, label = box >= 0, slot // limit

    at = boxes.data + image * boxes.image_stride + box * boxes.row_stride + label * boxes.class_stride
    corners = load_four(at, boxes.column_stride, found, out_boxes.dtype.element_ty)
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


def _outputs(
    new: Callable[..., Tensor], boxes: Tensor, scores: Tensor, width: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    images = scores.shape[0]
    return (
        new(images, width, 4, dtype=compute_dtype(boxes)),
        new(images, width, dtype=compute_dtype(scores)),
        new(images, width, dtype=torch.float32),
        new(images, dtype=torch.int32),
    )


def combined_nms(
    boxes: Tensor,
    scores: Tensor,
    max_per_class: int,
    max_output: int,
    iou_threshold: float,
    score_threshold: float,
    clip: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    images, count, classes = scores.shape
    if not (scores.numel() and max_output):
        return _outputs(scores.new_zeros, boxes, scores, max_output)

    # No class can place more than `max_output` boxes, so none looks for more.
    limit = min(max_per_class, max_output, count)
    lists = images * classes
    class_scores = scores.new_empty(lists, count, dtype=compute_dtype(scores))
    # Lists that go in rounds are sorted there, which bounds the memory.
    presorted = not worth_counting(lists, count) and lists * count <= MAX_CANDIDATES
    keys = empty_keys(scores, lists, count, class_scores.dtype) if presorted else None
    _by_class_kernel.launch(
        list_grid(images * cdiv(classes, CLASSES.value), count, BLOCK.value),
        Matrices(scores, *scores.stride()), class_scores, keys, count, classes,
    )  # fmt: skip
    shared = boxes.shape[2] == 1
    survivors, _ = nms_padded(
        boxes.select(2, 0) if shared else boxes.transpose(1, 2).flatten(0, 1), class_scores, iou_threshold, limit, None,
        score_threshold, geometry=Geometry(unordered=True), order=None if keys is None else order_of_keys(keys),
    )  # fmt: skip
    pooled = class_scores.new_empty(images, classes * limit)
    _pool_kernel.launch(list_grid(lists, limit, BLOCK.value), class_scores, survivors, pooled, count, limit)
    order = descending_order(Matrix(pooled, classes * limit, 1), images, classes * limit)
    outputs = _outputs(scores.new_empty, boxes, scores, max_output)  # only now, so that the device starts sooner
    image_stride, row_stride, class_stride, column_stride = boxes.stride()
    _merge_kernel.launch(
        list_grid(images, max_output, BLOCK.value),
        ClassBoxes(boxes, image_stride, row_stride, 0 if shared else class_stride, column_stride),
        survivors, pooled, order, *outputs, classes * limit, limit, max_output, int(clip),
    )  # fmt: skip
    return outputs
