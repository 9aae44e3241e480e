"""NMS and proposals against the outputs of TensorFlow 2.22.0, MXNet 1.9.1 and MMCV 2.2.0."""

import torch

import tritonops
from tests import golden
from tritonops.compat import mmcv


def replay(route, function, case):
    inputs = case.inputs
    has_work = all(tensor.numel() for tensor in inputs.values()) and case.kwargs.get("max_output_size") != 0
    return route(function, launches=has_work, **inputs, **case.kwargs)


def assert_copied(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_computed(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-4)


@golden.cases("combined_non_max_suppression", slow=lambda case: case.name == "tftrt_topk_2048x90")
def test_combined_non_max_suppression(route, case):
    result, expected = replay(route, tritonops.combined_non_max_suppression, case)._asdict(), case.outputs
    if case.meta.get("tied"):
        for name in ("nmsed_scores", "valid_detections"):
            assert_copied(result[name], expected[name])
        assert rows_of(result) == rows_of(expected)
    else:
        assert_copied(result, expected)


def rows_of(outputs):
    columns = [outputs["nmsed_boxes"], outputs["nmsed_scores"][..., None], outputs["nmsed_classes"][..., None]]
    return [sorted(image) for image in torch.cat(columns, 2).tolist()]


@golden.cases("non_max_suppression_with_scores")
def test_non_max_suppression_with_scores(route, case):
    indices, scores = replay(route, tritonops.non_max_suppression_with_scores, case)
    assert_copied(indices, case.outputs["selected_indices"])
    compare = assert_computed if case.kwargs.get("soft_nms_sigma") else assert_copied
    compare(scores, case.outputs["selected_scores"])


@golden.cases("proposal", slow=lambda case: case.name == "defaults")
def test_proposal(route, case):
    check_proposals(replay(route, tritonops.proposal, case), case)


@golden.cases("multi_proposal", slow=lambda case: case.name == "defaults_batch2")
def test_multi_proposal(route, case):
    check_proposals(replay(route, tritonops.multi_proposal, case), case)


def check_proposals(result, case):
    assert_computed(result[0], case.outputs["output"])
    assert_copied(result[1], case.outputs["score"])


@golden.cases("nms")
def test_mmcv_nms(route, case):
    assert_copied(replay(route, mmcv.nms, case), (case.outputs["dets"], case.outputs["inds"]))


@golden.cases("soft_nms")
def test_mmcv_soft_nms(route, case):
    dets, indices = replay(route, mmcv.soft_nms, case)
    assert_copied(indices, case.outputs["inds"])
    assert_computed(dets, case.outputs["dets"])
