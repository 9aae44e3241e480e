"""torchvision's `Matcher` of an IoU matrix, without the matrix."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torchvision.models.detection import _utils
from torchvision.ops import boxes as box_ops

from tritonops.ops.matching import match_boxes

Targets = list[dict[str, Tensor]]


class _Step(threading.local):
    def __init__(self) -> None:
        self.has_finite_boxes = True


_step = _Step()


@contextlib.contextmanager
def left_to_torchvision() -> Iterator[None]:
    """For target boxes that aren't finite. `match_boxes` passes over them; torchvision lets the loss show them."""
    before, _step.has_finite_boxes = _step.has_finite_boxes, False
    try:
        yield
    finally:
        _step.has_finite_boxes = before


def matches_by_iou(self: Any, *_: Any, **__: Any) -> bool:
    similarity = getattr(self, "box_similarity", box_ops.box_iou)
    return _step.has_finite_boxes and type(self.proposal_matcher) is _utils.Matcher and similarity is box_ops.box_iou


def match(matcher: Any, truths: Tensor, anchors: Tensor) -> Tensor:
    if truths.numel() and not anchors.shape[0]:
        raise ValueError("an image with objects must have anchors or proposals")
    thresholds = matcher.high_threshold, matcher.low_threshold
    return match_boxes(truths.reshape(-1, 4), anchors, *thresholds, matcher.allow_low_quality_matches)
