"""The calls that tell the rules of Ultralytics' releases apart, and what is determined of their results."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from tritonops.patches import _probes
from tritonops.patches._engine.parts import Arguments, Change
from tritonops.patches._probes import Draw, as_corners, built, floats

SIDE, CLASSES = 64, 3
_PICTURES = (20, 40), (25, 40), (19, 37), (30, 17), (7, 5)


def _anchors() -> tuple[Tensor, Tensor]:
    """Their points in pixels, and their strides."""
    axes = {stride: torch.arange(stride / 2, SIDE, stride, dtype=torch.float32) for stride in (8, 16)}
    levels = [torch.cartesian_prod(axis, axis) for axis in axes.values()]
    strides = [torch.full_like(level[:, :1], stride) for stride, level in zip(axes, levels, strict=True)]
    return torch.cat(levels), torch.cat(strides)


def _as_boxes(centred: Tensor, angles: Tensor, numbers: int) -> Tensor:
    return as_corners(centred) if numbers == 4 else torch.cat([centred, angles], -1)


def assigner(numbers: int, kind: type) -> Iterator[Arguments]:
    draw, (points, _) = Draw(), _anchors()
    crowd = draw.centred(2, 5)
    # Under the first stride, between the two, mixed, and on each. The last two have anchors on their edges if upright.
    small = floats([[15, 15, 6, 7], [47, 15, 9, 13], [15, 47, 5, 19], [47, 47, 8, 8], [32, 32, 24, 16]]).repeat(2, 1, 1)
    for objects, sizes, options in (
        (crowd, (16, 32), {"topk": 10, "alpha": 0.5, "beta": 6.0}),
        (crowd, (16, 32), {"topk": 7, "topk2": 2, "alpha": 1.0, "beta": 3.0}),
        (small, (10, 18), {"topk": 3, "alpha": 0.5, "beta": 1.0}),
        (small, (10, 18), {"topk": 4, "alpha": 0.5, "beta": 1.0, "stride": [10, 22, 32], "eps": 1e-2}),
    ):
        centres = points + draw(2, len(points), 2, low=-1)
        predicted = torch.cat([centres, draw(2, len(points), 2, low=sizes[0], high=sizes[1])], -1)
        real = floats([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])[..., None]
        yield {
            "self": built(kind, num_classes=CLASSES, **options),
            "pd_scores": draw(2, len(points), CLASSES, low=0.001),
            "pd_bboxes": _as_boxes(predicted, draw(2, len(points), 1, high=3), numbers),
            "anc_points": points.clone(),
            "gt_labels": draw.labels(2, 5, 1).float(),
            "gt_bboxes": _as_boxes(objects, draw(2, 5, 1, low=-0.7, high=2.3), numbers),
            "mask_gt": real,
        }


def of_assignment(result: tuple[Tensor, ...]) -> list[Tensor]:
    """Anchors count by their scores. Those of score 0 are background, or fill an object's `topk` up at random."""
    labels, boxes, scores, foreground, objects = result
    weights = scores.sum(-1)
    return [scores, boxes * weights[..., None], *((number + 1) * weights for number in (labels, foreground, objects))]


def changing_assigned(arguments: Arguments, change: Change) -> Arguments:
    return arguments | {name: change(arguments[name]) for name in ("pd_scores", "pd_bboxes", "anc_points", "gt_bboxes")}


def with_spare_anchors(arguments: Arguments) -> Arguments:
    """An anchor that fills up an object's `topk` contests it with other objects. These take that role, far from all.

    `torch.topk` gives ties to the first, in a row that is at least 64 times as long as its result.
    """
    spare = {"pd_scores": 0, "pd_bboxes": 0, "anc_points": -6e4}  # which float16 holds
    count = 64 * arguments["self"].topk
    return arguments | {name: pad(arguments[name], (0, 0, count, 0), value=value) for name, value in spare.items()}


def box_loss(numbers: int, kind: type) -> Iterator[Arguments]:
    """In cells. Some distances are negative or past the last bin, and some boxes tiny."""
    draw, (points, strides) = Draw(), _anchors()
    shape = 2, len(points)
    for bins in 16, 3, 1:
        boxes = [
            torch.cat([points / strides + draw(*shape, 2, low=-1), 0.2 * 150 ** draw(*shape, 2)], -1) for _ in range(2)
        ]
        predicted, wanted = (_as_boxes(box, draw(*shape, 1, high=3), numbers) for box in boxes)
        yield {
            "self": kind(bins),
            "pred_dist": draw(*shape, 4 * bins, low=-2, high=3).requires_grad_(),
            "pred_bboxes": predicted.requires_grad_(),
            "anchor_points": points / strides,
            "target_bboxes": wanted,
            "target_scores": draw(*shape, CLASSES),
            "target_scores_sum": floats(7),
            "fg_mask": draw(*shape) < 0.3,
            "imgsz": floats([SIDE, 1.5 * SIDE]),
            "stride": strides.clone(),
        }


def nms(_module: Any) -> Iterator[Arguments]:
    draw = Draw()

    def head(extra: int = 0) -> Tensor:
        prediction = torch.cat([draw.centred(3, 40), draw(3, 40, CLASSES + extra)], -1).mT.contiguous()
        prediction[1, 4 : 4 + CLASSES] = 0  # an image without detections
        return prediction

    def rows() -> Tensor:
        scores = draw(2, 12, 1).sort(1, descending=True).values
        return torch.cat([draw.boxes(2, 12), scores, draw.labels(2, 12, 1).float()], -1)

    low, high = _probes.half_overlapping().chunk(2, -1)
    on_thresholds = torch.cat([(low + high) / 2, high - low, floats([[0.9], [0.8], [0.7], [0.25]])], -1).T[None]
    yield {"prediction": on_thresholds.contiguous(), "conf_thres": 0.25, "iou_thres": 0.5}
    yield {"prediction": (head(), None), "max_time_img": 10.0, "max_wh": 128}
    yield {"prediction": head(), "conf_thres": 0.001, "iou_thres": 0.7, "multi_label": True, "max_nms": 50}
    yield {"prediction": head(2), "nc": CLASSES, "agnostic": True, "max_det": 4, "return_idxs": True}
    yield {"prediction": head(), "classes": [0, 2], "multi_label": True, "max_nms": 20}
    yield {"prediction": head(1), "nc": CLASSES, "rotated": True, "iou_thres": 0.6}
    yield {
        "prediction": head(1),
        "nc": CLASSES,
        "rotated": True,
        "agnostic": True,
        "iou_thres": 0.7,
        "return_idxs": True,
    }
    yield {"prediction": rows(), "end2end": True, "conf_thres": 0.4, "max_det": 7}
    yield {"prediction": rows().half(), "end2end": True}
    yield {"prediction": rows(), "classes": [1], "max_det": 3}
    yield {"prediction": rows(), "end2end": True, "return_idxs": True}


def of_detections(result: Any) -> list[Any]:
    """Boxes, scores, classes and the rest each have their own scale. Indices of no detections have any shape."""
    images, indices = result if isinstance(result, tuple) else (result, [])
    return [[rows.tensor_split([4, 5, 6], 1) for rows in images], [kept.flatten().long() for kept in indices]]


def changing_prediction(arguments: Arguments, change: Change) -> Arguments:
    prediction = arguments["prediction"]
    first = prediction[0] if isinstance(prediction, list | tuple) else prediction
    return arguments | {"prediction": change(first)}


def without_limits(arguments: Arguments) -> Arguments:
    """A slow batch loses images, and boxes that are larger than `max_wh` reach other classes."""
    return arguments | {"max_time_img": 1e6, "max_wh": 1e8}


def prototypes(_module: Any) -> Iterator[Arguments]:
    """Pictures that fill the input of 24 x 32, and that leave margins of whole, half and quarter cells."""
    draw = Draw()
    for count, shape, upsample in (3, (24, 32), True), (51, (24, 32), False), *((2, size, True) for size in _PICTURES):
        boxes = draw.boxes(count, side=1.5) * floats([shape[1], shape[0]] * 2) - 4
        yield {
            "protos": draw(4, 6, 8, low=-1),
            "masks_in": draw(count, 4, low=-1),
            "bboxes": boxes,
            "shape": shape,
            "upsample": upsample,
        }


def mask_iou(_module: Any) -> Iterator[Arguments]:
    draw = Draw()
    for pixels in 64, 35:
        first, second = ((draw(count, pixels) < torch.linspace(0, 1, count)[:, None]).float() for count in (4, 5))
        yield {"mask1": first, "mask2": second, "eps": 1e-7}


def matcher(kind: type) -> Iterator[Arguments]:
    """Many objects compete for few queries, so that any term of the cost changes the matching."""
    draw, groups = Draw(), [24, 0, 7, 30]
    for weights, focal in ((1, 5, 2), True), ((4, 1, 1), True), ((4, 1, 4), False):
        gains = dict(zip(("class", "bbox", "giou"), weights, strict=True))
        yield {
            "self": kind(cost_gain=gains, use_fl=focal, alpha=0.4, gamma=1.5),
            "pred_bboxes": draw.centred(4, 24, side=1),
            "pred_scores": draw(4, 24, 9, low=-3, high=3),
            "gt_bboxes": draw.centred(sum(groups), side=1),
            "gt_cls": draw.labels(sum(groups), classes=9),
            "gt_groups": groups,
        }


def attention(module: Any) -> Iterator[Arguments]:
    """Levels and points have shared an axis since 8.4.57. A release takes one form, and fails on the other."""
    cases = [*_probes.attention()]
    joined = [*map(_probes.with_levels_joined, cases)]
    try:
        module.multi_scale_deformable_attn_pytorch(**joined[0])
    except ValueError:
        return (case | {"value_spatial_shapes": case["value_spatial_shapes"].tolist()} for case in cases)
    return iter(joined)
