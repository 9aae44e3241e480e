"""Greedy NMS: sort the candidates (`_candidates`), then suppress among them (`_greedy`)."""

import torch
from torch import Tensor

from tritonops.kernels._candidates import sorted_candidates
from tritonops.kernels._greedy import MAX_IMAGES, suppress


def nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_output: int | None,
    idxs: Tensor | None,
    score_threshold: float | None,
    corners: str,
) -> Tensor:
    limit = len(boxes) if max_output is None else min(len(boxes), max_output)
    if limit == 0:
        return boxes.new_empty(0, dtype=torch.int64)
    labels = None if idxs is None else idxs[None]
    indices, counts = nms_padded(boxes[None], scores[None], iou_threshold, limit, labels, score_threshold, corners)
    return indices[0, : int(counts)]


def nms_padded(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_output: int,
    idxs: Tensor | None,
    score_threshold: float | None,
    corners: str = "plain",
) -> tuple[Tensor, Tensor]:
    """`scores` may have several consecutive rows for each image of `boxes`; the results have a row for each."""
    if scores.numel() == 0 or max_output == 0:
        counts = scores.new_zeros(len(scores), dtype=torch.int64)
        return counts.new_full((len(scores), max_output), -1), counts
    sharing = len(scores) // len(boxes)
    step = max(MAX_IMAGES // sharing, 1)
    if len(boxes) <= step:
        return suppress(sorted_candidates(boxes, scores, idxs, score_threshold, corners), iou_threshold, max_output)
    results = []
    for first in range(0, len(boxes), step):
        rows = slice(first * sharing, (first + step) * sharing)
        labels = None if idxs is None else idxs[rows]
        candidates = sorted_candidates(boxes[first : first + step], scores[rows], labels, score_threshold, corners)
        results.append(suppress(candidates, iou_threshold, max_output))
    return torch.cat([indices for indices, _ in results]), torch.cat([counts for _, counts in results])
