"""The groups of greedy NMS: the core finds the kept boxes, and then every box looks for the first that it matches."""

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from tritonops.kernels.boxes._loading import load_four
from tritonops.kernels.common.arithmetic import cdiv, divide, rounded, triton_dtype
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.ranking import descending_order
from tritonops.kernels.common.views import Matrix
from tritonops.kernels.nms._suppression import upright_entries
from tritonops.kernels.nms.nms import nms_padded

BOXES, LEADERS = tl.constexpr(8), tl.constexpr(128)


@kernel()
def groups_kernel(
    groups, priorities, best_first, kept, counts, boxes, count, threshold: tl.float64, DTYPE: tl.constexpr
) -> None:
    """Writes each box's group, and at its rank a priority that falls with the group."""
    rank = tl.program_id(0).to(tl.int64) * BOXES + tl.arange(0, BOXES)
    index = tl.load(best_first + rank, rank < count, 0)
    box = upright_entries(load_four(boxes.data + index * boxes.row_stride, boxes.column_stride, None, DTYPE), False)
    leaders = tl.load(counts).to(tl.int32)
    group, first = tl.where(rank < count, leaders, 0), 0
    while (first < leaders) & (tl.max(group) == leaders):
        place = tl.minimum(tl.arange(0, LEADERS) + first, leaders - 1)
        leader = tl.load(kept + place)
        other = upright_entries(
            load_four(boxes.data + leader * boxes.row_stride, boxes.column_stride, None, DTYPE), False
        )
        width = tl.minimum(box[2][:, None], other[2][None, :]) - tl.maximum(box[0][:, None], other[0][None, :])
        height = tl.minimum(box[3][:, None], other[3][None, :]) - tl.maximum(box[1][:, None], other[1][None, :])
        intersection = tl.maximum(width, 0) * tl.maximum(height, 0)
        iou = divide(intersection, other[4][None, :] + box[4][:, None] - intersection)
        matches = (iou >= rounded(threshold, DTYPE)) | (leader[None, :] == index[:, None])
        group = tl.minimum(group, tl.min(tl.where(matches, place[None, :], leaders), 1))
        first += LEADERS
    tl.store(groups + index, group, rank < count)
    tl.store(priorities + rank, -group, rank < count)


def nms_groups(boxes: Tensor, scores: Tensor, iou_threshold: float) -> tuple[Tensor, Tensor]:
    count, dtype = boxes.shape[0], triton_dtype(boxes)
    groups = boxes.new_empty(count, dtype=torch.int64)
    if not count:
        return groups, torch.empty_like(groups)
    real = np.float64 if dtype == tl.float64 else np.float32
    just_below = float(np.nextafter(real(iou_threshold), real(-1)))  # the core suppresses above its threshold
    order = descending_order(Matrix(scores, 0, scores.stride(0)), 1, count)
    kept, counts = nms_padded(boxes[None], scores[None], just_below, count, None, None, order=order)
    best_first = order[0]
    priorities = boxes.new_empty(count, dtype=torch.float64)
    groups_kernel.launch(
        (cdiv(count, BOXES.value),), groups, priorities, best_first, kept, counts, Matrix(boxes, *boxes.stride()),
        count, iou_threshold, dtype,
    )  # fmt: skip
    return groups, best_first[descending_order(Matrix(priorities, 0, 1), 1, count)[0]]
