"""Cases for TensorFlow's multi-class NMS."""

from functools import partial
from math import nan
from typing import Any

import torch

from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import grid_boxes, labels, spoiled
from tritonops.ops.combined_nms import combined_non_max_suppression


def _detections(images: int, count: int, shared: int, classes: int, **options: Any) -> dict[str, Any]:
    boxes = (grid_boxes(images * count * shared, cells=6) - 1) / 8
    boxes[::2] = boxes[::2][:, [0, 3, 2, 1]]
    return {
        "boxes": boxes.view(images, count, shared, 4),
        "scores": (labels(images * count * classes, 16) / 4 - 2).view(images, count, classes),
        "max_output_size_per_class": 4,
        "max_total_size": 7,
        **options,
    }


def _non_finite() -> dict[str, Any]:
    arguments = _detections(1, 30, 2, 2, max_output_size_per_class=30, max_total_size=60)
    return arguments | {"boxes": spoiled(arguments["boxes"]), "scores": spoiled(arguments["scores"], 0.3)}


ENTRIES = (
    Entry(
        combined_non_max_suppression,
        (
            Sample("shared boxes", partial(_detections, 1, 20, 1, 2, score_threshold=-1.5)),
            Sample("boxes for each class", partial(_detections, 2, 20, 3, 3, clip_boxes=False)),
            Sample("pad per class", partial(_detections, 1, 3, 1, 2, max_total_size=50, pad_per_class=True)),
            Sample("more rows than boxes", partial(_detections, 2, 1, 1, 1, max_total_size=130)),
            Sample(
                "a full block",
                partial(_detections, 1, 64, 1, 2, max_output_size_per_class=64, max_total_size=200, iou_threshold=1),
            ),
            Sample("nothing passes", partial(_detections, 1, 5, 1, 2, score_threshold=5)),
            Sample("non-finite", _non_finite),
            Sample("no images", partial(_detections, 0, 5, 1, 2), launches=False),
            Sample("no boxes", partial(_detections, 2, 0, 1, 2), launches=False),
            Sample("no classes", partial(_detections, 2, 5, 1, 0), launches=False),
        ),
        (
            BadCall("boxes", torch.zeros(1, 20, 4)),
            BadCall("boxes", torch.zeros(1, 20, 3, 4)),
            BadCall("scores", torch.zeros(2, 20, 2)),
            BadCall("scores", torch.zeros(1, 19, 2)),
            BadCall("max_output_size_per_class", 0),
            BadCall("max_total_size", 0),
            BadCall("iou_threshold", 2),
            BadCall("score_threshold", nan),
        ),
    ),
)
