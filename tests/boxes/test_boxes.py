"""Operations on single boxes: narrow types, known values, and what `check_boxes` reports."""

import itertools
import math
from unittest import mock

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

import tritonops
from tests.support import compiler
from tritonops._cases.inputs import grid_boxes
from tritonops.diagnostics.agreement import assert_same
from tritonops.ops import boxes as box_ops


def assert_values(actual, expected, dtype=torch.float32):
    torch.testing.assert_close(actual, torch.tensor(expected, dtype=dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int16], ids=str)
def test_area_beyond_the_input_type(dtype):
    assert_values(tritonops.box_area(torch.tensor([[0, 0, 320, 320]], dtype=dtype)), [102400])


@pytest.mark.parametrize(
    ("box", "dtype", "in_fmt", "out_fmt", "expected"),
    [
        ([200, 200, 100, 101], torch.uint8, "xywh", "xyxy", [200, 200, 300, 301]),
        ([200, 200, 251, 250], torch.uint8, "xyxy", "cxcywh", [225.5, 225, 51, 50]),
        ([-100, 0, 100, 1], torch.int8, "xyxy", "xywh", [-100, 0, 200, 1]),
        ([1024, 1024, 1, 1], torch.bfloat16, "cxcywh", "xyxy", [1023.5, 1023.5, 1024.5, 1024.5]),
        ([40000, 0, 49984, 2], torch.float16, "xyxy", "cxcywh", [44992, 1, 9984, 2]),
        ([1, 1, 5, 3, 0], torch.uint8, "cxcywhr", "xywhr", [-1.5, -0.5, 5, 3, 0]),
    ],
)
def test_conversion_is_not_done_in_the_input_type(box, dtype, in_fmt, out_fmt, expected):
    assert_values(tritonops.box_convert(torch.tensor(box, dtype=dtype), in_fmt, out_fmt), expected)


def test_a_quarter_turn_is_counter_clockwise_in_the_image():
    corners = tritonops.box_convert(torch.tensor([10.0, 20, 4, 2, 90]), "xywhr", "xyxyxyxy")
    assert_same(corners, torch.tensor([10.0, 20, 10, 16, 12, 16, 12, 20]))


def test_conversion_to_the_same_format_copies():
    boxes = grid_boxes(3)
    tritonops.box_convert(boxes, "xyxy", "xyxy").zero_()
    assert torch.equal(boxes, grid_boxes(3))


@given(
    box=st.tuples(*[st.floats(-500, 500)] * 2, *[st.floats(1, 500)] * 2, st.floats(-179, 179)),
    formats=st.permutations(box_ops.ROTATED_FORMATS) | st.permutations(box_ops.UPRIGHT_FORMATS),
)
def test_conversions_equal_torchvisions(box, formats):
    start = "xywhr" if "xywhr" in formats else "xywh"
    boxes = torch.tensor([box[: len(start)]], dtype=torch.float64)
    for pair in itertools.pairwise([start, *formats]):
        converted = torchvision.ops.box_convert(boxes, *pair)
        assert_same(tritonops.box_convert(boxes, *pair), converted)
        boxes = converted


def test_clipping_reaches_an_edge_that_a_half_type_cannot_hold():
    boxes = torch.tensor([[-4, 8, 2048, 2048]], dtype=torch.bfloat16)
    assert_values(tritonops.clip_boxes_to_image(boxes, (801, 1333)), [[0, 8, 1333, 801]])


def test_clipped_integers_stay_integers_in_an_image_larger_than_their_type():
    boxes = torch.tensor([[-3, 2, 120, 120]], dtype=torch.int8)
    assert_values(tritonops.clip_boxes_to_image(boxes, (100, 300)), [[0, 2, 120, 100]], torch.int8)


@pytest.mark.parametrize(
    ("boxes", "dtype", "min_size"),
    [
        ([[20, 20, 10, 10], [0, 0, 5, 5]], torch.uint8, 5),
        ([[0, 0, 4, 4], [-100, -100, 100, 100]], torch.int8, 5),
        ([[0.5, 0.5, 512, 512], [0, 0, 512, 512]], torch.bfloat16, 512),
    ],
)
def test_small_boxes_are_measured_after_widening(boxes, dtype, min_size):
    assert_values(tritonops.remove_small_boxes(torch.tensor(boxes, dtype=dtype), min_size), [1], torch.int64)


COORDINATE = st.sampled_from([-math.inf, -3e38, -1, -0.0, 0, 1e-45, 1, 3e38, math.inf, math.nan])


@given(rows=st.lists(st.tuples(*[COORDINATE] * 4), max_size=20))
def test_degenerate_boxes_equal_the_definition(route, rows):
    rows = [*rows, (-3e38, 0, 3e38, 1e-45), (-0.0, 0, 0, 1)]
    expected = [not (all(map(math.isfinite, box)) and box[2] - box[0] > 0 and box[3] - box[1] > 0) for box in rows]
    assert_values(route(tritonops.degenerate_boxes, torch.tensor(rows)), expected, torch.bool)


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (10, 200, torch.uint8),
        (-100, 100, torch.int8),
        (2**60, 2**60 + 1, torch.int64),
        (-60000, 60000, torch.float16),
        (-2, -1, torch.bfloat16),
        (1, 1 + 1e-15, torch.float64),
        (1e300, 1e301, torch.float64),
    ],
)
def test_degenerate_boxes_are_judged_exactly(route, low, high, dtype):
    boxes = torch.tensor([[low, low, high, high], [high, low, low, high], [low, high, high, high]], dtype=dtype)
    assert_values(route(tritonops.degenerate_boxes, boxes), [False, True, True], torch.bool)


@pytest.mark.parametrize("count", [1, 255, 256, 257])
def test_only_the_last_box_is_degenerate(route, count):
    boxes = grid_boxes(count)
    boxes[-1, 3] = -1
    assert route(tritonops.degenerate_boxes, boxes).nonzero().tolist() == [[count - 1]]


def batch():
    return [grid_boxes(count, count) for count in (3, 0, 300, 1)]


@pytest.mark.parametrize("wrap", [lambda boxes: boxes, lambda boxes: {"boxes": boxes}], ids=["tensors", "dicts"])
@pytest.mark.parametrize(
    ("target", "index", "box"),
    [(0, 0, [1.0, 2.0, 1.0, 4.0]), (2, 0, [1.0, 2.0, 3.0, math.nan]), (2, 299, [1.0, 2.0, math.inf, 4.0])],
)
def test_first_bad_box_is_reported_with_its_place_and_values(route, wrap, target, index, box):
    images = batch()
    images[target][index] = torch.tensor(box)
    images[3][0] = 0
    with pytest.raises(ValueError, match="degenerate") as caught:
        route(tritonops.check_boxes, [wrap(boxes) for boxes in images])
    assert f"targets[{target}] has a degenerate box at index {index}: {box}" in str(caught.value)


def device_that_also_flags(position):
    honest = box_ops._degenerate_boxes

    def faulty(boxes):
        flags = honest(boxes)
        flags[position] = True
        return flags

    return mock.patch.object(box_ops, "_degenerate_boxes", faulty)


def test_sound_box_that_is_flagged_is_blamed_on_the_device(route):
    with device_that_also_flags(5), pytest.raises(RuntimeError, match="computing wrongly") as caught:
        route(tritonops.check_boxes, batch())
    assert "index 2 of targets[2]" in str(caught.value)
    assert str(batch()[2][2].tolist()) in str(caught.value)


def test_faulty_device_does_not_hide_a_bad_box(route):
    images = batch()
    images[3][0] = 0
    with device_that_also_flags(0), pytest.raises(ValueError, match=r"targets\[3\] has a degenerate box at index 0"):
        route(tritonops.check_boxes, images)


@pytest.mark.parametrize(("edge", "dtype"), [(4096, torch.int16), (2**30, torch.int64)])
def test_images_of_different_types_are_not_rounded_to_one(route, edge, dtype):
    images = [grid_boxes(2).half(), torch.tensor([[edge, 0, edge + 1, 1]], dtype=dtype)]
    assert route(tritonops.check_boxes, images) is None


def test_boxes_that_need_a_gradient_can_be_checked(route):
    assert route(tritonops.check_boxes, [boxes.requires_grad_() for boxes in batch()]) is None


@pytest.mark.slow
def test_any_batch_takes_one_launch_of_one_binary(kernel):
    boxes = grid_boxes(60).to(kernel.device)
    with kernel.active() as launches:
        for images in range(1, 51):
            tritonops.check_boxes([boxes[start : start + 1 + start % 4] for start in range(images)])
    assert len(launches) == 50
    assert list(compiler.compile_for("sm_90", compiler.described(launches)).values()) == [1]
