"""The operators that MMCV 2.2.0 can run on a CPU, against its outputs and gradients."""

import pytest
import torch

from tests import golden
from tests.support.gradients import with_gradient
from tritonops.compat import mmcv
from tritonops.diagnostics.agreement import assert_same


def arguments_of(case):
    """In MMCV's order, since its modules pass them by position."""
    return *case.inputs.values(), *case.kwargs.values()


def check_both_passes(route, function, case):
    expected = case.outputs
    result = route(with_gradient, function, *arguments_of(case), upstream=expected["upstream"])
    assert_same(result, (expected["output"], expected["gradient"]))


@golden.cases("roi_align")
def test_roi_align(route, case):
    check_both_passes(route, mmcv.roi_align, case)


@golden.cases("rotated_feature_align")
def test_rotated_feature_align(route, case):
    check_both_passes(route, mmcv.rotated_feature_align, case)


@golden.cases("active_rotated_filter")
def test_active_rotated_filter(route, case):
    check_both_passes(route, mmcv.active_rotated_filter, case)


@golden.cases("box_iou_quadri")
def test_box_iou_quadri(route, case):
    """MMCV is right only for rectangles. Other shapes are held to shapely."""
    assert case.outputs["output"].any()
    assert_same(route(mmcv.box_iou_quadri, *arguments_of(case)), case.outputs["output"])


@golden.cases("nms_quadri")
def test_nms_quadri(route, case):
    assert_same(route(mmcv.nms_quadri, *arguments_of(case)), (case.outputs["dets"], case.outputs["inds"]))


@golden.cases("nms_match")
def test_nms_match(route, case):
    expected = case.outputs["indices"].split(case.outputs["sizes"].tolist())
    assert_same(route(mmcv.nms_match, *arguments_of(case)), expected)


@pytest.mark.parametrize("rows", [0, 3])
def test_nms_match_gives_arrays_for_an_array(rows):
    dets = torch.tensor([[0.0, 0, 2, 2, 1], [5, 5, 6, 6, 2], [0, 0, 2, 1, 3]])[:rows].numpy()
    groups = mmcv.nms_match(dets.astype(">f4"), 0.5)  # in the other byte order, too
    assert [(type(group), group.tolist()) for group in groups] == [(type(dets), [2, 0]), (type(dets), [1])][:rows]
