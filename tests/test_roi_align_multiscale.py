"""RoIAlign on a pyramid: the choice of level, unlike maps, and the module."""

import pytest
import torch
import torchvision

import tritonops
from tests.routes import reference
from tritonops.testing.cases._rois import as_list, feature_map, seeded_rois
from tritonops.testing.compare import assert_same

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


def test_module_compiles_as_one_graph():
    torch.compiler.reset()
    args = (pyramid([2, 4]), as_list(seeded_rois(4, 2, 24, 40), 2), [(24, 40)] * 2)
    modules = [tritonops.MultiScaleRoIAlign(["2", "4"], 2, 2, canonical_scale=64) for _ in range(2)]
    assert_same(torch.compile(modules[0], fullgraph=True, backend="aot_eager")(*args), modules[1](*args))


@pytest.mark.parametrize(
    ("argument", "value", "error"),
    [
        ("x", [torch.ones(1, 1, 4, 4)], TypeError),
        ("x", {"other": torch.ones(1, 1, 4, 4)}, ValueError),
        ("x", pyramid([4, 2]), ValueError),
        ("boxes", [torch.ones(1, 5)], ValueError),
        ("image_shapes", [], ValueError),
        ("image_shapes", [(0, 40)], ValueError),
    ],
)
def test_module_names_a_bad_argument(argument, value, error):
    arguments = {"x": pyramid([2, 4]), "boxes": [torch.ones(1, 4)], "image_shapes": [(24, 40)]}
    with pytest.raises(error, match=rf"^{argument}\b"):
        tritonops.MultiScaleRoIAlign(["2", "4"], 2, 2)(**arguments | {argument: value})
