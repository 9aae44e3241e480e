"""MXNet's RPN layer."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tritonops._core.checks import (
    check_tensor,
    checked_flag,
    checked_float,
    checked_host_values,
    checked_int,
    checked_items,
    detached,
)
from tritonops._core.dtypes import FLOATS, compute_dtype
from tritonops._core.sizes import differ, unusual
from tritonops._core.wrapper import operator
from tritonops.ops.nms import MAX_BOXES, check_candidate_count

MAX_ANCHORS = 256  # their sizes travel as kernel arguments


def multi_proposal(
    cls_prob: Tensor,
    bbox_pred: Tensor,
    im_info: Any,
    rpn_pre_nms_top_n: int = 6000,
    rpn_post_nms_top_n: int = 300,
    threshold: float = 0.7,
    rpn_min_size: float = 16,
    scales: Sequence[float] = (4, 8, 16, 32),
    ratios: Sequence[float] = (0.5, 1, 2),
    feature_stride: int = 16,
    output_score: bool = False,
    iou_loss: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """MXNet's `contrib.MultiProposal`: region proposals from one map. It makes no host sync.

    Every anchor is decoded and clipped to its image. Boxes include their last pixel, so a side is `x2 - x1 + 1`. A box
    on a cell beyond its image gets the score -1. So does a small box, which also grows by half of the least size on
    every side. The best boxes then go through NMS, and those with the score -1 come out if too few others survive.

    There are `A = len(ratios) * len(scales)` anchors on each cell, scales varying fastest, and at most 256. An anchor
    whose score, deltas or decoded box aren't finite gives no proposal, and an image with no other anchor gets
    boxes of zeros with the score -1.

    Args:
        cls_prob: `[B, 2A, H, W]`. The score of anchor `a` is channel `A + a`.
        bbox_pred: `[B, 4A, H, W]`. Its deltas `(dx, dy, dw, dh)` are channels `4a` to `4a + 3`.
        im_info: `(height, width, scale)` of each image, `[B, 3]`, or of all, `[3]`, `[1, 3]` or `[3, 1]`. A tensor,
            an array or a list.
        rpn_pre_nms_top_n: how many of the best boxes enter NMS; all if it isn't positive.
        rpn_post_nms_top_n: `P`, the rows for each image. If fewer boxes are kept, they repeat.
        threshold: in [0, 1]. A box is suppressed at an IoU above it.
        rpn_min_size: boxes with a side below this times the image's scale get the score -1, and so come last.
        scales: anchor sizes, in multiples of `feature_stride`.
        ratios: anchor heights over widths.
        feature_stride: pixels per cell.
        output_score: return the scores too.
        iou_loss: add the deltas to the anchor's corners instead.

    Returns:
        RoIs `[B * P, 5]` as `(image index, x1, y1, x2, y2)` and, with `output_score`, scores `[B * P, 1]`. Neither has
        a gradient.
    """
    feature_stride = checked_int("feature_stride", feature_stride, 1, 2**24)
    scales, ratios = _checked_factors("scales", scales), _checked_factors("ratios", ratios)
    anchors = len(ratios) * len(scales)
    if anchors > MAX_ANCHORS:
        raise ValueError(f"scales and ratios must make at most {MAX_ANCHORS} anchors, got {anchors}")
    _check_maps(cls_prob, bbox_pred, anchors)
    pre_nms_top_n = checked_int("rpn_pre_nms_top_n", rpn_pre_nms_top_n, None)
    rois, scores = _multi_proposal(
        detached(cls_prob),
        detached(bbox_pred),
        _checked_im_info(im_info, cls_prob, bbox_pred),
        scales,
        ratios,
        feature_stride,
        checked_float("rpn_min_size", rpn_min_size, 0),
        min(pre_nms_top_n, MAX_BOXES) if pre_nms_top_n > 0 else MAX_BOXES,
        checked_int("rpn_post_nms_top_n", rpn_post_nms_top_n, 1, MAX_BOXES),
        checked_float("threshold", threshold, 0, 1),
        checked_flag("iou_loss", iou_loss),
    )
    return (rois, scores) if checked_flag("output_score", output_score) else rois


def proposal(
    cls_prob: Tensor,
    bbox_pred: Tensor,
    im_info: Any,
    rpn_pre_nms_top_n: int = 6000,
    rpn_post_nms_top_n: int = 300,
    threshold: float = 0.7,
    rpn_min_size: float = 16,
    scales: Sequence[float] = (4, 8, 16, 32),
    ratios: Sequence[float] = (0.5, 1, 2),
    feature_stride: int = 16,
    output_score: bool = False,
    iou_loss: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """MXNet's `contrib.Proposal`: `multi_proposal` of one image."""
    check_tensor("cls_prob", cls_prob, "1", "2A", "H", "W", dtypes=FLOATS)
    if cls_prob.shape[0] != 1:
        raise ValueError(f"cls_prob must hold one image, got {cls_prob.shape[0]}; multi_proposal takes a batch")
    return multi_proposal(
        cls_prob, bbox_pred, im_info, rpn_pre_nms_top_n, rpn_post_nms_top_n, threshold, rpn_min_size, scales, ratios,
        feature_stride, output_score, iou_loss,
    )  # fmt: skip


def _checked_factors(name: str, values: Any) -> tuple[float, ...]:
    factors = tuple(checked_float(name, value) for value in checked_items(name, values))
    if not factors or not all(0 < factor < math.inf for factor in factors):
        raise ValueError(f"{name} must hold one or more positive, finite numbers, got {factors}")
    return factors


def _check_maps(cls_prob: Tensor, bbox_pred: Tensor, anchors: int) -> None:
    for name, tensor, per_anchor in (("cls_prob", cls_prob, 2), ("bbox_pred", bbox_pred, 4)):
        check_tensor(name, tensor, "B", f"{per_anchor}A", "H", "W", dtypes=FLOATS)
        if tensor.shape[1] != per_anchor * anchors:
            raise ValueError(
                f"{name} must have {per_anchor * anchors} channels, {per_anchor} for each of the {anchors} anchors "
                f"that scales and ratios make; got {tensor.shape[1]}"
            )
    images, _, rows, columns = cls_prob.shape
    check_tensor("bbox_pred", bbox_pred, images, 4 * anchors, rows, columns)
    if rows == 0 or columns == 0:
        raise ValueError(f"cls_prob must have at least one cell, got shape {list(cls_prob.shape)}")
    check_candidate_count("cls_prob", anchors * rows * columns)


def _checked_im_info(im_info: Any, cls_prob: Tensor, bbox_pred: Tensor) -> Tensor:
    info = checked_host_values("im_info", im_info, compute_dtype(cls_prob, bbox_pred), cls_prob.device)
    images = cls_prob.shape[0]
    if info.shape[1:] == (3,):
        shared = unusual((info.shape[0] == 1) & (images != 1), "one row of im_info for several images")
        if shared or not differ(info.shape[0], images):
            return info.expand(images, 3) if shared else info
    elif info.shape in ((3,), (3, 1)):
        return info.reshape(1, 3).expand(images, 3)
    raise ValueError(
        f"im_info must be (height, width, scale) with shape ({images}, 3), or (3,), (1, 3) or (3, 1) for all "
        f"images alike; got {tuple(info.shape)}"
    )


@operator("nms.proposal", "B _ Y X, B _ Y X, B 3")
def _multi_proposal(
    cls_prob: Tensor,
    bbox_pred: Tensor,
    im_info: Tensor,
    scales: Sequence[float],
    ratios: Sequence[float],
    feature_stride: int,
    min_size: float,
    pre_nms_top_n: int,
    post_nms_top_n: int,
    iou_threshold: float,
    iou_loss: bool,
) -> tuple[Tensor, Tensor]:
    rows, dtype = cls_prob.shape[0] * post_nms_top_n, compute_dtype(cls_prob, bbox_pred)
    return cls_prob.new_empty(rows, 5, dtype=dtype), cls_prob.new_empty(rows, 1, dtype=dtype)
