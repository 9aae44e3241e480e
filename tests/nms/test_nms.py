"""NMS on inputs whose right answer is known by hand."""

from math import inf, nan

import numpy as np
import pytest
import torch

from tritonops import batched_nms, box_iou, nms, nms_padded
from tritonops._cases.inputs import chain, clustered_boxes, distinct_scores


def falling(count):
    return torch.linspace(0.9, 0.1, count)


def kept(route, boxes, threshold=0.5, *, dtype=torch.float32, scores=None, classes=None):
    boxes = torch.tensor(boxes, dtype=torch.float64).to(dtype)
    scores = falling(len(boxes)) if scores is None else torch.as_tensor(scores)
    if classes is None:
        return route(nms, boxes, scores, threshold).tolist()
    return route(batched_nms, boxes, scores, torch.as_tensor(classes), threshold).tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_iou_equal_to_the_threshold_does_not_suppress(route, dtype):
    assert kept(route, [[0, 0, 10, 1], [0, 0, 3, 1]], 0.3, dtype=dtype) == [0, 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("seed", range(4))
def test_verdict_flips_within_one_ulp_of_box_iou(route, dtype, seed):
    boxes = clustered_boxes(2, seed).to(dtype) / 3
    iou = route(box_iou, boxes[:1], boxes[1:]).numpy()[0, 0]
    assert 0 < iou < 1
    assert route(nms, boxes, falling(2), float(iou)).tolist() == [0, 1]
    assert route(nms, boxes, falling(2), float(np.nextafter(iou, 0 * iou))).tolist() == [0]


def test_thresholds_of_zero_and_one(route):
    assert kept(route, [[0, 0, 4, 4], [4, 0, 8, 4], [3.99, 3.99, 9, 9]], 0) == [0, 1]
    assert kept(route, [[0, 0, 4, 4], [0, 0, 4, 4]], 1) == [0, 1]


def test_equal_scores_go_to_the_lowest_index(route):
    boxes = [[10 * i, 0, 10 * i + 5, 5] for i in range(1001)]
    assert kept(route, boxes, scores=torch.ones(1001), classes=torch.arange(1001) % 3) == list(range(1001))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_score_order(route, dtype):
    scores = torch.tensor([-0.0, 0.0, -inf, nan, -0.0, inf, -nan, -1, -2, 1], dtype=dtype)
    apart = [[i, 0, i + 1, 1] for i in range(len(scores))]
    assert kept(route, apart, scores=scores) == [3, 6, 5, 9, 0, 1, 4, 7, 8, 2]


@pytest.mark.parametrize(
    "scores", [torch.tensor([1, 1 + 1e-12], dtype=torch.float64), torch.tensor([2**30, 2**30 + 1])], ids=str
)
def test_scores_are_not_narrowed(route, scores):
    assert kept(route, [[0, 0, 4, 4]] * 2, scores=scores) == [1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int16, torch.int64])
def test_areas_past_the_input_type(route, dtype):
    assert kept(route, [[0, 0, 320, 320], [0, 0, 320, 288]], dtype=dtype) == [0]


def test_unsigned_boxes_that_are_apart(route):
    assert kept(route, [[0, 0, 10, 10], [20, 20, 30, 30], [0, 0, 10, 9]], dtype=torch.uint8) == [0, 1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_large_class_with_half_boxes(route, dtype):
    boxes = [[640, 640, 672, 672], [640, 640, 672, 668], [768, 768, 800, 800]]
    with torch.autocast(route.device, dtype):
        assert kept(route, boxes, dtype=dtype, classes=[90] * 3) == [0, 2]


@pytest.mark.parametrize(
    ("boxes", "classes", "expected"),
    [
        ([[-11, -11, -1, -1]] * 2, [0, 1], [0, 1]),
        ([[0, 0, 4, 4], [0, 0, 4, 4], [0, 0, 1e9, 1e9]], [1, 1, 0], [0, 2]),
        ([[0, 0, 4, 4], [0, 0, 4, 4], [nan, 0, 4, 4]], [0, 0, 1], [0, 2]),
        ([[0, 0, 4, 4]] * 4, [2**62, 2**62 + 1, 1, 2**62], [0, 1, 2]),
        ([[0, 0, 4, 4]] * 6, [0.0, -0.0, 0.5, 0.25, nan, nan], [0, 2, 3, 4, 5]),
        ([[0, 0, 4, 4]] * 3, [True, False, True], [0, 1]),
    ],
)
def test_classes_are_only_compared(route, boxes, classes, expected):
    assert kept(route, boxes, classes=classes) == expected


@pytest.mark.parametrize("odd", [[nan, 0, 4, 4], [0, 0, inf, 4], [-inf, -inf, inf, inf], [4, 4, 0, 0], [0, 4, 4, 0]])
def test_non_finite_and_inverted_boxes_overlap_nothing(route, odd):
    assert kept(route, [odd, [0, 0, 4, 4], odd, [0, 0, 4, 4]], 0.01) == [0, 1, 2]


def test_boxes_without_area(route):
    assert kept(route, [[5, 5, 5, 5], [5, 5, 5, 5], [0, 0, 9, 9]]) == [0, 1, 2]


def test_chain_keeps_every_other_box_across_tiles(route):
    assert route(nms, *chain(530), 0.5).tolist() == list(range(0, 530, 2))


def test_no_boxes(route):
    with route.active(launches=False):
        result = nms(torch.empty(0, 4, device=route.device), torch.empty(0, device=route.device), 0.5)
    assert (result.shape, result.dtype, result.device.type) == ((0,), torch.int64, route.device)


def test_batched_takes_an_empty_list_of_boxes():
    assert batched_nms(torch.tensor([]), torch.tensor([]), torch.tensor([]), 0.5).tolist() == []


def test_one_survivor_under_compile(route):
    torch.compiler.reset()
    compiled = torch.compile(lambda boxes, scores: nms(boxes, scores, 0.5) + 1, fullgraph=True, backend="aot_eager")
    assert route(compiled, torch.tensor([[0.0, 0, 4, 4]] * 2), falling(2)).tolist() == [1]


def test_inputs_that_need_gradients_and_zero_strides(route):
    boxes = torch.tensor([0.0, 0, 4, 4], requires_grad=True).expand(5, 4)
    assert route(nms, boxes, torch.ones((), requires_grad=True).expand(5), 0.5).tolist() == [0]


@pytest.mark.parametrize("threshold", [np.float32(0.5), torch.tensor(0.5)], ids=["numpy", "tensor"])
def test_threshold_of_another_number_type(threshold):
    assert nms(*chain(4), threshold).tolist() == [0, 2]


def test_too_many_boxes_are_refused():
    count = 2**30 + 1
    with pytest.raises(ValueError, match=r"boxes must hold at most 2\*\*30"):
        nms(torch.zeros(4).expand(count, 4), torch.zeros(()).expand(count), 0.5)


def test_padded_by_hand(route):
    boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 3], [5, 5, 9, 9], [10, 10, 12, 12]]).expand(3, 4, 4)
    scores = torch.tensor([[0.9, 0.8, 0.7, 0.6], [0.25, 0.5, nan, 0.125], [0.25, 0, 0, -inf]])
    indices, counts = route(nms_padded, boxes, scores, 0.5, 2, score_threshold=0.25)
    assert indices.tolist() == [[0, 2], [1, -1], [-1, -1]]
    assert counts.tolist() == [2, 1, 0]
    assert indices.dtype == counts.dtype == torch.int64


def test_score_threshold_is_rounded_to_the_scores_type(route):
    boxes, scores = clustered_boxes(1)[None], torch.tensor([[0.1]])
    assert route(nms_padded, boxes, scores, 0.5, 1, score_threshold=0.1)[1].tolist() == [0]
    assert route(nms_padded, boxes, scores.double(), 0.5, 1, score_threshold=0.1)[1].tolist() == [1]


def test_padded_finds_survivors_behind_many_duplicates(route):
    boxes = torch.tensor([0.0, 0, 4, 4]).repeat(1, 700, 1)
    boxes[0, 699] += 10
    assert route(nms_padded, boxes, falling(700)[None], 0.5, 3)[0].tolist() == [[0, 699, -1]]


def test_padded_is_a_prefix_of_batched_nms(route):
    boxes, scores, classes = clustered_boxes(90), distinct_scores(90), torch.arange(90) % 2
    indices, _ = route(nms_padded, boxes[None], scores[None], 0.5, 12, idxs=classes[None])
    assert indices[0].tolist() == route(batched_nms, boxes, scores, classes, 0.5)[:12].tolist()
