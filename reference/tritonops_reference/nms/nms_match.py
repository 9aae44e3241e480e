"""The groups of greedy NMS."""

import numpy as np

from tritonops_reference.common.types import Array
from tritonops_reference.nms.nms import best_first, edges_of, paired_iou


def nms_groups(boxes: Array, scores: Array, iou_threshold: float) -> tuple[Array, Array]:
    """The best box left takes all that are left with an IoU of at least the threshold. Groups are numbered in turn."""
    edges, order = edges_of(boxes, False), best_first(scores)
    real = (edges[2] > edges[0]) & (edges[3] > edges[1])  # any other box has an IoU of 0
    groups, left, group = np.empty(len(boxes), np.int64), order, 0
    while len(left):
        iou = np.where(real[left[0]] & real[left], paired_iou(edges[:, left[:1]], edges[:, left], False), 0)
        joins = iou >= edges.dtype.type(iou_threshold)
        joins[0] = True
        groups[left[joins]], left, group = group, left[~joins], group + 1
    return groups, order[np.argsort(groups[order], kind="stable")]
