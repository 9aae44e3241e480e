"""Cases for soft-NMS, and for TensorFlow's NMS of one image."""

from functools import partial
from math import nan
from typing import Any

import torch

from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.nms.nms import clustered, odd_boxes, odd_scores, tied
from tritonops.compat import mmcv
from tritonops.ops.soft_nms import non_max_suppression_with_scores


def _flipped(count: int, **options: Any) -> dict[str, Any]:
    arguments = tied(count)
    arguments["boxes"][::3] = arguments["boxes"][::3][:, [2, 1, 0, 3]]
    return arguments | {"max_output_size": 12, "score_threshold": 1.0, **options}


def _decayed(method: str) -> dict[str, Any]:
    return tied(30, 0.25) | {"method": method}


ENTRIES = (
    Entry(
        non_max_suppression_with_scores,
        (
            Sample("soft", partial(_flipped, 30, soft_nms_sigma=0.5, max_output_size=6)),
            Sample("greedy", partial(_flipped, 60)),
            Sample("no boxes", partial(_flipped, 0, soft_nms_sigma=0.5), launches=False),
            Sample("no output", partial(_flipped, 5, soft_nms_sigma=0.5, max_output_size=0), launches=False),
            Sample("nothing passes", partial(_flipped, 5, soft_nms_sigma=0.5, score_threshold=9)),
            *(Sample(f"{n} boxes", partial(_flipped, n, soft_nms_sigma=0.1)) for n in (1, 1024, 1025)),
            Sample("odd scores", lambda: odd_scores() | {"max_output_size": 60, "soft_nms_sigma": 0.5}),
            Sample("odd boxes", lambda: odd_boxes() | {"max_output_size": 30, "soft_nms_sigma": 0.5}),
            Sample("odd boxes, greedy", lambda: odd_boxes() | {"max_output_size": 120}),
        ),
        (
            BadCall("boxes", torch.zeros(30, 5)),
            BadCall("scores", torch.zeros(29)),
            BadCall("scores", torch.zeros(30, dtype=torch.int64), TypeError),
            BadCall("max_output_size", -1),
            BadCall("iou_threshold", 1.5),
            BadCall("score_threshold", nan),
            BadCall("soft_nms_sigma", -0.5),
        ),
        syncs=1,
    ),
    Entry(
        mmcv.soft_nms,
        (
            Sample("linear", lambda: clustered(8, 0.3) | {"offset": 1, "min_score": 0.1}),
            *(Sample(f"{m}, ties", partial(_decayed, m)) for m in ("naive", "linear", "gaussian")),
            Sample("no boxes", partial(clustered, 0), launches=False),
            Sample("odd scores", lambda: odd_scores() | {"method": "naive", "min_score": -2}),
            Sample("odd boxes", lambda: odd_boxes() | {"method": "naive", "iou_threshold": 0}),
        ),
        (
            BadCall("boxes", torch.zeros(8, 5)),
            BadCall("iou_threshold", nan),
            BadCall("sigma", -1),
            BadCall("min_score", nan),
            BadCall("method", "cubic"),
            BadCall("offset", -1),
        ),
        syncs=1,
    ),
)
