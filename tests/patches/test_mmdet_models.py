"""MMDetection's and MMRotate's own configs train and predict on mmcv-lite, and the fused routes change no result."""

import pytest
import torch

import tritonops
from tests.support import mm_models
from tests.support.routes import compiled_only, operators_run, reference

pytestmark = mm_models.installed

PROPOSALS = {"max_iou_assign", "nms"}
RCNN = PROPOSALS | {"pyramid_roi_align", "roi_align_backward"}
FOCAL = {"focal_loss", "focal_loss_backward"}
DEFORMABLE = {"strict_deform_conv2d", "strict_deform_conv2d_backward"}
DETR = {"ms_deform_attn_from_offsets", "ms_deform_attn_from_offsets_backward", "linear_sum_assignment"}
ROTATED = {"rotated_overlap", "nms_rotated"}
OPERATORS = {
    "faster_rcnn": RCNN,
    "mask_rcnn": RCNN | {"roi_align"},
    "cascade_rcnn": RCNN,
    "retinanet": PROPOSALS | FOCAL,
    "rtmdet": {"nms"},
    "dcnv2": RCNN | DEFORMABLE,
    "carafe": RCNN | {"carafe", "carafe_backward"},
    "deformable_pooling": PROPOSALS | {"deform_roi_pool", "deform_roi_pool_backward"},
    "guided_anchoring": RCNN | FOCAL | DEFORMABLE | {"masked_conv2d"},
    "dino": DETR | FOCAL,
    "mask2former": DETR,
    "oriented_rcnn": ROTATED | {"nms", "roi_align_rotated", "roi_align_rotated_backward"},
    "s2anet": FOCAL | DEFORMABLE | ROTATED | {"active_rotated_filter"},
}


def both_steps(model, name):
    losses, gradients = mm_models.train_step(model, mm_models.batch(name))
    found = mm_models.predict(model, mm_models.batch(name, objects=(0,)))[0].pred_instances
    return losses, gradients, (getattr(found.bboxes, "tensor", found.bboxes), found.scores, found.labels)


def check(route, name):
    with tritonops.patch_mmcv() as patch, torch.backends.cudnn.flags(enabled=False):
        model = mm_models.build(name).to(route.device)
        start = {key: value.clone() for key, value in model.state_dict().items()}
        with route.active(), operators_run() as ran:
            losses, gradients, detections = both_steps(model, name)
        model.load_state_dict(start)
        with mm_models.unfused(patch), tritonops.backend("reference"), operators_run() as ran_unfused:
            expected = both_steps(model, name)
    # On CUDA, MMCV's attention takes the branch that has its kernel's rules.
    assert {name.replace("strict_ms", "ms") for name in ran} >= OPERATORS[name]
    assert not ran_unfused.keys() & {"max_iou_assign", "pyramid_roi_align", "ms_deform_attn", *DETR}
    assert all(loss.isfinite() for loss in losses.values())
    assert len(detections[0]) > 0
    torch.testing.assert_close((losses, detections), (expected[0], expected[2]), rtol=1e-4, atol=1e-4)
    for gradient, wanted in zip(gradients, expected[1], strict=True):
        torch.testing.assert_close(gradient, wanted, rtol=0, atol=1e-5 + 1e-3 * wanted.abs().max().item())


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATORS)
def test_on_the_reference(name):
    check(reference, name)


@compiled_only
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name != "faster_rcnn")) for name in OPERATORS]
)
def test_on_the_kernels(kernel, name):
    with mm_models.indices_on(kernel.device):
        check(kernel, name)
