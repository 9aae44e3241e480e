"""`torch.onnx.export` gives standard operators, which onnxruntime runs on other inputs than the example."""

from math import inf, nan

import pytest
import torch
from torch.export import Dim

import tritonops
from tests.support.routes import reference
from tests.support.table import Calling
from tritonops._cases.deformable.attention import offset_attention
from tritonops._cases.deformable.deform_sample import sampled_layer
from tritonops._cases.inputs import clustered_boxes, distinct_scores, generator, labels
from tritonops._cases.nms import nms as nms_cases
from tritonops._core.tensors import tensors_in
from tritonops.compat import mmcv
from tritonops.diagnostics.agreement import assert_same

onnxruntime = pytest.importorskip("onnxruntime", reason="a GPU machine needn't have it; the dev extra does")


def check(function, example, *others):
    """Every size that differs between the sets of inputs is left free."""
    free = [
        {
            axis: Dim.DYNAMIC
            for axis in range(tensor.dim())
            if any(o[i].shape[axis] != tensor.shape[axis] for o in others)
        }
        for i, tensor in enumerate(example)
    ]
    program = torch.onnx.export(Calling(function).eval(), (list(example),), dynamic_shapes=[free], verbose=False)
    model = program.model_proto
    assert {node.domain for node in model.graph.node} == {""}
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    for inputs in others:
        results = session.run(None, {a.name: t.numpy() for a, t in zip(session.get_inputs(), inputs, strict=True)})
        assert_same([torch.from_numpy(result) for result in results], tensors_in(reference(function, *inputs)))


def normal(*shape):
    return torch.randn(shape, generator=generator(sum(shape)))


def detections(count):
    return clustered_boxes(count, count), distinct_scores(count), labels(count, 4) * 1000 - 7


def test_nms():
    def function(boxes, scores, idxs):
        confident = scores > 0.3
        return (
            tritonops.nms(boxes, scores, 0.5),
            tritonops.nms(boxes[confident], scores[confident], 0.25),
            tritonops.batched_nms(boxes, scores, idxs, 0.5),
            mmcv.nms(boxes, scores, 0.5, offset=1, score_threshold=0.2, max_num=9)[1],
        )

    hard = [nms_cases.tied(90), nms_cases.odd_scores(), nms_cases.odd_boxes()]
    hard = [(case["boxes"], case["scores"], labels(len(case["boxes"]), 3)) for case in hard]
    check(function, detections(20), detections(300), detections(1), detections(0), *hard)


@pytest.mark.slow
def test_box_functions():
    def function(a, b):
        return (
            *(tritonops.box_iou(a, b, fmt) for fmt in ("xyxy", "xywh", "cxcywh")),
            *(getattr(tritonops, f"{kind}_box_iou")(a, b) for kind in ("generalized", "distance", "complete")),
            *(getattr(tritonops, f"{kind}_box_iou_loss")(a, a.flip(0)) for kind in ("generalized", "complete")),
            tritonops.distance_box_iou_loss(b, b.flip(0), "mean"),
            mmcv.bbox_overlaps(a, b, "iof"),
            tritonops.box_area(a),
            tritonops.box_convert(a, "xyxy", "cxcywh"),
            tritonops.clip_boxes_to_image(a, (300, 500)),
            tritonops.remove_small_boxes(a, 40),
            tritonops.degenerate_boxes(a),
        )

    odd = torch.tensor([[0.0, 0, 0, 0], [5, 5, 2, 9], [nan, 0, 4, 4], [1, 1, 3, 3]])
    sets = (clustered_boxes(40), clustered_boxes(40)[:9] + 3), (odd, odd[[0, 3]])
    check(function, (clustered_boxes(5), clustered_boxes(3)), *sets)


def pooling(images, height, width, count):
    corners = torch.rand(count, 2, 2, generator=generator(count)) * torch.tensor([2.4 * width, 2.4 * height]) - 3
    rois = torch.cat([labels(count, images)[:, None], corners.sort(1).values.flatten(1)], 1)
    return normal(images, 3, height, width), normal(images, 3, height // 2, width // 2), rois


@pytest.mark.slow
def test_roi_operators():
    def function(fine, coarse, rois):
        return (
            tritonops.roi_align(fine, rois, (3, 2), 0.5, 2),
            tritonops.roi_align(fine, rois, 2, 0.5, aligned=True),
            tritonops.roi_pool(fine, rois, (2, 3), 0.5),
            tritonops.multiscale_roi_align([fine, coarse], rois, 2, [0.5, 0.25], 2, canonical_scale=64),
        )

    faulty = pooling(2, 10, 12, 9)
    faulty[2][:4] = torch.tensor([[-1, 0, 0, 5, 5], [2, 0, 0, 5, 5], [0, nan, 0, 5, 5], [0, 0, 0, inf, 5]])
    check(function, pooling(2, 8, 6, 5), pooling(3, 20, 30, 50), pooling(1, 4, 4, 1), faulty)


def test_deform_conv2d():
    weight, bias = normal(6, 2, 3, 2), normal(6)

    def function(input, offset, mask):
        return (
            tritonops.deform_conv2d(input, offset, weight, bias, (2, 1), (1, 1), (1, 2), mask),
            tritonops.deform_conv2d(input, offset, weight, None, (2, 1), (1, 1), (1, 2)),
        )

    def inputs(images, rows, columns):
        return (
            normal(images, 4, 2 * rows, columns),
            2 * normal(images, 24, rows, columns),
            normal(images, 12, rows, columns),
        )

    check(function, inputs(2, 4, 5), inputs(3, 7, 9))


def test_ms_deform_attn():
    def inputs(images, queries, *shapes):
        shapes = torch.tensor(shapes)
        cells, locations = shapes.prod(1), 0.5 + 0.4 * normal(images, queries, 2, 2, 3, 2)
        locations[0, 0, 0, 0, 0, 0] = nan
        value = normal(images, int(cells.sum()), 2, 4)
        return value, shapes, cells.cumsum(0) - cells, locations, normal(images, queries, 2, 2, 3)

    check(tritonops.ms_deform_attn, inputs(2, 5, (4, 6), (2, 3)), inputs(3, 11, (9, 7), (5, 4)))


@pytest.mark.parametrize("numbers", [2, 4])
def test_ms_deform_attn_from_offsets(numbers):
    def inputs(images, queries, *shapes):
        return tuple(offset_attention(shapes, numbers, images=images, queries=queries, points=3).values())

    check(tritonops.ms_deform_attn_from_offsets, inputs(2, 5, (4, 6), (2, 3)), inputs(3, 11, (9, 7), (5, 4)))


def test_deform_sample():
    window, options = ((3, 5), (1, 2), (1, 2), (2, 1)), {"offset_scale": 1.5, "softmax": True, "remove_center": True}

    def inputs(*shape):
        return tuple(sampled_layer((*shape, 6), 2, *window, **options).values())[:3]

    check(lambda *tensors: tritonops.deform_sample(*tensors, *window, **options), inputs(2, 6, 7), inputs(3, 9, 12))


def test_mmcvs_deformable_operators_skip_what_isnt_finite():
    weight, shapes, starts = normal(2, 2, 1, 1), torch.tensor([[3, 4]]), torch.tensor([0])

    def function(input, offset):
        value, locations = input.flatten(2).mT[:, :, None], offset.flatten(2).mT[:, :, None, None, None]
        attend = tritonops.compat.mmcv.MultiScaleDeformableAttnFunction.apply
        attended = attend(value, shapes, starts, locations, torch.ones_like(locations[..., 0]), 64)
        return tritonops.compat.mmcv.deform_conv2d(input, offset, weight), attended

    offset = normal(2, 2, 3, 4).abs() / 2
    offset[0, 0, 0, :2] = torch.tensor([nan, torch.inf])
    check(function, (normal(2, 2, 3, 4), offset))


def test_any_other_operator_says_that_it_has_no_form():
    with pytest.raises(torch.onnx.OnnxExporterError, match="tritonops' masks_to_boxes has no ONNX form"):
        torch.onnx.export(Calling(tritonops.masks_to_boxes).eval(), ([torch.ones(2, 3, 3)],), verbose=False)
