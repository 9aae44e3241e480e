"""Replacements for the `postprocess_detections` of torchvision's detectors: the whole batch at once, with one sync.

Candidates are held as [B, N] with fixed sizes, and one that takes no part has the score -inf.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tritonops._core.checks import checked_host_values
from tritonops.ops._unpadded import unpadded
from tritonops.ops.nms import nms_padded

Sizes = Sequence[tuple[int, int]]
Detections = list[dict[str, Tensor]]
Levels = dict[str, list[Tensor]]


def of_roi_heads(
    self: Any, class_logits: Tensor, box_regression: Tensor, proposals: list[Tensor], image_shapes: Sizes
) -> tuple[list[Tensor], ...]:
    counts, classes = [boxes.shape[0] for boxes in proposals], class_logits.shape[1]
    scores, labels = class_logits.softmax(1)[:, 1:].sort(dim=1, descending=True, stable=True)
    # Probabilities add up to 1, so only a few of a proposal's classes can pass the threshold.
    passing = int(min(1 / self.score_thresh, classes)) + 1 if self.score_thresh > 0 else classes
    scores, labels = scores[:, :passing], labels[:, :passing] + 1
    boxes = _take(self.box_coder.decode(box_regression, proposals).view(-1, classes, 4), labels)
    boxes, scores, labels = (
        pad_sequence(list(part.split(counts)), batch_first=True, padding_value=padding).flatten(1, 2)
        for part, padding in ((boxes, 0), (scores, -math.inf), (labels, 0))
    )
    boxes = _clipped(boxes, image_shapes)
    scores = scores.where((boxes[..., 2:] - boxes[..., :2] >= 1e-2).all(2), -math.inf)
    found = _suppress(self, boxes, scores, labels)
    return tuple([image[key] for image in found] for key in ("boxes", "scores", "labels"))


def of_retinanet(self: Any, head_outputs: Levels, anchors: list[list[Tensor]], image_shapes: Sizes) -> Detections:
    scores = [logits.sigmoid() for logits in head_outputs["cls_logits"]]
    return _of_levels(self, self.box_coder.decode_single, scores, head_outputs, anchors, image_shapes)


def of_fcos(self: Any, head_outputs: Levels, anchors: list[list[Tensor]], image_shapes: Sizes) -> Detections:
    pairs = zip(head_outputs["cls_logits"], head_outputs["bbox_ctrness"], strict=True)
    scores = [(logits.sigmoid() * centreness.sigmoid()).sqrt() for logits, centreness in pairs]
    return _of_levels(self, self.box_coder.decode, scores, head_outputs, anchors, image_shapes)


def of_ssd(self: Any, head_outputs: dict[str, Tensor], image_anchors: list[Tensor], image_shapes: Sizes) -> Detections:
    scores, rows = _best(self, head_outputs["cls_logits"].softmax(2)[..., 1:].mT)
    labels = torch.arange(1, rows.shape[1] + 1, device=rows.device)[:, None].expand_as(rows)
    deltas = head_outputs["bbox_regression"]
    boxes = self.box_coder.decode_single(deltas.flatten(0, 1), torch.cat(image_anchors)).view_as(deltas)
    return _suppress(self, _take(_clipped(boxes, image_shapes), rows.flatten(1)), scores.flatten(1), labels.flatten(1))


def _of_levels(
    self: Any,
    decode: Callable[[Tensor, Tensor], Tensor],
    level_scores: list[Tensor],
    head_outputs: Levels,
    anchors: list[list[Tensor]],
    image_shapes: Sizes,
) -> Detections:
    parts = []
    for level, (scores, deltas) in enumerate(zip(level_scores, head_outputs["bbox_regression"], strict=True)):
        best, places = _best(self, scores.flatten(1))
        rows, labels = places // scores.shape[2], places % scores.shape[2]
        parts.append((_take(deltas, rows), _take(torch.stack([image[level] for image in anchors]), rows), best, labels))
    deltas, chosen, scores, labels = (torch.cat(part, 1) for part in zip(*parts, strict=True))
    boxes = decode(deltas.flatten(0, 1), chosen.flatten(0, 1)).view_as(deltas)
    return _suppress(self, _clipped(boxes, image_shapes), scores, labels)


def _best(self: Any, scores: Tensor) -> tuple[Tensor, Tensor]:
    """The model's top-k along the last dimension. NaN must not take a place."""
    return scores.where(scores > self.score_thresh, -math.inf).topk(min(self.topk_candidates, scores.shape[-1]))


def _take(boxes: Tensor, rows: Tensor) -> Tensor:
    return boxes.gather(1, rows[..., None].expand(-1, -1, 4))


def _clipped(boxes: Tensor, image_shapes: Sizes) -> Tensor:
    limits = [(width, height) * 2 for height, width in image_shapes]
    return boxes.clamp(min=0).minimum(checked_host_values("image_shapes", limits, boxes.dtype, boxes.device)[:, None])


def _suppress(self: Any, boxes: Tensor, scores: Tensor, labels: Tensor) -> Detections:
    limit = scores.shape[1] if self.detections_per_img is None else min(self.detections_per_img, scores.shape[1])
    kept, counts = nms_padded(boxes, scores, self.nms_thresh, limit, idxs=labels, score_threshold=self.score_thresh)
    kept = kept.clamp(min=0)
    padded = {"boxes": _take(boxes, kept), "scores": scores.gather(1, kept), "labels": labels.gather(1, kept)}
    sizes = counts.tolist()
    images = zip(*(unpadded(part, sizes) for part in padded.values()), strict=True)
    return [dict(zip(padded, parts, strict=True)) for parts in images]
