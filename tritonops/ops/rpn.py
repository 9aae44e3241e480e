"""Proposals from a feature pyramid."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritonops._core.checks import (
    check_tensor,
    checked_float,
    checked_host_values,
    checked_int,
    checked_items,
    detached,
)
from tritonops._core.dtypes import FLOATS, compute_dtype
from tritonops._core.sizes import differ
from tritonops._core.wrapper import operator
from tritonops.ops.nms import MAX_BOXES, check_candidate_count

MAX_LEVELS = 32  # a kernel holds a counter for each in registers


def rpn_proposals(
    objectness: Tensor,
    deltas: Tensor,
    anchors: Tensor,
    image_sizes: Any,
    anchors_per_level: Sequence[int],
    pre_nms_top_n: int,
    post_nms_top_n: int,
    nms_threshold: float = 0.7,
    score_threshold: float = 0.0,
    min_size: float = 1e-3,
) -> tuple[Tensor, Tensor, Tensor]:
    """Region proposals from a feature pyramid.

    It is torchvision's box decoding and `RegionProposalNetwork.filter_proposals` for a whole batch, with no host sync.

    Each level's best anchors are decoded, clipped and filtered, and go through NMS within their level. They are
    ordered by logit, and equal logits by index. An anchor whose logit or deltas aren't finite gives no proposal.

    There may be up to 32 levels.

    Args:
        objectness: `[B, N]` logits.
        deltas: `[B, N, 4]` as `(dx, dy, dw, dh)`. `dw` and `dh` are capped at `log(1000 / 16)`.
        anchors: `[N, 4]` as `(x1, y1, x2, y2)`, level after level.
        image_sizes: `[B, 2]` as `(height, width)`. A tensor, an array or a list.
        anchors_per_level: the levels' sizes, which add up to `N`.
        pre_nms_top_n: how many anchors of each level are decoded.
        post_nms_top_n: `P`, the most proposals for an image.
        nms_threshold: in [0, 1]. A box is suppressed at an IoU above it.
        score_threshold: the least probability to keep.
        min_size: the shortest side to keep, after clipping.

    Returns:
        Boxes `[B, P, 4]` and probabilities `[B, P]`, best first and padded with zeros, and int64 counts `[B]`. None has
        a gradient.
    """
    check_tensor("objectness", objectness, "B", "N", dtypes=FLOATS)
    images, count = objectness.shape
    check_candidate_count("objectness", count)
    check_tensor("deltas", deltas, images, count, 4, dtypes=FLOATS)
    check_tensor("anchors", anchors, count, 4)
    sizes = checked_host_values("image_sizes", image_sizes, compute_dtype(objectness, deltas, anchors), deltas.device)
    check_tensor("image_sizes", sizes, images, 2)
    return _rpn_proposals(
        detached(objectness),
        detached(deltas),
        detached(anchors),
        sizes,
        _checked_levels(anchors_per_level, count),
        min(checked_int("pre_nms_top_n", pre_nms_top_n, 1), MAX_BOXES),
        checked_int("post_nms_top_n", post_nms_top_n, 1, MAX_BOXES),
        checked_float("nms_threshold", nms_threshold, 0, 1),
        checked_float("score_threshold", score_threshold),
        checked_float("min_size", min_size),
    )


def _checked_levels(anchors_per_level: Any, count: int) -> list[int]:
    levels = [checked_int("anchors_per_level", size) for size in checked_items("anchors_per_level", anchors_per_level)]
    if not 1 <= len(levels) <= MAX_LEVELS:
        raise ValueError(f"anchors_per_level must have 1 to {MAX_LEVELS} levels, got {len(levels)}")
    if differ(sum(levels), count):
        raise ValueError(f"anchors_per_level must add up to the {count} anchors, got {levels}")
    return levels


@operator("nms.rpn", "B N, B N 4, N 4, B 2")
def _rpn_proposals(
    objectness: Tensor,
    deltas: Tensor,
    anchors: Tensor,
    image_sizes: Tensor,
    anchors_per_level: Sequence[int],
    pre_nms_top_n: int,
    post_nms_top_n: int,
    iou_threshold: float,
    score_threshold: float,
    min_size: float,
) -> tuple[Tensor, Tensor, Tensor]:
    images, dtype = objectness.shape[0], compute_dtype(objectness, deltas, anchors)
    return (
        objectness.new_empty(images, post_nms_top_n, 4, dtype=dtype),
        objectness.new_empty(images, post_nms_top_n, dtype=dtype),
        objectness.new_empty(images, dtype=torch.int64),
    )
