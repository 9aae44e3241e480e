"""The calls that the seams of MMCV and MMDetection must answer as we do."""

from collections.abc import Iterator
from typing import Any

import torch

from tritonops.patches._engine.parts import Arguments, Change
from tritonops.patches._probes import Draw, floats, half_overlapping


def batched_nms(_module: Any) -> Iterator[Arguments]:
    draw = Draw()
    greedy = {"type": "nms", "iou_threshold": 0.5}
    scores = floats([0.9, 0.8, 0.7, 0.1])
    yield {"boxes": half_overlapping(), "scores": scores, "idxs": draw.labels(4, classes=1), "nms_cfg": greedy}
    for settings, agnostic in (
        (None, False),
        (greedy, True),
        (greedy | {"score_threshold": 0.2, "max_num": 9}, False),
        (greedy | {"split_thr": 10, "max_num": 20}, False),
        ({"type": "soft_nms", "iou_threshold": 0.3, "min_score": 0.05}, False),
        ({"type": "nms_rotated", "iou_threshold": 0.4}, False),
    ):
        rotated = settings and settings["type"] == "nms_rotated"
        boxes = torch.cat([draw.centred(50), draw(50, 1, high=3)], 1) if rotated else draw.boxes(50)
        yield {
            "boxes": boxes,
            "scores": draw(50),
            "idxs": draw.labels(50),
            "nms_cfg": settings,
            "class_agnostic": agnostic,
        }


def _instances(**fields: Any) -> Any:
    from mmengine.structures import InstanceData

    return InstanceData(**fields)


def by_iou(kind: type) -> Iterator[Arguments]:
    draw, exact = Draw(), half_overlapping()
    for options in (
        {"pos_iou_thr": 0.7, "neg_iou_thr": 0.3, "min_pos_iou": 0.3},
        {"pos_iou_thr": 0.5, "neg_iou_thr": 0.5, "match_low_quality": False},
        {"pos_iou_thr": 0.9, "neg_iou_thr": (0.1, 0.5), "min_pos_iou": 0.6},
    ):
        for priors, boxes in (draw.boxes(80), draw.boxes(6)), (exact, exact[:1]), (exact, exact[:0]):
            yield {
                "self": kind(iou_calculator={"type": "mmdet.BboxOverlaps2D"}, **options),  # in any scope
                "pred_instances": _instances(priors=priors.clone()),
                "gt_instances": _instances(bboxes=boxes.clone(), labels=draw.labels(len(boxes))),
                "gt_instances_ignore": None,
            }


def by_cost(kind: type) -> Iterator[Arguments]:
    draw = Draw()
    costs = [{"type": f"mmdet.{name}"} for name in ("FocalLossCost", "BBoxL1Cost", "IoUCost")]
    for count in 24, 7, 30:
        yield {
            "self": kind(costs),
            "pred_instances": _instances(scores=draw(24, 3, low=-3, high=3), bboxes=draw.boxes(24)),
            "gt_instances": _instances(bboxes=draw.boxes(count), labels=draw.labels(count)),
            "img_meta": {"img_shape": (64, 96)},
        }


def of_assignment(result: Any) -> list[Any]:
    return [result.num_gts, result.gt_inds, result.max_overlaps, result.labels]


def changing_instances(arguments: Arguments, change: Change) -> Arguments:
    def changed(instances: Any) -> Any:
        copy = instances.new()
        for name, value in instances.items():
            tensor = getattr(value, "tensor", value)  # which MMDetection's classes of boxes hold
            is_measured = isinstance(tensor, torch.Tensor) and tensor.is_floating_point()
            setattr(copy, name, change(tensor) if is_measured else value)
        return copy

    return arguments | {name: changed(arguments[name]) for name in ("pred_instances", "gt_instances")}
