"""Every differentiable box function, on boxes that aren't finite or whose areas overflow."""

from functools import partial
from math import inf, nan

import pytest
import torch

import tritonops
from tests.support.routes import compiled_only, reference
from tritonops.compat import mmcv
from tritonops.diagnostics.agreement import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's arithmetic

SPOILERS = [nan, inf, -inf, 3e38, -3e38]
UPRIGHT = torch.tensor([[2.0, 6, 5, 10], [3, 4, 8, 9], [22, 15, 22, 15], [30, 31, 34, 37]])
ROTATED = torch.cat([UPRIGHT * torch.tensor([[1], [1], [0], [1]]), torch.tensor([[0.0], [0.3], [0], [1]])], 1)
CORNERS = tritonops.box_convert(ROTATED, "cxcywhr", "xyxyxyxy")


def diff_iou_rotated(first, second):
    return mmcv.diff_iou_rotated_2d(first[None], second[None])[0]


# The function, sound boxes in its format, and whether it pairs them row by row.
FUNCTIONS = {
    **{fmt: (partial(tritonops.box_iou, fmt=fmt), UPRIGHT, False) for fmt in ("xyxy", "xywh", "cxcywh")},
    **{
        kind + end: (getattr(tritonops, f"{kind}_box_iou{end}"), UPRIGHT, bool(end))
        for kind in ("generalized", "distance", "complete")
        for end in ("", "_loss")
    },
    **{fmt: (partial(tritonops.box_iou, fmt=fmt), ROTATED, False) for fmt in ("xywhr", "cxcywhr")},
    "xyxyxyxy": (partial(tritonops.box_iou, fmt="xyxyxyxy"), CORNERS, False),
    **{
        f"{function.__name__}_{mode}{'_aligned' * aligned}": (
            partial(function, mode=mode, aligned=aligned),
            boxes,
            aligned,
        )
        for function, boxes in ((mmcv.bbox_overlaps, UPRIGHT), (mmcv.box_iou_rotated, ROTATED))
        for mode in ("iou", "iof")
        for aligned in (False, True)
    },
    "diff_iou_rotated_2d": (diff_iou_rotated, ROTATED, True),
}
INTERPRETED = ("complete_loss", "distance", "diff_iou_rotated_2d")


def gradients(function, first, second, upstream=1.0):
    leaves = first.clone().requires_grad_(), second.clone().requires_grad_()
    out = function(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, torch.full_like(out, upstream))


def spoiled(boxes, value):
    """Each box with each of its numbers replaced in turn."""
    return torch.where(torch.eye(boxes.shape[1], dtype=torch.bool), value, boxes[:, None]).flatten(0, 1)


@pytest.mark.parametrize(
    "name", [name if name in INTERPRETED else pytest.param(name, marks=compiled_only) for name in FUNCTIONS]
)
def test_routes_agree_and_sound_pairs_are_untouched(kernel, name):
    function, sound, paired = FUNCTIONS[name]
    bad = torch.cat([spoiled(sound, value) for value in SPOILERS])
    first, second, count = torch.cat([bad, sound]), sound.roll(1, 0), len(bad)
    if paired:
        first = torch.cat([bad.repeat_interleave(len(sound), 0), sound])
        second, count = second.repeat(len(bad) + 1, 1), len(bad) * len(sound)
    for order in (function, lambda a, b: function(b, a)):
        actual, expected = (route(gradients, order, first, second) for route in (kernel, reference))
        assert_same(actual, expected)
        assert_same(actual[1][count:], reference(gradients, order, sound, sound.roll(1, 0))[1])
        assert actual[1][~first.isfinite().all(1), :5].isnan().all()
        if sound is UPRIGHT:
            assert actual[1][:count].isnan().all()
            assert actual[2][:count].isnan().all()


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 2.0**62), (torch.float64, 2.0**510)], ids=str)
def test_the_largest_boxes_that_have_gradients(route, dtype, limit):
    first = torch.tensor([[-1, -1, 1, 1], [-1, -1, 1, 1.001]], dtype=dtype) * limit
    gradient = route(gradients, tritonops.complete_box_iou_loss, first, first[[0, 0]] / 2)[1]
    assert gradient[0].isfinite().all()
    assert gradient[1].isnan().all()


@pytest.mark.parametrize("name", ["complete_loss", "distance"])
def test_infinite_upstream_gives_nan(route, name):
    _, *both = route(gradients, FUNCTIONS[name][0], UPRIGHT, UPRIGHT.roll(1, 0), inf)
    assert torch.cat(both).isnan().all()


@pytest.mark.parametrize("padding", [inf, 1e30, nan])
def test_an_unused_pair_leaves_the_gradient_alone(route, padding):
    others = torch.tensor([[1, 1, 3, 3], [0, 0, padding, padding]])
    _, first, second = route(
        gradients, lambda a, b: tritonops.box_iou(a, b)[:, 0], torch.tensor([[0.0, 0, 2, 2]]), others
    )
    assert_same(first, torch.tensor([[2, 2, 6, 6]]) / 49)
    assert second[1].tolist() == [0, 0, 0, 0]
