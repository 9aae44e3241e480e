"""What works without `patch_torchvision` works with it."""

import io
import pickle
import re
import warnings

import pytest
import torch
import torchvision
from torchvision import ops

import tritonops
from tests.patches.test_torchvision_models import assert_close, patched
from tests.support import detectors, torchscript
from tritonops._cases import TABLE
from tritonops._cases.inputs import clustered_boxes, distinct_scores
from tritonops.patches.torchvision import _parts

BOXES, SCORES = clustered_boxes(30), distinct_scores(30)
SAMPLES = {entry.name: entry.samples[0] for entry in TABLE}
pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)


class Selecting(torch.nn.Module):
    def forward(self, boxes, scores):
        kept = boxes[ops.nms(boxes, scores, 0.5)]
        return ops.box_iou(kept, boxes)


def test_forward_mode_and_torch_func():
    box, other = torch.tensor([[0.0, 0, 2, 2]]), torch.tensor([[1.0, 1, 3, 3]])
    with tritonops.patch_torchvision():
        for jacobian in torch.func.jacfwd, torch.func.jacrev:
            assert_close(jacobian(ops.box_iou)(box, other).flatten(), torch.tensor([2, 2, 6, 6]) / 49)
        with torch.autograd.forward_ad.dual_level():
            iou = ops.box_iou(torch.autograd.forward_ad.make_dual(box, torch.ones(1, 4)), other)
            assert torch.autograd.forward_ad.unpack_dual(iou).tangent.item() == pytest.approx(16 / 49)


@pytest.mark.parametrize("name", _parts.PLAIN_TORCH)
def test_second_derivatives(name):
    def derivatives():
        arguments = SAMPLES[name].make()
        first = next(iter(arguments.values())).requires_grad_()
        result = getattr(ops, name)(**arguments)
        (plain,) = torch.autograd.grad(result.square().sum(), first, retain_graph=True)
        (slope,) = torch.autograd.grad(result.square().sum(), first, create_graph=True)
        return plain, slope, torch.autograd.grad(slope.square().sum(), first)

    expected = derivatives()
    with patched() as ran:
        assert_close(derivatives(), expected)
    assert any(operator.endswith("_backward") for operator in ran)


@pytest.mark.parametrize(
    "transform",
    [
        torchscript.script,
        lambda module: torchscript.trace(module, (BOXES[:5], SCORES[:5]), check_trace=False),
        lambda module: torch.export.export(module, (BOXES, SCORES)).module(),
    ],
    ids=["script", "trace", "export"],
)
def test_graphs_hold_torchvisions_operators(transform):
    with patched() as ran:
        graph = transform(Selecting())
    assert not ran
    assert_close(graph(BOXES, SCORES), Selecting()(BOXES, SCORES))


@pytest.mark.parametrize("name", _parts.FUNCTIONS)
def test_every_function_can_be_scripted_and_pickled(name):
    def scripted():
        try:
            return torchscript.script(getattr(ops, name)).code
        except RuntimeError as error:  # torchvision 0.29 can't script its own masks_to_boxes
            return str(error).splitlines()[1]

    with tritonops.patch_torchvision():
        code, saved = scripted(), pickle.dumps(getattr(ops, name))
    assert re.sub(r"___torch_mangle_\d+\.", "", code) == re.sub(r"___torch_mangle_\d+\.", "", scripted())
    assert pickle.loads(saved) is getattr(ops, name)


def test_fx_tracing():
    features, rois = {"0": torch.rand(1, 2, 8, 8)}, [torch.tensor([[1.0, 1, 6, 7]])]
    pooler = ops.MultiScaleRoIAlign(["0"], 2, 2)
    with tritonops.patch_torchvision():
        single = torch.fx.symbolic_trace(ops.RoIAlign(2, 1.0, 2))
        several = torch.fx.symbolic_trace(ops.MultiScaleRoIAlign(["0"], 2, 2))
        assert_close(single(features["0"], rois), ops.roi_align(features["0"], rois, 2, 1.0, 2))
    assert_close(several(features, rois, [(8, 8)]), pooler(features, rois, [(8, 8)]))


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_onnx_export(dynamo):
    onnxruntime, file = pytest.importorskip("onnxruntime"), io.BytesIO()
    with patched() as ran:
        program = torch.onnx.export(Selecting().eval(), (BOXES, SCORES), None if dynamo else file, dynamo=dynamo)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString() if dynamo else file.getvalue())
    feeds = {given.name: t.numpy() for given, t in zip(session.get_inputs(), (BOXES, 1 - SCORES), strict=True)}
    assert_close(torch.from_numpy(session.run(None, feeds)[0]), Selecting()(BOXES, 1 - SCORES))
    assert not ran


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mask_rcnn", "retinanet"])
def test_a_scripted_detector(name):
    model, images = detectors.build(name).eval(), detectors.batch()[0]
    expected = detectors.detect(model, images)
    with tritonops.patch_torchvision(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert_close(torchscript.script(model)(images)[1], expected)


def test_a_detector_traced_on_a_blank_image_finds_objects():
    model, image = detectors.build("faster_rcnn").eval().requires_grad_(False), detectors.batch()[0][0]
    expected = model([image])[0]["boxes"]
    with tritonops.patch_torchvision():
        graph = torchscript.trace(lambda image: model([image])[0]["boxes"], torch.zeros_like(image), check_trace=False)
    assert len(expected) > 1
    assert_close(graph(image), expected)


def test_arguments_that_only_torchvision_takes():
    quantized = [torch.quantize_per_tensor(t, scale, 0, torch.quint8) for t, scale in ((BOXES, 8.0), (SCORES, 0.004))]
    for arguments in (*quantized, 0.5), (BOXES, SCORES, 1.5):
        expected = ops.nms(*arguments)
        with tritonops.patch_torchvision(), pytest.warns(UserWarning, match="left a call of nms to torchvision: "):
            assert torch.equal(ops.nms(*arguments), expected)


def test_what_neither_takes_raises_torchvisions_error():
    with tritonops.patch_torchvision(), pytest.raises(RuntimeError, match="same number of elements"):
        torchvision.ops.nms(BOXES, SCORES[:3], 0.5)


@pytest.mark.parametrize("name", ["faster_rcnn", "retinanet"])
def test_no_limit_on_detections(name):
    model, images = detectors.build(name), detectors.batch()[0]
    getattr(model, "roi_heads", model).detections_per_img = None
    expected = detectors.detect(model, images)
    with patched() as ran:
        assert_close(detectors.detect(model, images), expected)
    assert "nms_padded" in ran
