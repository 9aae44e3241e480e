"""TensorFlow's multi-class NMS, beyond its golden files."""

from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import routes
from tests.support.routes import compiled_only, reference
from tritonops import combined_non_max_suppression, nms
from tritonops._cases.inputs import grid_boxes, labels
from tritonops._core.tensors import moved
from tritonops.diagnostics.agreement import assert_same

TF_TRT_CLASSES = "89 6 85 51 68 1 1 78 51 27 61 63 30 49 78 45 8 46 76 10 35 37 24 77 13 16 35 27 28 25"


def test_tf_trt_reproducer():
    """The golden file `tftrt_topk_2048x90` holds the kernel to the same classes."""
    rng = np.random.RandomState(666)
    boxes, scores = (torch.tensor(rng.rand(*shape), dtype=torch.float32) for shape in [(1, 2048, 1, 4), (1, 2048, 90)])
    result = reference(combined_non_max_suppression, boxes, scores, 2048, 30, 0.1, 0.001)
    assert result.nmsed_classes[0].tolist() == list(map(int, TF_TRT_CLASSES.split()))


@pytest.mark.parametrize("count", [600, pytest.param(12_000, marks=compiled_only)])
def test_survivors_behind_candidates_that_all_suppress_each_other(route, count):
    boxes = torch.tensor([0.0, 0, 0.5, 0.5]).repeat(1, count, 1, 1)
    boxes[0, -1] += 0.5
    scores = torch.linspace(1, 0.5, count).view(1, count, 1)
    result = route(combined_non_max_suppression, boxes, scores, 3, 3)
    assert result.valid_detections.tolist() == [2]
    assert result.nmsed_scores.tolist() == [[1, 0.5, 0]]
    assert result.nmsed_boxes.tolist() == [[[0, 0, 0.5, 0.5], [0.5, 0.5, 1, 1], [0, 0, 0, 0]]]


def test_scores_below_minus_one_are_not_displaced_by_padding(route):
    result = route(combined_non_max_suppression, torch.rand(1, 1, 1, 4), torch.tensor([[[-5.0, -3]]]), 4, 3)
    assert (result.nmsed_scores.tolist(), result.nmsed_classes.tolist()) == ([[-3, -5, 0]], [[1, 0, 0]])


def test_ties_go_to_the_lowest_class_then_box(route):
    boxes = torch.tensor([[0.0, 0, 1, 1], [2, 2, 3, 3]]).view(1, 2, 1, 4)
    result = route(combined_non_max_suppression, boxes, torch.ones(1, 2, 2), 2, 3, clip_boxes=False)
    assert (result.nmsed_classes.tolist(), result.nmsed_boxes[0, :, 0].tolist()) == ([[0, 0, 1]], [0, 2, 0])


@settings(max_examples=12)
@pytest.mark.slow
@given(st.integers(0, 99), st.integers(1, 3), st.integers(1, 12), st.integers(1, 30))
def test_equals_uncapped_nms_of_each_class(route, seed, classes, per_class, total):
    boxes, scores = grid_boxes(25, seed, cells=5), labels(25 * classes, 20, seed).float().view(25, classes)
    pool = [(c, i) for c in range(classes) for i in reference(nms, boxes, scores[:, c], 0.25)[:per_class].tolist()]
    best = sorted(pool, key=lambda pair: -scores[pair[::-1]])[:total]
    result = route(combined_non_max_suppression, boxes[None, :, None], scores[None], per_class, total, 0.25, -1, 0, 0)
    assert result.valid_detections.tolist() == [len(best)]
    assert result.nmsed_classes[0, : len(best)].tolist() == [c for c, _ in best]
    assert result.nmsed_boxes[0, : len(best)].tolist() == [boxes[i].tolist() for _, i in best]


def test_a_large_limit_for_each_class_costs_nothing(kernel):
    def launch_sizes(per_class):
        inputs = moved((torch.rand(1, 4000, 1, 4), torch.rand(1, 4000, 3)), kernel.device)
        with routes.recorded_launches(run=False), kernel.active() as launches:
            combined_non_max_suppression(*inputs, per_class, 30)
        return [[arg for arg in launch.args if isinstance(arg, int)] for launch in launches]

    assert launch_sizes(4000) == launch_sizes(30)


@pytest.mark.parametrize("most", [2, 7])
def test_more_lists_than_fit_the_mask(kernel, most):
    arguments = (grid_boxes(30).view(3, 10, 1, 4) / 16, labels(90, 50).float().view(3, 10, 3), 5, 8)
    with mock.patch("tritonops.kernels.nms.nms.MAX_IMAGES", most):
        result = kernel(combined_non_max_suppression, *arguments)
    assert_same(result, reference(combined_non_max_suppression, *arguments))
