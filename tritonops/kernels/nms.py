"""Greedy NMS: sort the candidates (`_candidates`), then suppress among them (`_greedy`)."""

import torch
from torch import Tensor

from tritonops.kernels._candidates import sorted_candidates
from tritonops.kernels._greedy import MAX_IMAGES, suppress

MAX_CANDIDATES = 2**23  # a larger batch goes in rounds, which bounds the scratch memory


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


def nms_rotated(
    boxes: Tensor, scores: Tensor, iou_threshold: float, max_output: int | None, idxs: Tensor | None, fmt: str
) -> Tensor:
    return nms(boxes, scores, iou_threshold, max_output, idxs, None, fmt)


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
    step = max(min(MAX_IMAGES, MAX_CANDIDATES // scores.shape[1]), 1)
    if len(scores) <= step:
        return suppress(sorted_candidates(boxes, scores, idxs, score_threshold, corners), iou_threshold, max_output)
    sharing, results = len(scores) // len(boxes), []
    for rows in _rounds(len(scores), sharing, step):
        some_boxes = boxes[rows.start // sharing : (rows.stop - 1) // sharing + 1]
        labels = None if idxs is None else idxs[rows]
        results.append(
            nms_padded(some_boxes, scores[rows], iou_threshold, max_output, labels, score_threshold, corners)
        )
    return torch.cat([indices for indices, _ in results]), torch.cat([counts for _, counts in results])


def _rounds(rows: int, sharing: int, step: int) -> list[slice]:
    """Slices of up to `step` rows that each hold either whole images, of `sharing` rows, or a part of one."""
    stride = max(step // sharing, 1) * sharing
    return [
        slice(start, min(start + step, first + stride, rows))
        for first in range(0, rows, stride)
        for start in range(first, min(first + stride, rows), step)
    ]
