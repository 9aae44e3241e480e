"""The calls that Transformers' seams must answer as we do."""

import types
from collections.abc import Iterator
from typing import Any

import torch

from tritonops.patches import _probes
from tritonops.patches._engine.parts import Arguments, Change
from tritonops.patches._probes import Draw, built


def attention_module(kind: type) -> Iterator[Arguments]:
    for case in _probes.attention():
        shapes = case["value_spatial_shapes"]
        starts = torch.nn.functional.pad(shapes.prod(1).cumsum(0)[:-1], (1, 0))
        yield case | {
            "self": kind(),
            "value_spatial_shapes_list": shapes.tolist(),
            "level_start_index": starts,
            "im2col_step": 64,
        }


def attention_by_level(_module: Any) -> Iterator[Arguments]:
    for case, counts in zip(_probes.attention(), ([2, 4], [4, 4, 4, 4]), strict=True):
        yield _probes.with_levels_joined(case) | {"num_points_list": counts, "method": "default"}


def matcher(kind: type) -> Iterator[Arguments]:
    """Many objects compete for few queries, so that any term of the cost changes the matching."""
    draw = Draw()
    for weights, focal in ((1, 5, 2), True), ((4, 1, 1), True), ((1, 1, 4), False), ((4, 1, 1), False):
        costs = dict(zip(("class_cost", "bbox_cost", "giou_cost"), weights, strict=True))
        settings = {f"matcher_{name}": value for name, value in (costs | {"alpha": 0.4, "gamma": 1.5}).items()}
        yield {
            "self": built(kind, config=types.SimpleNamespace(use_focal_loss=focal, **settings), **costs),
            "outputs": {"logits": draw(4, 24, 9, low=-3, high=3), "pred_boxes": draw.centred(4, 24, side=1)},
            "targets": [
                {"class_labels": draw.labels(count, classes=9), "boxes": draw.centred(count, side=1)}
                for count in (24, 0, 7, 30)
            ],
        }


def changing_matched(arguments: Arguments, change: Change) -> Arguments:
    """Masks and the other layers take no part, and may be large."""
    outputs = {name: change(arguments["outputs"][name]) for name in ("logits", "pred_boxes")}
    targets = [
        {"class_labels": image["class_labels"], "boxes": change(image["boxes"])} for image in arguments["targets"]
    ]
    return arguments | {"outputs": outputs, "targets": targets}
