"""The libraries' masks, their IoU and their RLE are the same under the patches, but for pixels on the threshold."""

import functools
import types
from math import inf, nan
from unittest import mock

import pytest
import torch
import transformers
from transformers.models.mask2former import image_processing_mask2former as processing

import tritonops
from tests.support.routes import operators_run
from tests.support.ultralytics_models import ultralytics
from tests.support.ultralytics_sandbox import sandboxed  # noqa: F401
from tests.support.unread import patched_unread
from tritonops.patches.ultralytics import _instances

ops, metrics = ultralytics.utils.ops, ultralytics.utils.metrics


def instances(count, shape, cells=(12, 16)):
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    boxes = (0.3 * draw(count, 4) + torch.tensor([0.2, 0.2, 0.8, 0.8])) * torch.tensor(shape).flip(0).repeat(2)
    boxes[0], boxes[-1, 0] = torch.tensor([-inf, -inf, inf, inf]), nan
    return draw(8, *cells), draw(count, 8), boxes, shape


def assert_same_masks(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert (actual != expected).sum() <= 1e-5 * expected.numel() < 0.01 * expected.sum()


@pytest.mark.parametrize("upsample", [False, True])
def test_masks_from_prototypes(route, upsample):
    arguments = instances(4, (48, 64))
    expected = ops.process_mask(*arguments, upsample=upsample)
    with tritonops.patch_ultralytics():
        assert_same_masks(route(ops.process_mask, *arguments, upsample=upsample), expected)


@pytest.mark.parametrize("shape", [(12, 16), (48, 64), (30, 64), (101, 77), (33, 200), (480, 639), (1, 90), (6, 5)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_masks_at_the_pictures_size(shape, dtype, monkeypatch):
    monkeypatch.setattr(_instances, "LOGITS_AT_ONCE", 1000)
    protos, *rest = instances(7, shape)
    expected = ops.process_mask_native(protos.to(dtype), *rest)
    with tritonops.patch_ultralytics() as patch:
        assert_same_masks(ops.process_mask_native(protos.to(dtype), *rest), expected)
    assert patch.served == {"masks": 1}


def test_a_pixel_on_the_threshold_turns_no_seam_off():
    protos, *rest = instances(60, (96, 128), (24, 32))
    protos[0] = torch.linspace(1, 2, 24)[:, None] * torch.tensor([3.0, -5]).repeat(16)  # 0 at some pixels between
    rest[0][0], rest[1][0] = torch.eye(8)[0], torch.tensor([0, 0, 4, 16])
    with patched_unread("ultralytics", only="masks") as patch:
        theirs, _, ours = (ops.process_mask(protos, *rest, upsample=True) for _ in range(3))
    assert patch.served == {"masks": 3}
    assert not torch.equal(ours, theirs)


@pytest.mark.parametrize("pixels", [1, 35, 1024])
def test_mask_iou(route, pixels):
    first, second = (torch.rand(n, pixels).lt(torch.linspace(0, 1, n)[:, None]).float() for n in (3, 4))
    expected = metrics.mask_iou(first, second)
    with tritonops.patch_ultralytics():
        torch.testing.assert_close(route(metrics.mask_iou, first, second), expected)


@pytest.mark.parametrize(
    "row", [[0.5, 0.5, 1], [0.5, 1.5, 0], [-1, 2, 1], [255, 0, 0], [nan, 1, 0], [True, False, True]]
)
@tritonops.backend("reference")
def test_masks_that_are_not_plain_are_left_to_ultralytics(row):
    masks = torch.tensor([row, [1, 1, 0]], dtype=torch.uint8 if row[0] is True else torch.float32)
    expected = metrics.mask_iou(masks, masks)
    with tritonops.patch_ultralytics() as patch:
        torch.testing.assert_close(metrics.mask_iou(masks, masks), expected, rtol=0, atol=0, equal_nan=True)
    assert patch.stepped_aside == {"mask_iou": 1}


def logits(images=2, queries=12, dtype=torch.float32):
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    masks = 6 * draw(images, queries, 9, 11) - 5
    masks[0, 0], masks[0, 1, 0, 0] = -4, nan
    classes = 3 * draw(images, queries, 4)
    classes[0, :2, 0] = 20
    return {"class_queries_logits": classes.to(dtype), "masks_queries_logits": masks.to(dtype)}


def post_process(tensors, kind="Mask2FormerImageProcessor", **options):
    return getattr(transformers, kind)().post_process_instance_segmentation(types.SimpleNamespace(**tensors), **options)


def assert_same_instances(actual, expected):
    assert any(image["segments_info"] for image in expected)
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours["segments_info"] == [pytest.approx(segment, abs=2e-6) for segment in theirs["segments_info"]]
        torch.testing.assert_close(ours["segmentation"], theirs["segmentation"], rtol=0, atol=0)


@pytest.mark.parametrize("sizes", [None, [(500, 701), (33, 768)], [[2, 3], [1, 1]]], ids=str)
@pytest.mark.parametrize(
    "options",
    [{}, {"threshold": -1}, {"return_binary_maps": True}, {"return_coco_annotation": True, "threshold": 0.3}],
    ids=str,
)
def test_mask2formers_instances(sizes, options):
    tensors = logits(queries=6)
    tensors["class_queries_logits"][1, :, -1] += 30 * ("return_binary_maps" in options)  # an image without instances
    tensors["masks_queries_logits"][0, 2], tensors["class_queries_logits"][0, 2, 1] = 5, 20
    expected = post_process(tensors, target_sizes=sizes, **options)
    with tritonops.patch_transformers(only="masks") as patch:
        assert_same_instances(post_process(tensors, target_sizes=sizes, **options), expected)
    assert patch.served == {"masks": 1}


@pytest.mark.parametrize(
    ("kind", "dtype"), [("Mask2FormerImageProcessorPil", torch.float32), ("Mask2FormerImageProcessor", torch.bfloat16)]
)
def test_other_processors_and_types(kind, dtype):
    expected = post_process(logits(dtype=dtype), kind)
    with tritonops.patch_transformers(only="masks"), operators_run() as ran:
        assert_same_instances(post_process(logits(dtype=dtype), kind), expected)
    assert ran["pack_masks"] == 2


@pytest.mark.compiled_only
def test_mask2formers_instances_on_the_kernels(kernel):
    expected = post_process(logits(), target_sizes=[(40, 50)] * 2)
    with tritonops.patch_transformers(only="masks"):
        assert_same_instances(kernel(post_process, logits(), target_sizes=[(40, 50)] * 2), expected)


def test_mask2former_waits_three_times_an_image():
    reads = {name: getattr(torch.Tensor, name) for name in ("item", "tolist", "cpu", "nonzero", "__bool__")}
    spies = {name: counted(read) for name, read in reads.items()}
    tensors = logits(queries=30)
    with tritonops.patch_transformers(only="masks"), mock.patch.multiple(torch.Tensor, **spies):
        post_process(tensors, target_sizes=[(400, 500)] * 2)
    assert sum(spy.calls for spy in spies.values()) == 2 * 3


def counted(function):
    def spy(*args, **kwargs):
        spy.calls += 1
        return function(*args, **kwargs)

    spy.calls = 0
    return spy


@pytest.mark.parametrize(
    "segmentation",
    [torch.randint(-1, 5, (9, 13)).T, torch.full((3, 3), -1.0), torch.eye(4).bool(), torch.tensor([1, nan, inf, inf])],
    ids=["integers", "empty", "bool", "NaN"],
)
def test_runs_of_a_segmentation(segmentation):
    expected = processing.convert_segmentation_to_rle(segmentation)
    with tritonops.patch_transformers(only="masks") as patch:
        assert processing.convert_segmentation_to_rle(segmentation) == expected
    assert patch.served.total() == (not segmentation.isnan().any())


def test_sizes_that_transformers_refuses_are_still_refused():
    with tritonops.patch_transformers(only="masks"), pytest.raises(TypeError):
        post_process(logits(), target_sizes=[(20.7, 30)] * 2)
