"""Ultralytics' criteria and attention give the same under the patch, with our operators and few syncs."""

import contextlib
import functools
import inspect
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import tritonops
from tests.support import ultralytics_models as models
from tests.support.gradients import second_derivatives
from tests.support.ultralytics_models import (
    RT_DETR,
    assert_same_step,
    batch,
    build,
    outputs,
    patched,
    step,
    ultralytics,
)
from tests.support.ultralytics_sandbox import sandboxed  # noqa: F401
from tritonops.patches.ultralytics import _anchors, _detection, _masks

YOLOS = [f"{family}{task}" for family in ("yolov8n", "yolo26n") for task in ("", "-obb", "-seg", "-pose")] + [
    "yolov10n"
]
OWN_ASSIGNER = ("yolo26n-seg", "yolo26n-pose")
BATCHES = pytest.mark.parametrize("objects", [(3, 0, 2), (0, 0, 0)], ids=["an empty image", "an empty batch"])


def compare(criterion, predictions, targets, **options):
    expected = step(criterion, predictions, targets)
    with patched() as ran:
        assert_same_step(step(criterion, predictions, targets), expected, **options)
    assert ran["dense_box_loss"]
    return ran


@contextlib.contextmanager
def calling(*functions):
    """Fails unless each has run and returned. It is for replacements that reach none of our operators."""
    returned = set()

    def note(frame, event, result):
        if event == "return" and result is not None:
            returned.add(frame.f_code)

    before = sys.getprofile()
    sys.setprofile(note)
    try:
        yield
    finally:
        sys.setprofile(before)
    assert [function.__name__ for function in functions if inspect.unwrap(function).__code__ not in returned] == []


def test_the_patch_knows_every_part_and_names_the_assigners_that_it_lacks():
    with tritonops.patch_ultralytics() as patch:
        assert set(patch.skipped) == {f"ultralytics.utils.tal.{task}TaskAlignedAssigner" for task in ("Seg", "Pose")}


@BATCHES
@pytest.mark.parametrize("name", YOLOS)
def test_same_losses_and_gradients(name, objects):
    ran = compare(build(name).criterion, outputs(name), batch(name, objects))
    heads = 1 if name.startswith("yolov8") else 2
    assert ran["task_aligned_assign"] == (heads if any(objects) and name not in OWN_ASSIGNER else 0)
    assert ran["dense_box_loss"] == ran["dense_box_loss_backward"] == heads


@pytest.mark.parametrize("name", ["yolov8n-seg", "yolo26n-obb"])
def test_on_the_kernels(name, kernel):
    model = build(name)
    expected = step(model.criterion, outputs(name), batch(name))
    for criterion in [getattr(model.criterion, head, model.criterion) for head in ("one2many", "one2one")]:
        criterion.device, criterion.proj = torch.device(kernel.device), criterion.proj.to(kernel.device)
    with tritonops.patch_ultralytics():
        assert_same_step(kernel(step, model.criterion, outputs(name), batch(name)), expected)


@BATCHES
@pytest.mark.parametrize("name", YOLOS)
@pytest.mark.parametrize("autocast", [True, False], ids=["autocast", "a half model"])
def test_half_precision(name, objects, autocast):
    """Ultralytics computes some of the metrics and losses in the half type, whose step is 2 ** -10."""
    halves = tree_map_only(torch.Tensor, torch.Tensor.half, outputs(name))
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        compare(build(name).criterion, halves, batch(name, objects), tolerance=4 * 2**-10)


@pytest.mark.parametrize("name", ["yolov8n-seg", "yolo26n-seg"])
def test_a_mask_for_each_object(name):
    criterion, predictions = build(name, overlap_mask=False).criterion, outputs(name)
    with calling(_masks.loss):
        compare(criterion, predictions, batch(name, overlap=False))


@BATCHES
@pytest.mark.parametrize("name", ["yolov8n", "yolov8n-obb"])
@pytest.mark.parametrize("part", ["assigner", "box_loss", "criterion"])
def test_each_part_works_without_the_others(name, objects, part):
    criterion = build(name).criterion
    expected = step(criterion, outputs(name), batch(name, objects))
    with tritonops.patch_ultralytics(only=part) as patch:
        assert_same_step(step(criterion, outputs(name), batch(name, objects)), expected)
    assert set(patch.served) == {part} or not any(objects)


@pytest.mark.parametrize("name", ["yolov8n", "yolov8n-obb"])
def test_class_weights_and_gains(name):
    model = build(name, box=2.0, cls=3.0, dfl=5.0, angle=7.0)
    model.class_weights = torch.tensor([0.5, 1, 4])
    predictions = outputs(name)
    with calling(_detection.oriented if "obb" in name else _detection.upright):
        compare(model.init_criterion(), predictions, batch(name))


@pytest.mark.parametrize("thin", [[0], [0, 1, 2, 3, 4]])
def test_oriented_objects_under_two_pixels_are_dropped(thin):
    targets = batch("yolov8n-obb")
    targets["bboxes"][thin, 3] = 1.9 / models.HEIGHT
    criterion, predictions = build("yolov8n-obb").criterion, outputs("yolov8n-obb")
    with calling(_detection.oriented):
        compare(criterion, predictions, targets)


@pytest.mark.parametrize("name", ["yolov8n", "yolov8n-obb", "yolov8n-seg", "yolov8n-pose"])
def test_padding_rows(name):
    targets = batch(name)
    targets["cls"][[0, 4]], targets["bboxes"][[0, 4]] = -1, 0
    if "obb" in name:
        targets["batch_idx"][4] = -1
    assert compare(build(name).criterion, outputs(name), targets)["task_aligned_assign"] == 1


@pytest.mark.parametrize("name", ["yolov8n", "yolov8n-obb"])
def test_an_object_with_a_negative_label_is_left_to_ultralytics_assigner(name):
    targets = batch(name)
    targets["cls"][1] = -1
    assert not compare(build(name).criterion, outputs(name), targets)["task_aligned_assign"]


def test_a_diverged_box_shows_in_the_loss():
    criterion, predictions = build("yolov8n").criterion, tree_map_only(torch.Tensor, torch.clone, outputs("yolov8n"))
    predictions["boxes"][0] = torch.nan
    expected = criterion(predictions, batch("yolov8n"))
    assert expected[0].sum().isnan()
    with patched(), calling(_detection.upright):
        assert criterion(predictions, batch("yolov8n"))[0].sum().isnan()


def test_the_assigner_alone_refuses_a_label_that_is_no_class(route):
    boxes, assigner = torch.tensor([[[0.0, 0, 24, 16]] * 2]), ultralytics.utils.tal.TaskAlignedAssigner(1, 1)
    predicted, real = (
        (torch.full((1, 2, 1), 0.5), boxes, torch.tensor([[4.0, 4], [40, 4]])),
        torch.tensor([[[0.0], [1]]]),
    )
    with patched():
        *_, foreground, indices = route(assigner, *predicted, torch.tensor([[[-1.0], [0]]]), boxes, real)
        assert (foreground.tolist(), indices[0, 0]) == ([[True, False]], 1)
        with pytest.raises(IndexError):
            assigner(*predicted, torch.tensor([[[0.0], [1]]]), boxes, real)


def test_an_anchor_with_a_metric_of_zero_is_background():
    """The one deliberate difference: Ultralytics fills an object's `topk` up with such anchors, at a score of 0."""
    anchors = torch.tensor([[4.0, 4], [12, 4], [20, 4]])
    boxes = torch.tensor([[[0.0, 0, 24, 16], [50, 50, 60, 60], [50, 50, 60, 60]]])
    arguments = torch.full((1, 3, 1), 0.5), boxes, anchors, torch.zeros(1, 1, 1), boxes[:, :1], torch.ones(1, 1, 1)
    assigner = ultralytics.utils.tal.TaskAlignedAssigner(topk=3, num_classes=1)
    *_, expected_scores, foreground, _ = assigner(*arguments)
    assert foreground.tolist() == [[True, True, True]]
    with patched():
        *_, scores, foreground, _ = assigner(*arguments)
    assert foreground.tolist() == [[True, False, False]]
    torch.testing.assert_close(scores, expected_scores)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("strides", [[8, 16], torch.tensor([8.0, 16, 32])])
def test_anchors_are_identical(strides, dtype):
    maps = [torch.empty(1, 1, 3, 300, dtype=dtype), torch.empty(1, 1, 2, 1, dtype=dtype)]
    expected = ultralytics.utils.tal.make_anchors(maps, strides, 0.25)
    with patched(), calling(_anchors.make_anchors):
        for _ in range(2):
            actual = ultralytics.utils.tal.make_anchors(maps, strides, 0.25)
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)
            for tensor in actual:
                tensor.zero_()  # which mustn't reach the next caller


@pytest.mark.parametrize("rotated", [False, True])
@pytest.mark.parametrize("options", [{}, {"multi_label": True, "max_det": 9}, {"agnostic": True}, {"classes": [0, 2]}])
def test_same_detections(options, rotated):
    prediction = torch.rand(3, 8, 200, generator=torch.Generator().manual_seed(0))
    prediction[:, :4] = 10 + 50 * prediction[:, :4]
    prediction[1, 4:7] = 0  # an image without detections
    options = options | {"nc": 3, "rotated": rotated}
    expected = ultralytics.utils.nms.non_max_suppression(prediction, **options)
    with patched() as ran:
        torch.testing.assert_close(ultralytics.utils.nms.non_max_suppression(prediction, **options), expected)
    assert ran


class Syncs(TorchDispatchMode):
    """Counts those that reach the dispatcher, which `tolist` doesn't."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        by_mask = name == "index" and any(index is not None and index.dtype == torch.bool for index in args[1])
        self.count += by_mask or name in ("_local_scalar_dense", "nonzero", "_unique2", "bincount")
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(("name", "limit"), [("yolov8n", 1), ("yolov8n-obb", 1), ("yolov8n-seg", 3), ("yolo26n", 2)])
def test_syncs(name, limit, monkeypatch):
    criterion, predictions, targets = build(name).criterion, outputs(name), batch(name)
    syncs, tolist = Syncs(), torch.Tensor.tolist

    def counting(tensor):
        syncs.count += 1
        return tolist(tensor)

    monkeypatch.setattr(torch.Tensor, "tolist", counting)
    with patched(), syncs:
        criterion(predictions, targets)
    assert syncs.count == limit


def detr_step(criterion, objects, queries=4, layers=3, denoising=True):
    draw = functools.partial(torch.rand, generator=torch.Generator().manual_seed(3))
    targets = batch(RT_DETR, objects)
    targets |= {"cls": targets["cls"].long().flatten(), "gt_groups": list(objects)}
    leaves = [
        draw(layers, len(objects), n, width).requires_grad_() for n in (queries, 16) for width in (4, models.CLASSES)
    ]
    meta = {
        "dn_pos_idx": [torch.cat([torch.arange(n), 8 + torch.arange(n)]) for n in objects],
        "dn_gt_idx": torch.arange(sum(objects)).split(objects),
        "dn_num_group": 2,
    }
    losses = criterion(leaves[:2], targets, *leaves[2:], meta if denoising and any(objects) else None)
    sum(losses.values()).backward()
    return torch.zeros(0), losses, {index: leaf.grad for index, leaf in enumerate(leaves) if leaf.grad is not None}


@pytest.mark.parametrize("objects", [(3, 0, 2), (6, 4, 1), (0, 0, 0)], ids=["few", "more than queries", "none"])
@pytest.mark.parametrize("variant", ["stock", "softmax", "last layer", "one layer", "no denoising"])
def test_rt_detr_criterion(objects, variant):
    criterion = build(RT_DETR).criterion
    criterion.matcher.use_fl, criterion.aux_loss = variant != "softmax", variant != "last layer"
    options = {"layers": 1 if variant == "one layer" else 3, "denoising": variant != "no denoising"}
    expected = detr_step(criterion, objects, **options)
    with patched() as ran:
        assert_same_step(detr_step(criterion, objects, **options), expected)
    assert ran["hungarian_match"] == any(objects)


def test_rt_detr_under_autocast():
    criterion, targets = build(RT_DETR).criterion, batch(RT_DETR)
    targets |= {"cls": targets["cls"].long().flatten(), "gt_groups": [3, 0, 2]}
    predictions = torch.rand(2, 3, 5, 4).half(), torch.randn(2, 3, 5, models.CLASSES).half()
    with torch.autocast("cpu", torch.float16):
        expected = criterion(predictions, targets)
        with patched() as ran:
            torch.testing.assert_close(criterion(predictions, targets), expected)
    assert ran["hungarian_match"] == 1


@pytest.mark.parametrize("diverged", [1, 5])
def test_a_diverged_rt_detr_gives_nan(diverged):
    criterion, targets = build(RT_DETR).criterion, batch(RT_DETR)
    targets |= {"cls": targets["cls"].long().flatten(), "gt_groups": [3, 0, 2]}
    predictions = torch.full((2, 3, 5, 4), 0.1), torch.zeros(2, 3, 5, models.CLASSES)
    predictions[0][1, 0, :diverged] = torch.nan
    expected = {name: bool(loss.isnan()) for name, loss in criterion(predictions, targets).items()}
    with patched() as ran:
        losses = criterion(predictions, targets)
    assert ran["hungarian_match"] == 1
    assert {name: bool(loss.isnan()) for name, loss in losses.items()} == expected
    assert losses["loss_bbox"].isnan()


@pytest.mark.parametrize("label", [-1, models.CLASSES])
def test_rt_detr_refuses_a_label_that_is_no_class(label):
    criterion, targets = build(RT_DETR).criterion, batch(RT_DETR)
    targets |= {"cls": torch.tensor([0, label, 1, 2, 0]), "gt_groups": [3, 0, 2]}
    with patched(), pytest.raises(IndexError, match="cls must be from 0 to 2"):
        criterion((torch.rand(2, 3, 5, 4), torch.zeros(2, 3, 5, models.CLASSES)), targets)


@pytest.mark.parametrize("numbers", [2, 4])
def test_rt_detr_attention_to_the_second_derivative(numbers):
    torch.manual_seed(0)
    layer = ultralytics.nn.modules.MSDeformAttn(16, 2, 2, 3)
    inputs = [torch.randn(2, 5, 16), torch.rand(2, 5, 1, numbers), torch.randn(2, 26, 16)]

    def derivatives():
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        output = layer(*leaves, [[4, 5], [2, 3]])
        first = torch.autograd.grad(output.square().sum(), leaves, retain_graph=True)
        (slope,) = torch.autograd.grad(output.square().sum(), leaves[2], create_graph=True)
        return output, first, slope, second_derivatives([slope], leaves[2])

    expected = derivatives()
    with patched() as ran:
        torch.testing.assert_close(derivatives(), expected, rtol=1e-4, atol=1e-4)
    assert ran["ms_deform_attn"] == 1
    assert ran["ms_deform_attn_backward"]
