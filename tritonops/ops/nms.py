"""Non-maximum suppression."""

from collections.abc import Collection

import torch
from torch import Tensor

from tritonops._core.checks import check_tensor, checked_float, checked_int, no_boxes_as
from tritonops._core.dtypes import FLOATS, INTEGERS, WIDE_UNSIGNED
from tritonops._core.sizes import unusual
from tritonops._core.wrapper import operator, unknown_size
from tritonops.ops import _onnx

MAX_BOXES = 2**30  # the kernels number an image's boxes in 32 bits
LABEL_TYPES = (*INTEGERS, *FLOATS, torch.bool, *WIDE_UNSIGNED)


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Greedy non-maximum suppression.

    It visits boxes by falling score and keeps each whose IoU with every kept box is at most `iou_threshold`.

    Equal scores go to the lowest index, and NaN scores come first. A box that is empty or not finite overlaps nothing.

    Args:
        boxes: `[N, 4]` as `(x1, y1, x2, y2)`.
        scores: `[N]`.
        iou_threshold: in [0, 1].

    Returns:
        int64 `[K]`: the indices of the kept boxes, by falling score. Reading `K` costs one host sync.
    """
    check_candidates(boxes, scores)
    return greedy_nms(boxes, scores, iou_threshold)


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """`nms` within each category. Only boxes of the same category suppress each other.

    Args:
        boxes: `[N, 4]` as `(x1, y1, x2, y2)`.
        scores: `[N]`.
        idxs: `[N]` categories. Any values will do: they are only compared for equality.
        iou_threshold: in [0, 1].

    Returns:
        int64 `[K]`: the indices of the kept boxes, by falling score over all categories.
    """
    boxes = no_boxes_as(boxes, 4)
    check_candidates(boxes, scores)
    check_tensor("idxs", idxs, *scores.shape, dtypes=LABEL_TYPES)
    return greedy_nms(boxes, scores, iou_threshold, idxs=idxs)


def nms_padded(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_output: int,
    *,
    idxs: Tensor | None = None,
    score_threshold: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`nms` of many images, with a fixed output shape. It stops at `max_output`, and makes no host sync.

    Args:
        boxes: `[B, N, 4]` as `(x1, y1, x2, y2)`.
        scores: `[B, N]`.
        iou_threshold: in [0, 1].
        max_output: the most boxes to keep in an image. It may exceed `N`.
        idxs: `[B, N]` categories, as in `batched_nms`.
        score_threshold: if given, only boxes with a score above it take part. To batch images with different numbers
            of boxes, pad their scores with `-inf` and pass `-inf` here.

    Returns:
        int64 indices `[B, max_output]`, by falling score and padded with -1, and int64 counts `[B]`.
    """
    check_candidates(boxes, scores, "B")
    if idxs is not None:
        check_tensor("idxs", idxs, *scores.shape, dtypes=LABEL_TYPES)
    if score_threshold is not None:
        score_threshold = checked_float("score_threshold", score_threshold)
    iou_threshold = checked_float("iou_threshold", iou_threshold, 0, 1)
    max_output = checked_int("max_output", max_output, 0, MAX_BOXES)
    return _nms_padded(boxes, scores, iou_threshold, max_output, idxs, score_threshold)


def check_candidates(
    boxes: Tensor,
    scores: Tensor,
    *leading: str,
    name: str = "boxes",
    numbers: int = 4,
    score_types: Collection[torch.dtype] = FLOATS + INTEGERS,
) -> None:
    check_tensor(name, boxes, *leading, "N", numbers)
    *sizes, _ = boxes.shape
    check_tensor("scores", scores, *sizes, dtypes=score_types)
    check_candidate_count(name, sizes[-1])


def check_candidate_count(name: str, count: int) -> None:
    if unusual(count > MAX_BOXES, "more than 2**30 candidates"):
        raise ValueError(f"{name} must hold at most 2**30 candidates for an image, got {count}")


def greedy_nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    *,
    max_output: int | None = None,
    idxs: Tensor | None = None,
    score_threshold: float | None = None,
    inclusive: bool = False,
    unordered: bool = False,
) -> Tensor:
    """Every library's NMS of one image. The caller has checked all but `iou_threshold`.

    With `inclusive` corners every side is one longer. With `unordered` ones, either end of a side may come first.
    """
    iou_threshold = checked_float("iou_threshold", iou_threshold, 0, 1)
    return _nms(boxes, scores, iou_threshold, max_output, idxs, score_threshold, inclusive, unordered)


def rotated_nms(
    boxes: Tensor, scores: Tensor, iou_threshold: float, max_output: int | None, idxs: Tensor | None, fmt: str
) -> Tensor:
    """`greedy_nms` of boxes (cx, cy, w, h, radians), whose `fmt` is "clockwise" or "counterclockwise".

    The caller has checked `iou_threshold` too.
    """
    return _nms_rotated(boxes, scores, iou_threshold, max_output, idxs, fmt)


def quadrilateral_nms(
    boxes: Tensor, scores: Tensor, iou_threshold: float, max_output: int | None, idxs: Tensor | None
) -> Tensor:
    """`rotated_nms` of quadrilaterals."""
    return _nms_quadri(boxes, scores, iou_threshold, max_output, idxs)


@operator("nms.nms", "N 8, N, N", kind="nms", syncs=True)
def _nms_quadri(
    boxes: Tensor, scores: Tensor, iou_threshold: float, max_output: int | None, idxs: Tensor | None
) -> Tensor:
    return boxes.new_empty(unknown_size(), dtype=torch.int64)


@operator("nms.nms", "N 5, N, N", kind="nms", syncs=True)
def _nms_rotated(
    boxes: Tensor, scores: Tensor, iou_threshold: float, max_output: int | None, idxs: Tensor | None, fmt: str
) -> Tensor:
    return boxes.new_empty(unknown_size(), dtype=torch.int64)


@operator("nms.nms", "N 4, N, N", kind="nms", syncs=True, onnx=_onnx.nms)
def _nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_output: int | None,
    idxs: Tensor | None,
    score_threshold: float | None,
    inclusive: bool,
    unordered: bool,
) -> Tensor:
    return boxes.new_empty(unknown_size(), dtype=torch.int64)


@operator("nms.nms", "B N 4, B N, B N", kind="nms")
def _nms_padded(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_output: int,
    idxs: Tensor | None,
    score_threshold: float | None,
) -> tuple[Tensor, Tensor]:
    images = boxes.shape[0]
    return boxes.new_empty(images, max_output, dtype=torch.int64), boxes.new_empty(images, dtype=torch.int64)
