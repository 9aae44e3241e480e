"""Cases for the IoU and NMS of masks."""

from functools import partial
from math import nan
from typing import Any

import torch

from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import distinct_scores, labels
from tritonops._cases.masks.inputs import extremes, logits, noise
from tritonops._cases.masks.packed_masks import DENSE_TYPES, packed
from tritonops.ops.mask_overlap import mask_iou, mask_nms


def _two_sets(count1: int, count2: int, height: int, width: int) -> dict[str, Any]:
    masks = logits(count1 + count2, height, width)
    return {"masks1": masks[:count1], "masks2": masks[count1:]}


def _crowds() -> dict[str, Any]:
    return _two_sets(3, 2, 20, 12) | {"crowd": torch.tensor([True, False])}


def _extremes() -> dict[str, Any]:
    return {"masks1": packed(extremes(33, 130)), "masks2": extremes(33, 130), "crowd": torch.tensor([1, 0, 0, 1])}


def _tall() -> dict[str, Any]:
    return {"masks1": packed(noise(1, 1060, 3)), "masks2": packed(noise(2, 1060, 3, 0.01, 1))}


def candidates(count: int, height: int, width: int, classes: int = 0, iou_threshold: float = 0.3) -> dict[str, Any]:
    return {
        "masks": logits(count, height, width),
        "scores": distinct_scores(count),
        "iou_threshold": iou_threshold,
        "labels": labels(count, classes) if classes else None,
    }


def _ties() -> dict[str, Any]:
    masks = torch.cat([extremes(3, 5)[:3]] * 2)
    return {"masks": packed(masks), "scores": torch.tensor([0.0, -0.0, 1, 0, 0, nan]), "iou_threshold": 0.1}


ENTRIES = (
    Entry(
        mask_iou,
        (
            Sample("crowds", _crowds),
            Sample("extremes", _extremes),
            Sample("tall", _tall),
            Sample("many", partial(_two_sets, 300, 170, 70, 141), large=True),
            Sample("no masks", partial(_two_sets, 0, 2, 5, 5)),
            Sample("no pixels", lambda: {"masks1": noise(2, 0, 3), "masks2": noise(1, 0, 3)}, launches=False),
        ),
        (
            BadCall("masks1", torch.zeros(20, 12)),
            BadCall("masks2", torch.zeros(2, 12, 20)),
            BadCall("crowd", torch.zeros(3, dtype=torch.bool)),
        ),
        dtypes=DENSE_TYPES,
    ),
    Entry(
        mask_nms,
        (
            Sample("classes", partial(candidates, 5, 20, 12, 2)),
            Sample("ties", _ties),
            Sample("any overlap", partial(candidates, 4, 40, 9, iou_threshold=0)),
            Sample("two tiles", partial(candidates, 600, 30, 40, 3, 0.6), large=True),
            Sample("no pixels", lambda: candidates(2, 3, 3) | {"masks": noise(2, 0, 3)}),
            Sample("no masks", partial(candidates, 0, 3, 3), launches=False),
        ),
        (
            BadCall("masks", torch.zeros(5, 1, 20, 12)),
            BadCall("scores", torch.zeros(4)),
            BadCall("iou_threshold", 1.5),
            BadCall("labels", torch.zeros(4)),
        ),
        syncs=1,
    ),
)
