"""The groups of greedy NMS."""

from collections import Counter

import numpy as np
import torch
from torch import Tensor

from tritonops._core.checks import (
    check_tensor,
    detached,
    no_boxes_as,
)
from tritonops._core.dtypes import FLOATS
from tritonops._core.wrapper import operator
from tritonops.ops._detections import Boxes, as_tensor, reached_threshold
from tritonops.ops.nms import check_candidate_count


def nms_match(dets: Boxes, iou_threshold: float) -> list[Boxes]:
    """`mmcv.ops.nms_match`: each box that NMS keeps, with those that it suppresses. It makes one host sync.

    Args:
        dets: `[N, 5]` as `(x1, y1, x2, y2, score)`. If it is a NumPy array, so are the results.
        iou_threshold: as in MMCV, an IoU of at least this is a match.

    Returns:
        The int64 indices of each group by falling score, and the groups by the falling score of their first.
    """
    rows = no_boxes_as(as_tensor("dets", dets), 5)
    check_tensor("dets", rows, "N", 5, dtypes=FLOATS)
    check_candidate_count("dets", rows.shape[0])
    boxes, scores = detached(rows)[:, :4], detached(rows)[:, 4]
    groups, members = nms_groups(boxes, scores, reached_threshold(iou_threshold))
    sizes = [size for _, size in sorted(Counter(groups.tolist()).items())]
    parts = [members.new_empty(size) for size in sizes]  # views would each hold, and pickle, all members
    if parts:
        torch.split_with_sizes_copy(members, sizes, out=parts)  # one launch on CUDA
    return [part.numpy() for part in parts] if isinstance(dets, np.ndarray) else parts


@operator("nms.nms_match", "N 4, N")
def nms_groups(boxes: Tensor, scores: Tensor, iou_threshold: float) -> tuple[Tensor, Tensor]:
    """Each box's group, and the boxes' indices by group and then by falling score.

    A box's group is the place among the kept ones of itself, or of the first with an IoU of at least the threshold.
    """
    groups = boxes.new_empty(boxes.shape[0], dtype=torch.int64)
    return groups, torch.empty_like(groups)
