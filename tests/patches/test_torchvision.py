"""What `patch_torchvision` replaces, reports and restores."""

import pickle
import sys
import warnings
from math import inf

import pytest
import torch
import torchvision
from torchvision.models.detection import fcos, retinanet, roi_heads, rpn, transform

import tritonops
from tests.support.fresh_process import run_python
from tritonops.patches._engine import aside
from tritonops.patches._engine.fingerprint import fingerprint
from tritonops.patches.torchvision import _parts


def is_ours(function):
    return function.__code__.co_filename == aside.__file__


def everything():
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("torchvision")]
    owners = modules + [value for module in modules for value in vars(module).values() if isinstance(value, type)]
    return {(id(owner), name): value for owner in owners for name, value in vars(owner).items() if callable(value)}


def test_replaces_everything_and_restores_it():
    before = everything()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        patch = tritonops.patch_torchvision()
    try:
        assert (len(patch.replaced), patch.skipped) == (len(_parts.PARTS), {})
        assert "torchvision.ops.nms\n" in str(patch)
        assert torchvision.ops.nms is torchvision.ops.boxes.nms
        assert torchvision.ops.poolers.roi_align is roi_heads.roi_align
        assert retinanet.sigmoid_focal_loss is fcos.sigmoid_focal_loss
        functions = (torchvision.ops.nms, roi_heads.roi_align, fcos.sigmoid_focal_loss, transform.paste_masks_in_image)
        assert all(map(is_ours, functions))
    finally:
        patch.undo()
    assert everything() == before


def test_blocks_nest_and_survive_errors():
    original = torchvision.ops.nms
    with tritonops.patch_torchvision() as first:
        with pytest.raises(KeyError), tritonops.patch_torchvision() as second:
            raise KeyError
        assert (is_ours(torchvision.ops.nms), second.replaced) == (True, first.replaced)
    assert torchvision.ops.nms is original


def test_the_last_of_two_patches_can_undo():
    original = torchvision.ops.nms
    tritonops.patch_torchvision()
    patch = tritonops.patch_torchvision()
    assert pickle.loads(pickle.dumps(torchvision.ops.box_iou)) is torchvision.ops.box_iou
    patch.undo()
    assert torchvision.ops.nms is original


def test_parts_that_differ_are_left_alone_with_a_warning(monkeypatch):
    def other_nms(boxes, scores, iou_threshold, new_option=False):
        return "other"

    monkeypatch.setattr(torchvision.ops, "nms", other_nms)
    monkeypatch.setattr(rpn.RegionProposalNetwork, "filter_proposals", other_nms)
    monkeypatch.delattr(roi_heads, "expand_masks")
    forward = rpn.RegionProposalNetwork.forward
    with pytest.warns(UserWarning, match=r"left these parts .*ops\.nms \(other code has replaced nms"):
        patch = tritonops.patch_torchvision()
    with patch:
        assert [name.rsplit(".", 1)[1] for name in patch.skipped] == ["nms", "forward", "paste_masks_in_image"]
        assert (torchvision.ops.nms, rpn.RegionProposalNetwork.forward) == (other_nms, forward)
        assert is_ours(torchvision.ops.roi_align)


def test_fingerprint_follows_logic_alone():
    def f(x):
        return x + 1

    plain = fingerprint(f)

    def f(x: int) -> int:
        """Documented."""
        return x + 1  # and commented

    assert fingerprint(f) == plain

    def f(x):
        return x + 2

    assert fingerprint(f) != plain


def test_rotated_iou_becomes_ours():
    wide, narrow = torch.tensor([[30.0, 91, 13, 34, 22]]), torch.tensor([[30.0, 91, 4, 34, 22]])
    with tritonops.patch_torchvision():  # torchvision 0.29 itself gives 1
        assert torchvision.ops.box_iou(wide, narrow, "cxcywhr").item() == pytest.approx(4 / 13)


@pytest.mark.parametrize("far", [inf, -inf])
def test_a_tap_at_an_infinite_offset_reads_zero(route, far):
    def with_gradients(*tensors):
        leaves = [tensor.clone().requires_grad_() for tensor in tensors]
        result = torchvision.ops.deform_conv2d(leaves[0], offset=leaves[1], weight=leaves[2])
        return [result.detach(), *torch.autograd.grad(result.sum(), leaves)]

    image, offset, weight = (
        torch.arange(1.0, 5).view(1, 1, 2, 2),
        torch.full((1, 2, 2, 2), 0.25),
        torch.ones(1, 1, 1, 1),
    )
    offset[0, 0, 0, 0] = far
    expected = with_gradients(image, offset, weight)
    expected[2].nan_to_num_(0)  # torchvision multiplies 0 by infinity for that offset's slope
    with tritonops.patch_torchvision():
        torch.testing.assert_close(route(with_gradients, image, offset, weight), expected)


def test_without_torchvision():
    done = run_python(
        "-c", "import sys; sys.modules['torchvision'] = None; import tritonops; tritonops.patch_torchvision()"
    )
    assert "patch_torchvision needs torchvision" in done.stderr
