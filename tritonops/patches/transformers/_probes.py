"""The calls that Transformers' seams must answer as we do."""

import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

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


def instances(kind: type) -> Iterator[Arguments]:
    """One query has no mask, and one a speck that a small picture misses."""
    draw = Draw()
    for options in (
        {"target_sizes": None, "mask_threshold": 0.9, "overlap_mask_area_threshold": 0.1},
        {"target_sizes": [(9, 7), (400, 30)], "threshold": 0.1},
        {"target_sizes": [(50, 60)] * 2, "threshold": 0.3, "return_binary_maps": True},
        {"target_sizes": [(20, 30)] * 2, "threshold": 0.6, "return_coco_annotation": True},
    ):
        masks = draw(2, 4, 24, 24, low=-9, high=7)
        masks[0, :2] = -5
        masks[0, 1, 9, 9] = 0.5
        classes = draw(2, 4, 3, low=-3, high=3)
        yield {"self": kind(), "outputs": _outputs(classes, masks), **options}


def _outputs(classes: Tensor, masks: Tensor) -> Any:
    return types.SimpleNamespace(class_queries_logits=classes, masks_queries_logits=masks)


def of_instances(result: list[dict[str, Any]]) -> list[Any]:
    def of_map(found: Any) -> Any:
        return [found.long(), found.dtype] if isinstance(found, Tensor) else of_runs(found)

    def of_segments(segments: list[dict[str, Any]]) -> list[Any]:
        return [segment | {"score": torch.tensor(segment["score"])} for segment in segments]

    return [
        image | {"segmentation": of_map(image["segmentation"]), "segments_info": of_segments(image["segments_info"])}
        for image in result
    ]


def changing_logits(arguments: Arguments, change: Change) -> Arguments:
    given = arguments["outputs"]
    return arguments | {"outputs": _outputs(change(given.class_queries_logits), change(given.masks_queries_logits))}


def runs(_module: Any) -> Iterator[Arguments]:
    for segmentation in Draw().labels(7, 9, classes=4).float() - 1, torch.full((2, 3), 5):
        yield {"segmentation": segmentation}


def of_runs(result: list[list[int]]) -> list[Tensor]:
    """Some releases list NumPy's integers."""
    return [torch.tensor(numbers) for numbers in result]
