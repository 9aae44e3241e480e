"""RoIAlign on a pyramid: the choice of level, unlike maps, and the module."""

import numpy as np
import pytest
import torch
import torchvision
from torchvision.models import detection

import tritonops
from tests.support.routes import reference
from tritonops._cases.roi.inputs import as_list, feature_map, seeded_rois
from tritonops.diagnostics.agreement import assert_same

SCALES = [1 / 4, 1 / 8, 1 / 16, 1 / 32]


def chosen_maps(route, sizes, scales=SCALES, **options):
    """Each map holds its own index, and the one sample lies at the origin."""
    maps = [torch.full((1, 1, 2, 2), float(index)) for index in range(len(scales))]
    rois = torch.tensor([[0, -w / 2, -h / 2, w / 2, h / 2] for w, h in sizes])
    return route(tritonops.multiscale_roi_align, maps, rois, 1, scales, 1, True, **options).flatten().tolist()


def test_level_changes_at_powers_of_two_of_the_canonical_side(route):
    sides = [0, 111.99, 112, 223.99, 223.9999, 224, 447.99, 448, 1e9, 1e30]
    assert chosen_maps(route, [(side, side) for side in sides]) == [0, 0, 1, 1, 2, 2, 2, 3, 3, 3]


def test_level_follows_the_signed_area(route):
    assert chosen_maps(route, [(56, 896), (-300, 300), (-300, -300)]) == [2, 0, 2]


def test_level_follows_the_scales_and_the_canonical_options(route):
    sizes = [(side, side) for side in (49, 50, 100)]
    assert chosen_maps(route, sizes, SCALES[1:], canonical_scale=100, canonical_level=5) == [0, 1, 2]
    assert chosen_maps(route, sizes, SCALES[:1]) == [0, 0, 0]


def pyramid(strides, channels=2, size=(24, 40)):
    return {str(s): feature_map(2, channels, -(-size[0] // s), -(-size[1] // s), seed=s) for s in strides}


def with_gradients(module, maps, boxes, shapes):
    maps = {name: level.detach().requires_grad_() for name, level in maps.items()}
    out = module(maps, boxes, shapes)
    used = [maps[name] for name in module.featmap_names]
    return out.detach(), torch.autograd.grad(out, used, feature_map(*out.shape).to(out))


@pytest.mark.parametrize("names", [["2", "4", "8"], ["4"]], ids=["three", "one"])
def test_module_equals_torchvisions(route, names):
    options = {"canonical_scale": 16, "canonical_level": 3}
    ours, theirs = (
        m(names, 3, 2, **options) for m in (tritonops.MultiScaleRoIAlign, torchvision.ops.MultiScaleRoIAlign)
    )
    boxes = [torch.tensor([[3, 2, 7.5, 8], [1, 1, 30, 20]]), torch.tensor([[20, 9.3, 33, 19]])]
    args = (pyramid([2, 4, 8, 16]), boxes, [(22, 40), (24, 33)])
    assert_same(route(with_gradients, ours, *args), with_gradients(theirs, *args))
    assert (ours.scales, repr(ours)) == (theirs.scales, repr(theirs))


@pytest.mark.parametrize("sampling_ratio", [2, -1])
def test_reference_equals_torchvision_on_many_rois(sampling_ratio):
    maps = pyramid([4, 8, 16, 32], size=(608, 800))
    args = (maps, as_list(seeded_rois(300, 2, 608, 800), 2), [(600, 800)] * 2)
    ours, theirs = (
        with_gradients(library.MultiScaleRoIAlign(list(maps), 7, sampling_ratio), *args)
        for library in (tritonops, torchvision.ops)
    )
    assert all(gradient.any() for gradient in theirs[1])
    assert_same(ours, theirs)


def test_module_with_a_gap_between_levels_pools_every_roi(route):
    maps = {"fine": torch.full((1, 1, 64, 64), 1.0), "coarse": torch.full((1, 1, 16, 16), 2.0)}
    module = tritonops.MultiScaleRoIAlign(list(maps), 1, 1)
    boxes = torch.tensor([[0.0, 0, side, side] for side in (230, 500, 1000)])
    assert route(module, maps, [boxes], [(1024, 1024)]).flatten().tolist() == [1, 2, 2]


@pytest.mark.parametrize("strides", [(4, 4), (2, 4, 4), (2, 2, 4)], ids=str)
def test_maps_that_share_a_scale_all_get_a_gradient(route, strides):
    maps = {str(i): feature_map(2, 2, 8 // s, 16 // s, seed=i) for i, s in enumerate(strides)}
    ours, theirs = (
        library.MultiScaleRoIAlign(list(maps), 2, 2, canonical_scale=8, canonical_level=2)
        for library in (tritonops, torchvision.ops)
    )
    args = (maps, [torch.tensor([[3, 2, 5.5, 5]]), torch.tensor([[-9.0, -9, 25, 17]])], [(8, 16)] * 2)
    out, gradients = route(with_gradients, ours, *args)
    assert_same((out, gradients), with_gradients(theirs, *args))
    assert [bool(gradient.any()) for gradient in gradients] == [True] * (len(maps) - 1) + [False]


@pytest.mark.parametrize(
    "shapes",
    [[(22.0, 40.0), (47.5, 33.0)], torch.tensor([[22, 40], [48, 33]]), np.array([[22.0, 40], [48, 33]])],
    ids=["floats", "tensor", "array"],
)
def test_image_shapes_of_other_types(shapes):
    module = tritonops.MultiScaleRoIAlign(["2", "4"], 2, 2)
    module(pyramid([2, 4]), [torch.ones(1, 4)], shapes)
    assert module.scales == [1 / 4, 1 / 8]


def test_scales_as_an_array(route):
    assert chosen_maps(route, [(50, 50), (300, 300)], np.array(SCALES)) == [0, 2]


def test_missing_names_are_refused():
    with pytest.raises(TypeError, match=r"^featmap_names"):
        tritonops.MultiScaleRoIAlign(None, 2, 2)


def test_forward_runs_on_torchvisions_class():
    borrower, theirs = (torchvision.ops.MultiScaleRoIAlign(["2", "4"], 2, 2, canonical_scale=64) for _ in range(2))
    args = (pyramid([2, 4]), as_list(seeded_rois(4, 2, 24, 40), 2), [(24, 40)] * 2)
    assert_same(tritonops.MultiScaleRoIAlign.forward(borrower, *args), theirs(*args))
    borrower.featmap_names = None
    with pytest.raises(TypeError, match=r"^featmap_names"):
        tritonops.MultiScaleRoIAlign.forward(borrower, *args)


def test_module_assigned_to_a_detector():
    torch.manual_seed(0)
    backbone = torch.nn.Conv2d(3, 4, 8, stride=8)
    backbone.out_channels = 4
    anchors = detection.rpn.AnchorGenerator([(16, 32)], [(1.0,)])
    model = detection.FasterRCNN(backbone, 3, min_size=64, max_size=64, rpn_anchor_generator=anchors)
    images = [torch.rand(3, 64, 64)]
    targets = [{"boxes": torch.tensor([[5.0, 8, 40, 50]]), "labels": torch.tensor([1])}]

    def loss_and_gradient():
        torch.manual_seed(1)  # the heads sample their proposals
        loss = model(images, targets)["loss_classifier"]
        return loss.detach(), torch.autograd.grad(loss, backbone.weight)

    expected = loss_and_gradient()
    model.roi_heads.box_roi_pool = tritonops.MultiScaleRoIAlign(["0", "1", "2", "3"], 7, 2)
    assert_same(loss_and_gradient(), expected)
    assert model.roi_heads.box_roi_pool.scales == [1 / 8]


def test_maps_of_unlike_types_and_layouts(route):
    maps = pyramid([2, 4, 8], size=(8, 16))
    maps["4"], maps["8"] = maps["4"].half(), maps["8"].contiguous(memory_format=torch.channels_last)
    module = tritonops.MultiScaleRoIAlign(list(maps), 2, 2, canonical_scale=8, canonical_level=3)
    args = ([torch.tensor([[3, 2, 5.5, 5], [1, 0, 15, 8]]), torch.tensor([[6, 1.3, 13, 6]])], [(8, 16)] * 2)
    out, gradients = route(with_gradients, module, maps, *args)
    exact = reference(with_gradients, module, {name: level.double() for name, level in maps.items()}, *args)
    assert_same((out, gradients), exact)
    assert all(gradient.any() for gradient in gradients)
    assert [(g.dtype, g.stride()) for g in gradients] == [(m.dtype, m.stride()) for m in maps.values()]


@pytest.mark.parametrize("dynamic", [None, True])
def test_module_compiles_as_one_graph(dynamic):
    torch.compiler.reset()
    eager, module = (tritonops.MultiScaleRoIAlign(["2", "4"], 2, 2, canonical_scale=64) for _ in range(2))
    compiled = torch.compile(module, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for call, (count, size) in enumerate([(8, (24, 40)), (12, (32, 52)), (16, (44, 60))]):
        boxes = seeded_rois(count, 2, *size)[:, 1:].chunk(2)
        args = (pyramid([2, 4], 3, size), [item.clone() for item in boxes], [size] * 2)
        with torch.compiler.set_stance("fail_on_recompile" if dynamic and call == 2 else "default"):
            assert_same(with_gradients(compiled, *args), with_gradients(eager, *args))
    assert module.scales == [1 / 2, 1 / 4]


@pytest.mark.parametrize(
    ("argument", "value", "error"),
    [
        ("x", [torch.ones(1, 1, 4, 4)], TypeError),
        ("x", {"other": torch.ones(1, 1, 4, 4)}, ValueError),
        ("x", pyramid([4, 2]), ValueError),
        ("boxes", [torch.ones(1, 5)], ValueError),
        ("boxes", [torch.ones(1, 4)] * 3, ValueError),
        ("image_shapes", None, TypeError),
        ("image_shapes", [], ValueError),
        ("image_shapes", (24, 40), ValueError),
        ("image_shapes", torch.tensor([24, 40]), ValueError),
        ("image_shapes", [(3, 24, 40)], ValueError),
        ("image_shapes", [(float("nan"), 40)], ValueError),
        ("image_shapes", [(0, 40)], ValueError),
    ],
)
def test_module_names_a_bad_argument(argument, value, error):
    arguments = {"x": pyramid([2, 4]), "boxes": [torch.ones(1, 4)], "image_shapes": [(24, 40)]}
    with pytest.raises(error, match=rf"^{argument}\b"):
        tritonops.MultiScaleRoIAlign(["2", "4"], 2, 2)(**arguments | {argument: value})
