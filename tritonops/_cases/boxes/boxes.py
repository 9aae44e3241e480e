import itertools
from typing import Any

import torch
from torch import Tensor

import tritonops
from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import clustered_boxes, generator, grid_boxes
from tritonops._core.dtypes import FLOATS, INTEGERS
from tritonops.ops.boxes import ROTATED_FORMATS, UPRIGHT_FORMATS


def _in_format(fmt: str, *shape: int) -> Tensor:
    """Any numbers will do for all formats but the one with four corners, which must make a rectangle."""
    numbers = 1 + 80 * torch.rand(*shape, 5, generator=generator())
    if fmt in UPRIGHT_FORMATS:
        return numbers[..., :4].contiguous()
    numbers[..., 4] = 4 * numbers[..., 4] - 164
    return tritonops.box_convert(numbers, "xywhr", fmt)


def _conversion(in_fmt: str, out_fmt: str, *shape: int) -> Sample:
    def make() -> dict[str, Any]:
        return {"boxes": _in_format(in_fmt, *shape), "in_fmt": in_fmt, "out_fmt": out_fmt}

    return Sample(f"{in_fmt}_to_{out_fmt}_{'x'.join(map(str, shape))}", make)


def _some_degenerate(count: int) -> Tensor:
    """Every third box has no width, and every fifth a negative height."""
    boxes = grid_boxes(count)
    boxes[::3, 2] = boxes[::3, 0]
    boxes[::5] = boxes[::5][:, [0, 3, 2, 1]]
    return boxes


def _non_finite() -> Tensor:
    """Each of the four coordinates as NaN, infinity and minus infinity, then a sound box."""
    boxes = grid_boxes(13)
    for row, (column, value) in enumerate(itertools.product(range(4), [torch.nan, torch.inf, -torch.inf])):
        boxes[row, column] = value
    return boxes


_FIVE_COLUMNS = BadCall("boxes", torch.ones(2, 5))

ENTRIES = (
    Entry(
        tritonops.box_area,
        (
            Sample("ordinary", lambda: {"boxes": grid_boxes(7)}),
            Sample("batched", lambda: {"boxes": clustered_boxes(24).view(2, 3, 4, 4)}),
            Sample("xywh", lambda: {"boxes": clustered_boxes(7), "fmt": "xywh"}),
            Sample("cxcywh", lambda: {"boxes": clustered_boxes(7), "fmt": "cxcywh"}),
            Sample("empty", lambda: {"boxes": torch.empty(0, 4)}),
        ),
        (_FIVE_COLUMNS, BadCall("fmt", "yxyx")),
        peer="torchvision.ops.box_area",
        differentiable=("boxes",),
        dtypes=FLOATS + INTEGERS,
        has_kernel=False,
    ),
    Entry(
        tritonops.box_convert,
        (
            _conversion("cxcywh", "xyxy", 7),
            _conversion("xyxy", "xywh", 0),
            *(_conversion(old, new, 2, 3) for old, new in itertools.product(UPRIGHT_FORMATS, repeat=2)),
            *(_conversion(old, new, 2, 3) for old, new in itertools.product(ROTATED_FORMATS, repeat=2)),
        ),
        (_FIVE_COLUMNS, BadCall("in_fmt", "yxyx"), BadCall("out_fmt", "yxyx"), BadCall("out_fmt", "xywhr")),
        peer="torchvision.ops.box_convert",
        differentiable=("boxes",),
        dtypes=FLOATS + INTEGERS,
        has_kernel=False,
    ),
    Entry(
        tritonops.clip_boxes_to_image,
        (
            Sample("ordinary", lambda: {"boxes": grid_boxes(9) - 2.5, "size": (8, 11)}),
            Sample("batched", lambda: {"boxes": clustered_boxes(24).view(2, 3, 4, 4) - 200, "size": (300, 500)}),
            Sample("empty", lambda: {"boxes": torch.empty(0, 4), "size": (8, 11)}),
        ),
        (_FIVE_COLUMNS, BadCall("size", (1, 2, 3)), BadCall("size", (-1, 2)), BadCall("size", 8, TypeError)),
        peer="torchvision.ops.clip_boxes_to_image",
        dtypes=(*FLOATS, torch.int64),
        differentiable=("boxes",),
        has_kernel=False,
    ),
    Entry(
        tritonops.remove_small_boxes,
        (
            Sample("ordinary", lambda: {"boxes": grid_boxes(20), "min_size": 3.0}),
            Sample("non_finite", lambda: {"boxes": _non_finite(), "min_size": 1.0}),
            Sample("empty", lambda: {"boxes": torch.empty(0, 4), "min_size": 1.0}),
        ),
        (_FIVE_COLUMNS, BadCall("boxes", torch.ones(2, 3, 4)), BadCall("min_size", torch.nan)),
        peer="torchvision.ops.remove_small_boxes",
        dtypes=FLOATS + INTEGERS,
        has_kernel=False,
        syncs=1,
    ),
    Entry(
        tritonops.degenerate_boxes,
        (
            Sample("ordinary", lambda: {"boxes": _some_degenerate(20)}),
            Sample("several_programs", lambda: {"boxes": _some_degenerate(600)}),
            Sample("non_finite", lambda: {"boxes": _non_finite()}),
            Sample("empty", lambda: {"boxes": torch.empty(0, 4)}, launches=False),
        ),
        (_FIVE_COLUMNS, BadCall("boxes", torch.ones(4))),
        dtypes=FLOATS + INTEGERS,
    ),
    Entry(
        tritonops.check_boxes,
        (
            Sample("tensors", lambda: {"targets": [grid_boxes(count, count) for count in (3, 0, 5)]}),
            Sample("dicts", lambda: {"targets": [{"boxes": clustered_boxes(count)} for count in (300, 1)]}),
            Sample("no_boxes", lambda: {"targets": [torch.empty(0, 4)]}, launches=False),
            Sample("no_images", lambda: {"targets": []}, launches=False),
        ),
        (
            BadCall("targets", [torch.ones(2, 5)]),
            BadCall("targets", [{"labels": torch.ones(2)}]),
            BadCall("targets", [torch.ones(2, 4)]),
            BadCall("targets", [grid_boxes(1), torch.ones(1, 4, device="meta")]),
            BadCall("targets", grid_boxes(2), TypeError),
        ),
        dtypes=FLOATS + INTEGERS,
        compiles=False,
        syncs=1,
    ),
)
