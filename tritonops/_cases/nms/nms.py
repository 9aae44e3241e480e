"""Cases for non-maximum suppression."""

from functools import partial
from math import inf, nan
from typing import Any

import numpy as np
import torch

from tritonops._cases.boxes.rotated_inputs import rotated_grid_boxes
from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import chain, clustered_boxes, distinct_scores, grid_boxes, labels
from tritonops._core.dtypes import FLOATS, INTEGERS
from tritonops.compat import mmcv
from tritonops.ops.nms import batched_nms, nms, nms_padded


def clustered(count: int, iou_threshold: float = 0.5) -> dict[str, Any]:
    return {"boxes": clustered_boxes(count, count), "scores": distinct_scores(count), "iou_threshold": iou_threshold}


def tied(count: int, iou_threshold: float = 0.5) -> dict[str, Any]:
    """Equal scores and IoUs on the threshold, in numbers that every type holds."""
    return {"boxes": grid_boxes(count), "scores": labels(count, 9).float(), "iou_threshold": iou_threshold}


def _chain(count: int) -> dict[str, Any]:
    boxes, scores = chain(count)
    return {"boxes": boxes, "scores": scores, "iou_threshold": 0.5}


def odd_scores() -> dict[str, Any]:
    values = torch.tensor([nan, -nan, inf, -inf, 0.0, -0.0, 1e-45, -1e-45, 3e38, -3e38, 1.0, -1.0])
    return tied(60) | {"scores": values[labels(60, len(values))]}


def odd_boxes() -> dict[str, Any]:
    arguments = tied(120, 0.25)
    values = torch.tensor([nan, inf, -inf, 3e38, -3e38, 0.0, 20.0])
    arguments["boxes"][torch.arange(60), labels(60, 4)] = values[labels(60, len(values), seed=1)]
    return arguments


def _scaled(factor: float) -> dict[str, Any]:
    return clustered(70) | {"boxes": clustered_boxes(70) * factor}


def labelled(make: Any, classes: int = 3) -> dict[str, Any]:
    arguments = make()
    return arguments | {"idxs": labels(len(arguments["scores"]), classes, seed=2)}


def _images(images: int, count: int, max_output: int, **options: Any) -> dict[str, Any]:
    return {
        "boxes": clustered_boxes(images * count, per_object=10 * images or 1).view(images, count, 4),
        "scores": distinct_scores(images * count).view(images, count),
        "iou_threshold": 0.5,
        "max_output": max_output,
        **options,
    }


def _tied_images() -> dict[str, Any]:
    boxes, scores, iou_threshold = tied(80).values()
    arguments = {"boxes": boxes.view(2, 40, 4), "scores": scores.view(2, 40), "iou_threshold": iou_threshold}
    return arguments | {"max_output": 30, "idxs": labels(80, 2, seed=2).view(2, 40), "score_threshold": 1.0}


def _ragged() -> dict[str, Any]:
    arguments = _images(3, 50, 20, score_threshold=-inf)
    arguments["scores"][0, 7:], arguments["scores"][1], arguments["scores"][2, ::3] = -inf, -inf, nan
    return arguments


def _few_objects() -> dict[str, Any]:
    """The last of them scores lowest, so it is found behind the first window."""
    arguments = _images(12, 5000, 200)
    arguments["boxes"] = clustered_boxes(5000, per_object=250).expand(12, -1, -1).clone()
    arguments["boxes"][torch.arange(12), arguments["scores"].argmin(1)] = torch.tensor([-9.0, -9, -1, -1])
    return arguments


def _many_classes() -> dict[str, Any]:
    """Half of the boxes are of one class, and there are more classes than buckets."""
    return _images(2, 4500, 4500, idxs=(labels(9000, 600) - 300).clamp(min=0).view(2, 4500), score_threshold=0.01)


def _bad_calls(*leading: int, thresholds: tuple[float, ...] = (-0.1, 1.1, nan)) -> tuple[BadCall, ...]:
    return (
        BadCall("boxes", torch.zeros(*leading, 40, 5)),
        BadCall("boxes", torch.zeros(1, *leading, 40, 4)),
        BadCall("boxes", torch.zeros(*leading, 40, 4, dtype=torch.bool), TypeError),
        BadCall("scores", torch.zeros(*leading, 39)),
        BadCall("scores", torch.zeros(*leading, 40, 1)),
        *(BadCall("iou_threshold", value) for value in thresholds),
        *(BadCall("iou_threshold", value, TypeError) for value in ("0.5", None, torch.zeros(2))),
    )


_NMS = Entry(
    nms,
    (
        Sample("ties", partial(tied, 40)),
        Sample("no boxes", partial(clustered, 0), launches=False),
        *(Sample(f"{count} boxes", partial(clustered, count)) for count in (1, 2, 33, 256, 600)),
        *(Sample(f"threshold {value}", partial(tied, 70, value)) for value in (0, 0.25, 1)),
        *(Sample(f"chain of {count}", partial(_chain, count)) for count in (140, 300)),
        Sample("odd scores", odd_scores),
        Sample("odd boxes", odd_boxes, peer_agrees=False),
        Sample("areas underflow", partial(_scaled, 1e-24)),
        Sample("areas overflow", partial(_scaled, 1e17)),
    ),
    _bad_calls(),
    peer="torchvision.ops.nms",
    dtypes=FLOATS + INTEGERS,
    syncs=1,
)

_BATCHED_NMS = Entry(
    batched_nms,
    (
        Sample("ties", partial(labelled, partial(tied, 40))),
        Sample("no boxes", partial(labelled, partial(clustered, 0)), launches=False),
        *(Sample(f"{count} boxes", partial(labelled, partial(clustered, count))) for count in (1, 600)),
        Sample("odd boxes", partial(labelled, odd_boxes), peer_agrees=False),
    ),
    (*_bad_calls(), BadCall("idxs", torch.zeros(1)), BadCall("idxs", None, TypeError)),
    peer="torchvision.ops.batched_nms",
    dtypes=(*FLOATS, torch.int64),
    syncs=1,
)

_NMS_PADDED = Entry(
    nms_padded,
    (
        Sample("ties", _tied_images),
        Sample("no images", partial(_images, 0, 5, 3), launches=False),
        Sample("no boxes", partial(_images, 2, 0, 3), launches=False),
        Sample("no output", partial(_images, 2, 5, 0), launches=False),
        Sample("one box", partial(_images, 1, 1, 1)),
        Sample("limit reached", partial(_images, 3, 100, 5)),
        Sample("limit past the boxes", partial(_images, 2, 30, 1100)),
        Sample("limit reached in the first window", partial(_images, 1, 700, 100), own_kernels=True),
        Sample("limit not reached", _few_objects, own_kernels=True, large=True),
        Sample("two windows", partial(_images, 1, 5200, 5200), large=True),
        Sample("classes side by side", _many_classes, own_kernels=True, large=True),
        Sample("ragged", _ragged),
    ),
    (
        *_bad_calls(2),
        BadCall("idxs", torch.zeros(40)),
        BadCall("max_output", -1),
        BadCall("max_output", 2**63),
        BadCall("max_output", 2.0, TypeError),
        BadCall("score_threshold", nan),
    ),
    dtypes=(*FLOATS, torch.int64),
)

_MMCV_NMS = Entry(
    mmcv.nms,
    (
        Sample("ties", lambda: tied(40) | {"offset": 1}),
        Sample("no boxes", partial(clustered, 0), launches=False),
        Sample("limits", lambda: clustered(100) | {"score_threshold": 0.3, "max_num": 5}),
        Sample("odd boxes", lambda: odd_boxes() | {"offset": 1}),
    ),
    (
        *_bad_calls(thresholds=(nan,)),
        BadCall("offset", 2),
        BadCall("boxes", np.empty((40, 4), object), TypeError),
        BadCall("score_threshold", nan),
        BadCall("max_num", 1.5, TypeError),
    ),
    syncs=1,
)


def _configured(count: int = 40, **options: Any) -> dict[str, Any]:
    arguments = labelled(partial(tied, count))
    arguments["nms_cfg"] = {"iou_threshold": arguments.pop("iou_threshold"), **options}
    return arguments


_MMCV_BATCHED_NMS = Entry(
    mmcv.batched_nms,
    (
        Sample("ties", _configured),
        Sample("agnostic", partial(_configured, class_agnostic=True, split_thr=10, max_num=9)),
        Sample("soft", partial(_configured, type="soft_nms", max_num=20)),
        Sample("soft, classes side by side", partial(_configured, 700, type="soft_nms"), large=True),
        Sample(
            "rotated", lambda: _configured(type="nms_rotated", max_num=20) | {"boxes": rotated_grid_boxes(40, cells=20)}
        ),
    ),
    (
        BadCall("idxs", torch.zeros(1)),
        BadCall("nms_cfg", "nms", TypeError),
        *(BadCall("nms_cfg", cfg) for cfg in ({}, {"type": "fast"}, {"iou_threshold": 0.5, "sigma": 1})),
    ),
    syncs=1,
)

ENTRIES = (_NMS, _BATCHED_NMS, _NMS_PADDED, _MMCV_NMS, _MMCV_BATCHED_NMS)
