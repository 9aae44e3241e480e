"""A patched training step of torchvision's detectors: the same samples and losses, with few waits."""

import copy
import functools
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torchvision.models.detection import _utils, retinanet, roi_heads, transform

import tritonops
from bench.syncs import count_syncs
from tests.patches.test_torchvision_models import assert_close, assert_identical
from tests.support import detectors
from tests.support.memory import assert_holds_little
from tritonops._cases.inputs import clustered_boxes
from tritonops.diagnostics.machine import best_device
from tritonops.patches._upload import upload

DEVICE = best_device()
FOUR_IMAGES = {"objects": (3, 0, 1, 2), "sizes": ((48, 64), (56, 48), (40, 50), (48, 48))}


def both(function):
    """Its results with the patch and without."""
    expected = function()
    with tritonops.patch_torchvision():
        return function(), expected


class BlockingUploads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        kwargs = kwargs or {}
        self.count += function in (torch.tensor, torch.as_tensor) and "device" in kwargs
        return function(*args, **kwargs)


def waits(model, inputs):
    """Syncs and uploads. In separate steps, since a function mode makes the other counter see `tolist` twice."""
    with BlockingUploads() as uploads:
        model(*inputs)
    return count_syncs(model, *inputs), uploads.count


@pytest.mark.parametrize(
    ("name", "syncs"), [("faster_rcnn", 4), ("mask_rcnn", 5), ("keypoint_rcnn", 6), ("retinanet", 2)]
)
def test_waits_dont_grow_with_the_batch(name, syncs):
    model = detectors.build(name).train()
    for inputs in detectors.batch(), detectors.batch(**FOUR_IMAGES):
        with tritonops.patch_torchvision():
            assert waits(model, inputs) == (syncs, 0)


@pytest.mark.parametrize("name", ["fcos", "ssd"])
def test_other_detectors_gain_from_shared_parts(name):
    model, inputs = detectors.build(name).train(), detectors.batch(**FOUR_IMAGES)
    patched, plain = both(lambda: sum(waits(model, inputs)))
    assert patched <= plain - 4 * 6  # an image's mean, deviation and two sizes


def test_an_upload_to_a_gpu_is_pinned_and_doesnt_block():
    gpu = torch.device("cuda", 1)
    with mock.patch.object(torch.Tensor, "pin_memory") as pin:
        upload([1, 2], torch.int64, gpu)
    pin.return_value.to.assert_called_once_with(gpu, non_blocking=True)


def test_an_upload_from_a_gpu_to_the_host_waits():
    on_gpu, host = mock.Mock(is_cpu=False, device=torch.device("cuda", 0)), torch.device("cpu")
    with mock.patch.object(torch, "as_tensor", return_value=on_gpu):
        upload(on_gpu, torch.int64, host)
    on_gpu.to.assert_called_once_with(host, non_blocking=False)


@pytest.mark.parametrize(("quota", "fraction"), [(8, 0.25), (7, 0.5), (500, 0.5), (4, 0.0), (4, 1.0), (0, 0.5)])
def test_the_same_samples_from_the_same_random_numbers(quota, fraction):
    heads = detectors.build("faster_rcnn").roi_heads
    heads.fg_bg_sampler = _utils.BalancedPositiveNegativeSampler(quota, fraction)
    labels = [torch.randint(-1, 3, (40,)), torch.arange(0), *(torch.full((9,), kind) for kind in (0, 2, -1))]
    labels = [image.to(DEVICE) for image in (*labels, torch.randint(-1, 2, (13,)))]

    def draw():
        torch.manual_seed(3)
        return heads.subsample(labels), torch.rand(4, device=DEVICE)

    assert_identical(*both(draw))


@pytest.mark.parametrize("name", ["mask_rcnn", "keypoint_rcnn", "retinanet"])
def test_a_mixed_batch_at_random_sizes(name):
    model, inputs = detectors.build(name), detectors.batch(**FOUR_IMAGES)
    model.transform.min_size, before = (40, 48, 60), copy.deepcopy(inputs)
    actual, expected = both(lambda: (detectors.train_step(model, *inputs), torch.rand(4)))
    assert_close(actual, expected)
    assert list(actual[0][0]) == list(expected[0][0])
    assert_identical(inputs, before)


@pytest.mark.parametrize("kind", ["l1", "smooth_l1", "giou", "diou", "ciou"])
@pytest.mark.parametrize("objects", [(3, 0, 1), (0, 0, 0)], ids=["some", "none"])
def test_retinanets_losses_and_their_second_derivatives(kind, objects):
    head = detectors.build("retinanet").head
    head.regression_head._loss_type, boxes = kind, clustered_boxes(24).double()
    targets = [
        {"boxes": boxes[20 + i : 20 + i + n], "labels": torch.arange(n).flip(0) - i} for i, n in enumerate(objects)
    ]
    matches = [torch.randint(-2, n, (20,)) for n in objects]
    logits, deltas = torch.randn(3, 20, 3).double(), torch.randn(3, 20, 4).double()
    # What torchvision never reads may be anything.
    logits[torch.stack(matches) == -2], deltas[torch.stack(matches) < 0] = torch.nan, torch.inf
    outputs = {"cls_logits": logits.requires_grad_(), "bbox_regression": deltas.requires_grad_()}

    def derivatives():
        losses = head.compute_loss(targets, outputs, [boxes[:20]] * 3, matches)
        plain = torch.autograd.grad(sum(losses.values()), (logits, deltas), retain_graph=True)
        slopes = torch.autograd.grad(sum(losses.values()), (logits, deltas), create_graph=True)
        size = sum(slope.square().sum() for slope in slopes)
        return losses, plain, torch.autograd.grad(size, (logits, deltas), materialize_grads=True)

    torch.testing.assert_close(*both(derivatives))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])
@pytest.mark.parametrize("objects", [(2, 0), (0, 0)], ids=["some", "none"])
def test_the_heads_losses_under_autocast(dtype, objects):
    """From the same half-precision predictions, so that the samples are the same too."""
    model, dense = detectors.build("faster_rcnn"), detectors.build("retinanet").head
    dense.regression_head._loss_type, targets = "l1", detectors.batch(objects=objects)[1]
    anchors, matches = [clustered_boxes(20)] * 2, [torch.randint(-1, n, (20,)) for n in objects]
    logits, deltas = (torch.randn(2, 20, n).to(dtype).requires_grad_() for n in (3, 12))
    labels = [image + 1 for image in matches]
    wanted = [torch.randn(20, 4).where(image[:, None] > 0, -torch.inf) for image in labels]

    def step():
        torch.manual_seed(0)
        with torch.autocast("cpu", dtype):
            kinds = [image.clamp(max=1).float() for image in labels]
            losses = [
                *model.rpn.compute_loss(logits[..., 0], deltas[..., :4].flatten(0, 1), kinds, wanted),
                *roi_heads.fastrcnn_loss(logits.flatten(0, 1), deltas.flatten(0, 1), labels, wanted),
                dense.regression_head.compute_loss(targets, {"bbox_regression": deltas[..., :4]}, anchors, matches),
            ]
        return losses, torch.autograd.grad(sum(losses), (logits, deltas))

    torch.testing.assert_close(*both(step))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64, torch.int64], ids=str)
def test_resizing_and_coding_to_the_bit(dtype):
    boxes, points = clustered_boxes(9).to(dtype), (99 * torch.rand(9, 2, 3, dtype=torch.float64)).to(dtype)
    coder, codes = _utils.BoxCoder((10.0, 9.0, 5.0, 3.0)), (9 * torch.randn(9, 8)).to(dtype)

    def results():
        resized = transform.resize_boxes(boxes, (30, 70), (41, 53))
        if not dtype.is_floating_point:
            return resized
        coded = coder.encode_single(boxes.flip(0), boxes), coder.decode_single(codes, boxes)
        return (
            resized,
            transform.resize_keypoints(points, (30, 70), (41, 53)),
            coded,
            coder.decode(codes[:0], [boxes[:0]]),
        )

    torch.testing.assert_close(*both(results), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        *(
            (name, {"boxes": torch.tensor([[5.0, 5, 9, 5]])}, AssertionError, "target at index 2")
            for name in ("faster_rcnn", "retinanet", "fcos")
        ),
        ("faster_rcnn", {"boxes": torch.ones(4)}, AssertionError, r"shape \[N, 4\]"),
        ("mask_rcnn", {"labels": torch.ones(1, dtype=torch.int32)}, TypeError, "target labels"),
        ("keypoint_rcnn", {"keypoints": torch.ones(1, 1, 3).double()}, TypeError, "target keypoints"),
        ("retinanet", {"labels": torch.arange(0)}, IndexError, "index"),
        ("retinanet", {"labels": torch.tensor([3])}, IndexError, "out of bounds"),
    ],
)
def test_bad_targets_raise_as_in_torchvision(name, spoil, error, message):
    model, (images, targets) = detectors.build(name).train(), detectors.batch(**FOUR_IMAGES)
    targets[2] |= spoil
    for context in torch.enable_grad, tritonops.patch_torchvision:
        with context(), pytest.raises(error, match=message):
            model(images, targets)


class TakesAll(_utils.BalancedPositiveNegativeSampler):
    def __call__(self, labels):
        return [image > 0 for image in labels], [image == 0 for image in labels]


class Centres(_utils.BoxCoder):
    def encode_single(self, *boxes):
        codes = super().encode_single(*boxes)
        return codes - codes.mean(0)


def halved(function):
    return lambda *args: tuple(loss / 2 for loss in function(*args))


def distance(inputs, targets, reduction):
    return (inputs - targets).abs().sum()


OWN_PARTS = {
    "rpn sampler": ("mask_rcnn", lambda model: [(model.rpn, "fg_bg_sampler", TakesAll(8, 0.5))]),
    "roi sampler": ("mask_rcnn", lambda model: [(model.roi_heads, "fg_bg_sampler", TakesAll(8, 0.5))]),
    "every sampler": ("mask_rcnn", lambda _: [(TakesAll.__base__, "__call__", TakesAll.__call__)]),
    "roi loss": ("mask_rcnn", lambda _: [(roi_heads, "fastrcnn_loss", halved(roi_heads.fastrcnn_loss))]),
    "mask loss": ("mask_rcnn", lambda _: [(roi_heads, "maskrcnn_loss", lambda logits, *_: logits.square().mean())]),
    "statistics": ("retinanet", lambda model: [(model.transform, "image_mean", torch.tensor([0.1, 0.2, 0.3]))]),
    "class loss": ("retinanet", lambda _: [(retinanet, "sigmoid_focal_loss", distance)]),
    "box loss": (
        "retinanet",
        lambda _: [(retinanet, "_box_loss", functools.partial(retinanet._box_loss, cnf={"eps": 9}))],
    ),
    "coder": (
        "retinanet",
        lambda model: [
            (model.head.regression_head, "box_coder", Centres((1.0,) * 4)),
            (model.head.regression_head, "_loss_type", "l1"),
        ],
    ),
}


@pytest.mark.parametrize(("name", "changes"), OWN_PARTS.values(), ids=OWN_PARTS)
def test_parts_that_a_user_replaces_under_the_patch_run(name, changes):
    inputs = detectors.batch(objects=(2, 3))

    def step():
        model = detectors.build(name)
        with pytest.MonkeyPatch.context() as user:
            for change in changes(model):
                user.setattr(*change)
            return detectors.train_step(model, *inputs)

    assert_close(*both(step))


@pytest.mark.parametrize("name", ["faster_rcnn", "retinanet"])
def test_a_target_box_of_nan_shows_in_the_loss(name):
    """It passes torchvision's check for an area. The RoI heads are left out, since its RoIAlign may crash there."""
    model, (images, targets) = detectors.build(name).train(), detectors.batch()
    targets[0]["boxes"][1, 2] = torch.nan
    if name == "faster_rcnn":
        model.roi_heads.forward = lambda *_: ([], {})
    actual, expected = both(lambda: (torch.manual_seed(0), model(images, targets))[1])
    assert sum(expected.values()).isnan()
    torch.testing.assert_close(actual, expected, equal_nan=True)


def test_objects_without_proposals_are_refused():
    heads = detectors.build("faster_rcnn").roi_heads
    with tritonops.patch_torchvision(), pytest.raises(ValueError, match="No proposal boxes"):
        heads.assign_targets_to_proposals([torch.zeros(0, 4)], [clustered_boxes(1)], [torch.ones(1).long()])


def test_an_overflowed_anchor_is_still_proposed(route):
    model = detectors.build("faster_rcnn").eval().to(route.device)

    def overflow(_module, _args, outputs):
        logits, deltas = outputs
        logits[0][0, 0, 2, 2] = deltas[0][0, 2, 2, 2] = torch.inf

    model.rpn.head.register_forward_hook(overflow)
    with torch.no_grad():
        images, _ = model.transform(detectors.batch(route.device)[0])
        features = model.backbone(images.tensors)
        expected, _ = model.rpn(images, features)
        with tritonops.patch_torchvision(), route.active():
            proposals, _ = model.rpn(images, features)
    assert expected[0][0, 2] - expected[0][0, 0] == images.image_sizes[0][1]
    assert_close(proposals, expected)
    assert_holds_little(proposals)


@pytest.mark.parametrize("name", ["mask_rcnn", "keypoint_rcnn", "retinanet", "ssd"])
def test_detections_hold_only_themselves(name):
    with tritonops.patch_torchvision():
        found = detectors.detect(detectors.build(name), detectors.batch()[0])
    assert len(found[0]["scores"])
    assert_holds_little(found)
