"""Cases for quadrilaterals."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import IMAGE_SIZE, clustered_boxes, distinct_scores, generator, labels, spoiled
from tritonops._core.dtypes import FLOATS
from tritonops.compat import mmcv


def quadrilaterals(count: int, seed: int = 0, *, per_object: int = 10, size: tuple[int, int] = IMAGE_SIZE) -> Tensor:
    """[count, 8] convex ones around objects, with a corner on each side of a box. Every other one winds backwards."""
    x1, y1, x2, y2 = clustered_boxes(count, seed, per_object=per_object, size=size).T
    a, b, c, d = torch.empty(4, count).uniform_(0.1, 0.5, generator=generator(seed))
    corners = torch.stack([x1.lerp(x2, a), y1, x2, y1.lerp(y2, b), x2.lerp(x1, c), y2, x1, y2.lerp(y1, d)], 1).view(
        -1, 4, 2
    )
    corners[1::2] = corners[1::2].flip(1)
    return corners.flatten(1)


def on_a_grid(count: int, seed: int = 0) -> Tensor:
    """[count, 8] with small whole coordinates: rich in shared edges, and often concave, crossed or without area."""
    return torch.randint(4, (count, 8), generator=generator(seed)).float()


def _near(count: int) -> Tensor:
    return quadrilaterals(count, per_object=count + 1, size=(200, 200))


def _sets(boxes: Callable[[], Tensor], rows: int, **options: Any) -> Callable[[], dict[str, Any]]:
    return lambda: {"bboxes1": boxes()[:rows].clone(), "bboxes2": boxes()[rows:].clone(), **options}


def _points(points: Callable[[], Tensor], polygons: Callable[[], Tensor]) -> Callable[[], dict[str, Any]]:
    return lambda: {"points": points().reshape(-1, 2), "polygons": polygons()}


def _candidates(dets: Callable[[], Tensor], threshold: float, classes: int = 0) -> Callable[[], dict[str, Any]]:
    def make() -> dict[str, Any]:
        count = len(dets())
        arguments = {"dets": dets(), "scores": distinct_scores(count), "iou_threshold": threshold}
        return arguments | {"labels": labels(count, classes)} if classes else arguments

    return make


ENTRIES = (
    Entry(
        mmcv.box_iou_quadri,
        (
            Sample("ordinary", _sets(lambda: _near(5), 2)),
            Sample("aligned", _sets(lambda: on_a_grid(80), 40, mode="iof", aligned=True)),
            Sample("odd boxes", _sets(lambda: spoiled(on_a_grid(23), 0.04), 3)),
            Sample("all meet", _sets(lambda: _near(57), 20), large=True),
            Sample("several blocks", _sets(lambda: quadrilaterals(110), 40, mode="iof"), large=True),
            Sample("no boxes", _sets(lambda: _near(3), 0), launches=False),
        ),
        (
            BadCall("bboxes1", torch.ones(2, 5)),
            BadCall("bboxes2", torch.ones(8)),
            BadCall("mode", "giou"),
        ),
        dtypes=(*FLOATS, torch.int64),
    ),
    Entry(
        mmcv.points_in_polygons,
        (
            Sample("ordinary", _points(lambda: on_a_grid(3, 1), lambda: on_a_grid(5) * 2 - 1)),
            Sample("several blocks", _points(lambda: _near(10), lambda: _near(40))),
            Sample("odd numbers", _points(lambda: spoiled(on_a_grid(6, 1)), lambda: spoiled(on_a_grid(30), 0.04))),
            Sample("no polygons", _points(lambda: on_a_grid(1), lambda: on_a_grid(0)), launches=False),
        ),
        (BadCall("points", torch.ones(2, 3)), BadCall("polygons", torch.ones(2, 6))),
        dtypes=(*FLOATS, torch.int64),
    ),
    Entry(
        mmcv.nms_quadri,
        (
            Sample("ordinary", _candidates(lambda: _near(4), 0.5)),
            Sample("odd boxes", _candidates(lambda: spoiled(on_a_grid(60), 0.02), 0.25), large=True),
            Sample("several tiles", _candidates(lambda: quadrilaterals(1100), 0.3), large=True),
            Sample("classes", _candidates(lambda: quadrilaterals(4200), 0.3, 5), own_kernels=True, large=True),
            Sample("no boxes", _candidates(lambda: on_a_grid(0), 0.5), launches=False),
        ),
        (
            BadCall("dets", torch.ones(4, 5)),
            BadCall("scores", torch.ones(3)),
            BadCall("iou_threshold", float("nan")),
            BadCall("labels", torch.ones(3)),
        ),
        stays_float32=("dets",),
        syncs=1,
    ),
)
