"""Greedy NMS: sort the candidates (`_candidates`), then suppress among them (`_greedy`)."""

import torch
from torch import Tensor

from tritonops.kernels._candidates import sorted_candidates
from tritonops.kernels._greedy import MAX_IMAGES, suppress


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, idxs: Tensor | None) -> Tensor:
    if len(boxes) == 0:
        return boxes.new_empty(0, dtype=torch.int64)
    labels = None if idxs is None else idxs[None]
    indices, counts = nms_padded(boxes[None], scores[None], iou_threshold, len(boxes), labels, None)
    return indices[0, : int(counts)]


def nms_padded(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_output: int,
    idxs: Tensor | None,
    score_threshold: float | None,
) -> tuple[Tensor, Tensor]:
    if scores.numel() == 0 or max_output == 0:
        counts = boxes.new_zeros(len(boxes), dtype=torch.int64)
        return counts.new_full((len(boxes), max_output), -1), counts
    if len(boxes) <= MAX_IMAGES:
        return suppress(sorted_candidates(boxes, scores, idxs, score_threshold), iou_threshold, max_output)
    results = []
    for first in range(0, len(boxes), MAX_IMAGES):
        part = slice(first, first + MAX_IMAGES)
        labels = None if idxs is None else idxs[part]
        results.append(nms_padded(boxes[part], scores[part], iou_threshold, max_output, labels, score_threshold))
    return torch.cat([indices for indices, _ in results]), torch.cat([counts for _, counts in results])
