"""The groups of greedy NMS: the core finds the kept boxes, and then every box looks for the first that it matches."""

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from tritonops.kernels.boxes._loading import load_four
from tritonops.kernels.common.arithmetic import cdiv, divide, rounded, triton_dtype
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.views import Matrix
from tritonops.kernels.nms._suppression import upright_entries
from tritonops.kernels.nms.nms import nms_padded

BOXES, LEADERS = tl.constexpr(8), tl.constexpr(128)


@kernel()
def groups_kernel(groups, kept, counts, boxes, count, threshold: tl.float64, DTYPE: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64) * BOXES + tl.arange(0, BOXES)
    box = upright_entries(
        load_four(boxes.data + index * boxes.row_stride, boxes.column_stride, index < count, DTYPE), False
    )
    leaders = tl.load(counts).to(tl.int32)
    group, first = tl.where(index < count, leaders, 0), 0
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
    tl.store(groups + index, group, index < count)


def nms_groups(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    count, dtype = boxes.shape[0], triton_dtype(boxes)
    groups = boxes.new_empty(count, dtype=torch.int64)
    if count:
        real = np.float64 if dtype == tl.float64 else np.float32
        just_below = float(np.nextafter(real(iou_threshold), real(-1)))  # the core suppresses above its threshold
        kept, counts = nms_padded(boxes[None], scores[None], just_below, count, None, None)
        groups_kernel.launch(
            (cdiv(count, BOXES.value),),
            groups,
            kept,
            counts,
            Matrix(boxes, *boxes.stride()),
            count,
            iou_threshold,
            dtype,
        )
    return groups
