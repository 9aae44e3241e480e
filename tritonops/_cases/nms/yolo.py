"""Cases for YOLO's final detections."""

from functools import partial
from typing import Any

import torch

from tritonops._cases.boxes.rotated_inputs import rotated_boxes
from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import generator, grid_boxes, spoiled
from tritonops.compat.ultralytics import non_max_suppression
from tritonops.ops.boxes import box_convert


def head(images: int, anchors: int, nc: int, extra: int = 0, **options: Any) -> dict[str, Any]:
    boxes = box_convert(grid_boxes(images * anchors), "xyxy", "cxcywh").view(images, anchors, 4)
    rest = torch.randint(17, (images, anchors, nc + extra), generator=generator()) / 16
    return {"prediction": torch.cat([boxes, rest], 2).mT.contiguous(), "nc": nc, **options}


def oriented_head(images: int, anchors: int, nc: int, extra: int = 0, **options: Any) -> dict[str, Any]:
    """The angle follows the `extra` channels."""
    boxes = torch.stack([rotated_boxes(anchors, image) for image in range(images)])
    rest = torch.rand(images, anchors, nc + extra, generator=generator())
    prediction = torch.cat([boxes[..., :4], rest, boxes[..., 4:]], 2).mT.contiguous()
    return {"prediction": prediction, "nc": nc, "rotated": True, **options}


def _non_finite(**options: Any) -> dict[str, Any]:
    arguments = head(1, 40, 3, 1, **options)
    return arguments | {"prediction": spoiled(arguments["prediction"])}


ENTRIES = (
    Entry(
        non_max_suppression,
        (
            Sample("best class", partial(head, 2, 20, 3, 2, conf_thres=0.5, return_idxs=True)),
            Sample("multi-label", partial(head, 2, 20, 3, multi_label=True, classes=[0, 2], max_nms=25)),
            Sample("agnostic", partial(head, 1, 129, 17, 17, agnostic=True, classes=(1, 16), conf_thres=0.9)),
            Sample("many classes", partial(head, 1, 9, 33, multi_label=True, max_det=129, return_idxs=True)),
            Sample("nothing passes", partial(head, 2, 7, 1, conf_thres=1)),
            Sample("non-finite", _non_finite),
            Sample("non-finite, multi-label", partial(_non_finite, multi_label=True)),
            Sample("rotated", partial(oriented_head, 2, 35, 2, return_idxs=True), own_kernels=True),
            Sample("rotated, ties", partial(head, 1, 20, 3, 2, rotated=True, multi_label=True, agnostic=True)),
            Sample("rotated, non-finite", partial(_non_finite, rotated=True)),
            Sample("rotated, validation", partial(oriented_head, 2, 1000, 15, multi_label=True), large=True),
            Sample("no anchors", partial(head, 2, 0, 3), launches=False),
        ),
        (
            BadCall("prediction", torch.zeros(9, 20)),
            BadCall("prediction", torch.zeros(2, 4, 20)),
            BadCall("conf_thres", 1.5),
            BadCall("iou_thres", -1),
            BadCall("classes", ["cat"], TypeError),
            BadCall("max_det", 0),
            BadCall("nc", 6),
            BadCall("max_nms", 0),
            BadCall("rotated", "yes", TypeError),
            BadCall("end2end", "yes", TypeError),
        ),
        syncs=1,
    ),
)
