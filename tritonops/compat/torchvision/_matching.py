"""torchvision's `Matcher` of an IoU matrix, without the matrix."""

from typing import Any

from torch import Tensor
from torchvision.models.detection import _utils
from torchvision.ops import boxes as box_ops

from tritonops.ops.matching import match_boxes

Targets = list[dict[str, Tensor]]


def matches_by_iou(self: Any, *_: Any, **__: Any) -> bool:
    similarity = getattr(self, "box_similarity", box_ops.box_iou)
    return type(self.proposal_matcher) is _utils.Matcher and similarity is box_ops.box_iou


def match(matcher: Any, truths: Tensor, anchors: Tensor) -> Tensor:
    thresholds = matcher.high_threshold, matcher.low_threshold
    return match_boxes(truths.reshape(-1, 4), anchors, *thresholds, matcher.allow_low_quality_matches)
