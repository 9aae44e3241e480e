"""IoU against pycocotools, and NMS against its definition."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.coco import coco_iou
from tests.support.routes import compiled_only, reference
from tritonops import mask_iou, mask_nms, pack_masks
from tritonops._cases.inputs import distinct_scores, labels
from tritonops._cases.masks.inputs import extremes, logits, noise
from tritonops._cases.masks.mask_overlap import candidates
from tritonops.kernels.common.tuning import overridden


def assert_equals_coco(route, masks1, masks2, crowd=None):
    assert torch.equal(route(mask_iou, masks1, masks2, crowd=crowd), coco_iou(masks1, masks2, crowd))


@compiled_only
@settings(max_examples=10)
@given(st.integers(1, 140), st.integers(1, 140), st.integers(0, 99))
def test_equals_pycocotools(route, height, width, seed):
    masks = torch.cat([logits(3, height, width, seed) > 0, noise(1, height, width, seed=seed)])
    assert_equals_coco(route, masks[::2], masks[1::2], labels(2, 2, seed))


@pytest.mark.parametrize("size", [(1, 1), (33, 5)])
def test_empty_full_and_one_pixel(route, size):
    assert_equals_coco(route, extremes(*size), extremes(*size), torch.tensor([True, False, False, True]))


@compiled_only
def test_4k(route, masks_in_4k):
    assert_equals_coco(route, masks_in_4k, masks_in_4k, torch.tensor([0, 0, 1, 0]))


@compiled_only
def test_more_rivals_than_the_programs_take_at_once(route):
    assert_equals_coco(route, noise(1, 2, 3), noise(66_000, 2, 3, 0.1, 1))


def test_counts_dont_overflow_the_masks_type(route):
    masks = torch.ones(1, 16, 16, dtype=torch.uint8)
    assert route(mask_iou, masks, masks).tolist() == [[1]]


@compiled_only
def test_counts_are_exact_past_float32(route):
    full = torch.ones(1, 4097, 4097, dtype=torch.bool)
    holed = full.clone()
    holed[0, 5, 5] = False
    assert route(mask_iou, full, holed).item() == 1 - 2**-24


def test_a_crowd_divides_by_the_first_masks_area(route):
    small, large = torch.tensor([[[1, 1, 0, 0, 0]]]), torch.tensor([[[0, 1, 1, 1, 0]]] * 2)
    assert route(mask_iou, pack_masks(small), large, crowd=torch.tensor([0, 1])).tolist() == [[0.25, 0.5]]


def by_definition(masks, scores, iou_threshold, labels=None):
    too_much, kept = coco_iou(masks > 0, masks > 0) > iou_threshold, []
    if labels is not None:
        too_much &= labels[:, None] == labels
    for mask in scores.argsort(descending=True, stable=True).tolist():
        if not too_much[mask, kept].any():
            kept.append(mask)
    return kept


@pytest.mark.parametrize(("classes", "threshold"), [(0, 0.5), (2, 0.2)])
def test_nms_is_greedy(route, classes, threshold):
    arguments = candidates(7, 40, 30, classes, threshold)
    expected = by_definition(**arguments)
    assert 1 < len(expected) < 7
    assert route(mask_nms, **arguments).tolist() == expected


@compiled_only
@pytest.mark.parametrize("classes", [0, 3])
def test_nms_across_tiles_and_windows(route, classes):
    arguments = candidates(1200, 70, 90, classes)
    expected = by_definition(**arguments)
    assert route(mask_nms, **arguments).tolist() == expected
    with overridden(nms_window_tiles=1):
        assert route(mask_nms, **arguments).tolist() == expected


def test_a_dropped_mask_drops_no_other_and_the_threshold_itself_is_spared(route):
    chain = torch.tensor([[[1, 1, 1, 0, 0]], [[0, 1, 1, 1, 0]], [[0, 0, 1, 1, 1]]])
    scores = torch.tensor([3, 2, 1])
    assert route(mask_nms, chain, scores, 0.4).tolist() == [0, 2]
    assert route(mask_nms, chain, scores, 0.5).tolist() == [0, 1, 2]
    assert route(mask_nms, chain, scores, 0.2, torch.tensor([1, 2, 1])).tolist() == [0, 1, 2]


def test_packed_masks_give_what_dense_ones_do():
    masks, scores = logits(20, 40, 30), distinct_scores(20)
    assert torch.equal(reference(mask_nms, pack_masks(masks), scores, 0.3), reference(mask_nms, masks, scores, 0.3))
    with pytest.raises(TypeError, match=r"masks2 must be a torch\.Tensor or a PackedMasks, got ndarray"):
        mask_iou(masks, masks.numpy())
