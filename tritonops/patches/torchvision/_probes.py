"""The calls that torchvision's seams must answer as we do."""

from collections.abc import Iterator
from typing import Any

from tritonops.patches._engine.parts import Arguments
from tritonops.patches._probes import Draw, floats, half_overlapping

REDUCTIONS: list[Arguments] = [{"reduction": name} for name in ("none", "mean", "sum")]


def nms(_module: Any) -> Iterator[Arguments]:
    """`nms` is given no `idxs`. Above 1,000 boxes `batched_nms` works in another way."""
    draw = Draw()
    on_threshold = {"boxes": half_overlapping(), "scores": floats([0.9, 0.8, 0.7, -1]), "iou_threshold": 0.5}
    yield on_threshold | {"idxs": draw.labels(4, classes=1)}
    for count, threshold in (0, 0.5), (60, 0.3), (60, 0.7), (1100, 0.1):
        scores = draw(count).argsort().float()
        yield {"boxes": draw.boxes(count), "scores": scores, "idxs": draw.labels(count), "iou_threshold": threshold}


def overlap(_module: Any) -> Iterator[Arguments]:
    draw = Draw()
    for side, options in (64, {}), (1, {"eps": 0.01}), (64, {"fmt": "xywh"}), (64, {"fmt": "cxcywh"}):
        pair = draw.boxes(9, side=side).requires_grad_(), draw.boxes(7, side=side).requires_grad_()
        yield {"boxes1": pair[0], "boxes2": pair[1], **options}


def box_loss(_module: Any) -> Iterator[Arguments]:
    """Some pairs are apart."""
    draw = Draw()
    for options in [*REDUCTIONS, {"eps": 0.01}]:
        first, second = draw.boxes(40, side=1), draw.boxes(40, side=1) + draw(40, 1, high=0.4)
        yield {"boxes1": first.requires_grad_(), "boxes2": second.requires_grad_(), **options}


def focal_loss(_module: Any) -> Iterator[Arguments]:
    draw = Draw()
    for options in [*REDUCTIONS, {"alpha": -1, "gamma": 1.5}, {"alpha": 0.6}]:
        targets = draw(12, 3, low=-1, high=2).clamp(0, 1)
        yield {"inputs": draw(12, 3, low=-12, high=12).requires_grad_(), "targets": targets, **options}


def _images() -> tuple[list[Any], list[Any]]:
    """Candidates and objects: a crowd, IoUs on the thresholds, and an image without objects."""
    draw, exact = Draw(), half_overlapping()
    return [draw.boxes(80), exact, draw.boxes(5)], [draw.boxes(6), exact[:1].clone(), draw.boxes(0)]


def anchors(kind: type) -> Iterator[Arguments]:
    for thresholds in (0.7, 0.3), (0.5, 0.5), (0.9, 0.5):
        candidates, objects = _images()
        network = kind(None, None, *thresholds, 256, 0.5, {}, {}, 0.7)
        yield {"self": network, "anchors": candidates, "targets": [{"boxes": boxes} for boxes in objects]}


def proposals(kind: type) -> Iterator[Arguments]:
    for thresholds in (0.5, 0.5), (0.6, 0.3):
        candidates, objects = _images()
        heads = kind(None, None, None, *thresholds, 512, 0.25, None, 0.05, 0.5, 100)
        labels = [1 + Draw().labels(len(boxes)) for boxes in objects]
        yield {"self": heads, "proposals": candidates, "gt_boxes": objects, "gt_labels": labels}
