"""The entry points of `mmcv._ext`. MMCV's own Python calls them, and must get what our public functions give."""

import contextlib
import functools
import importlib
import inspect
import sys
from collections import Counter
from unittest import mock

import pytest
import torch

import tritonops
from tests.support import mm_models
from tests.support.routes import operators_run
from tritonops._cases import TABLE
from tritonops._cases.deformable.attention import attention
from tritonops._cases.evaluation import seeded_upstream
from tritonops._cases.inputs import generator
from tritonops._core.tensors import tensors_in
from tritonops.compat import mmcv as ours
from tritonops.compat.mmcv import _entries

pytestmark = mm_models.installed

ROWS = {entry.function: entry for entry in TABLE}


@pytest.fixture(scope="module")
def ops():
    with tritonops.patch_mmcv():
        yield importlib.import_module("mmcv.ops")


@pytest.fixture
def extension(ops):
    return sys.modules["mmcv._ext"]


def sample(name, **changes):
    """The table's first call of that function, whose kernels other tests have compiled."""
    return ROWS[getattr(ours, name)].samples[0].make() | changes


def stacked():
    return torch.tensor([3, 2]).int(), torch.tensor([1, 3]).int()


def random(*shape):
    return torch.rand(shape, generator=generator())


def grouping_of_a_stack():
    names = "features", "indices", "features_batch_cnt", "indices_batch_cnt"
    return dict(zip(names, (random(5, 2), torch.arange(8).view(4, 2).int() % 3, *stacked()), strict=True))


def balls_of_a_stack():
    counts = dict(zip(("xyz_batch_cnt", "center_xyz_batch_cnt"), stacked(), strict=True))
    return sample("ball_query", min_radius=0, xyz=random(5, 3), center_xyz=random(4, 3), **counts)


def with_labels(name):
    arguments = sample(name)
    return arguments | {"labels": torch.arange(len(arguments["dets"])) % 2}


CHANGED = {
    "ball_query/stacked": balls_of_a_stack,
    "batched_nms": None,  # it has no entry point of its own
    "carafe_naive": lambda: sample("carafe"),
    "deform_roi_pool/unmoved": lambda: sample("deform_roi_pool", offset=None),
    "diff_iou_rotated_2d": lambda: {"box1": random(2, 9, 5) + 0.5, "box2": random(2, 9, 5).flip(2) + 0.5},
    "diff_iou_rotated_3d": lambda: {"box3d1": random(2, 9, 7) + 0.5, "box3d2": random(2, 9, 7).flip(2) + 0.5},
    "dynamic_scatter/max": lambda: sample("dynamic_scatter", reduce_type="max"),
    "dynamic_scatter/mean": lambda: sample("dynamic_scatter", reduce_type="mean"),
    "dynamic_scatter/sum": lambda: sample("dynamic_scatter", reduce_type="sum"),
    "grouping_operation/stacked": grouping_of_a_stack,
    "masked_conv2d": lambda: {
        "features": random(1, 2, 4, 5), "mask": random(1, 4, 5) - 0.5, "weight": random(3, 2, 3, 3), "bias": random(3),
        "padding": 1,
    },
    "nms_quadri/labels": lambda: with_labels("nms_quadri"),
    "nms_rotated/labels": lambda: with_labels("nms_rotated"),
    "roi_align/avg": lambda: sample("roi_align", pool_mode="avg"),
    "roi_align/max": lambda: sample("roi_align", pool_mode="max"),
    "sigmoid_focal_loss/unweighted": lambda: sample("sigmoid_focal_loss", weight=None),
    "voxelization/dynamic": lambda: sample("voxelization", max_points=-1),
}  # fmt: skip
CALLS = {name: functools.partial(sample, name) for name in ours.__all__ if name.islower()} | CHANGED
NO_GRADIENT = {"bbox_overlaps", "box_iou_rotated"}  # in MMCV
ON_THE_HOST = {"nms_match", "soft_nms"}  # MMCV's Python moves their inputs there, whatever the device


def both_passes(function, differentiable, arguments):
    leaves = {name: arguments[name].detach().requires_grad_() for name in differentiable if arguments[name] is not None}
    results = tensors_in(function(*(arguments | leaves).values()))
    slopes = torch.autograd.grad(results[0], list(leaves.values()), seeded_upstream(results[0])) if leaves else ()
    return [result.detach() for result in results], slopes


@contextlib.contextmanager
def as_if_on_cuda(device):
    """A few of MMCV's functions select the device, allocate on it or assert it before they call."""
    with (
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch.multiple(
            torch.cuda,
            current_device=lambda: torch.zeros(0, device=device).get_device(),
            IntTensor=lambda *shape: torch.empty(shape, dtype=torch.int32, device=device),
            FloatTensor=lambda *shape: torch.empty(shape, device=device),
        ),
    ):
        yield


def mmcvs_own(ops, name):
    function = getattr(ops, name)
    return function.__wrapped__


@pytest.mark.filterwarnings("ignore:This overload of addmm")
@pytest.mark.parametrize("case", [case for case, make in CALLS.items() if make])
def test_mmcvs_python_gets_our_results(ops, route, case):
    name = case.partition("/")[0]
    function = getattr(ours, name)
    bound = inspect.signature(function).bind(**CALLS[case]())
    bound.apply_defaults()
    differentiable = () if name in NO_GRADIENT else ROWS[function].differentiable
    if case == "grouping_operation":  # MMCV's backward then returns two gradients
        del bound.arguments["features_batch_cnt"], bound.arguments["indices_batch_cnt"]
    expected = both_passes(function, differentiable, dict(bound.arguments))
    only_torch = name.startswith(("diff_iou", "masked_conv"))
    if name in ON_THE_HOST:
        route = type(route)("reference", route.device)
    with as_if_on_cuda(route.device), operators_run() as ran:
        results = route(
            both_passes, mmcvs_own(ops, name), differentiable, dict(bound.arguments), launches=not only_torch
        )
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4)
    assert max(ran.values(), default=0) <= (2 if name in ("deform_conv2d", "points_in_boxes_cpu") else 1), ran
    assert all(count == 1 for operator, count in ran.items() if "conv2d" in operator and "backward" not in operator)


@pytest.mark.parametrize(
    ("name", "mode"), [("RoIPointPool3d", None), ("RoIAwarePool3d", "max"), ("RoIAwarePool3d", "avg")]
)
def test_the_poolings_of_points(ops, route, name, mode):
    """MMCV's module reaches our operator, and a subclass of its autograd function reaches the entry points."""
    arguments = ROWS[getattr(tritonops, name.lower().replace("pool", "_pool"))].samples[0].make()
    tensors, options = (
        dict(list(arguments.items())[:3]),
        list((arguments | ({"mode": mode} if mode else {})).values())[3:],
    )
    differentiable, layer = ["pts_feature"] * bool(mode), getattr(ops, name)(*options)
    expected = both_passes(getattr(ours, name)(*options), differentiable, tensors)
    with operators_run() as ran:
        torch.testing.assert_close(route(both_passes, layer, differentiable, tensors), expected)
    assert all(operator.startswith("roi") for operator in ran)
    port = type("Port", (getattr(inspect.getmodule(layer), f"{name}Function"),), {})
    numbers = {str(place): value for place, value in enumerate([*options[:-1], layer.mode] if mode else options)}
    torch.testing.assert_close(route(both_passes, port.apply, differentiable, tensors | numbers), expected)
    if not mode:  # MMCV sizes its result for 7 boxes a cloud, and writes past that
        with pytest.raises(ValueError, match="boxes3d"):
            route(both_passes, layer, (), tensors | {"boxes3d": tensors["boxes3d"].flatten(0, 1)})


def test_attention(ops, route):
    theirs = sys.modules["mmcv.ops.multi_scale_deform_attn"].MultiScaleDeformableAttnFunction
    port = type("Port", (theirs,), {})  # a subclass keeps MMCV's forward and backward, which call the extension
    arguments, differentiable = attention() | {"step": 64}, ("value", "sampling_locations", "attention_weights")
    expected = both_passes(ours.MultiScaleDeformableAttnFunction.apply, differentiable, arguments)
    with operators_run() as ran:
        torch.testing.assert_close(route(both_passes, port.apply, differentiable, arguments), expected)
    assert ran == Counter(["strict_ms_deform_attn", "strict_ms_deform_attn_backward"])


def test_attention_at_a_maps_centre(extension):
    value, levels = torch.tensor([1.0, 2, 3, 4]).view(1, 4, 1, 1), (torch.tensor([[2, 2]]), torch.tensor([0]))
    samples = torch.full((1, 1, 1, 1, 1, 2), 0.5), torch.ones(1, 1, 1, 1, 1)
    assert extension.ms_deform_attn_forward(value, *levels, *samples, im2col_step=64).item() == 2.5


def test_knn_gives_squared_distances(extension):
    points, indices, squares = (
        torch.tensor([[[0.0, 0, 0], [3, 4, 0]]]),
        torch.zeros(1, 2, 3).int(),
        torch.zeros(1, 2, 3),
    )
    extension.knn_forward(points, points, indices, squares, b=1, n=2, m=2, nsample=3)
    assert (indices.tolist(), squares.tolist()) == ([[[0, 1, 0], [1, 0, 0]]], [[[0, 25, torch.inf]] * 2])


@pytest.mark.parametrize(
    ("other", "area"),
    [
        ([1, 1, 4, 4, 0], 9),
        ([0, 0, 4, 4, 0], 16),
        ([0, 0, 2, 4, 0], 8),
        ([9, 0, 4, 4, 0], 0),
        ([0, 0, 4, 4, 0.7853982], 13.2548),
    ],
    ids=str,
)
def test_oriented_box_intersection(ops, other, area):
    module = sys.modules["mmcv.ops.diff_iou_rotated"]
    corners = [module.box2corners(torch.tensor([[box]]).float()) for box in ([0, 0, 4, 4, 0], other)]
    assert module.oriented_box_intersection_2d(*corners)[0].item() == pytest.approx(area, abs=1e-4)


def test_gradients_are_added_to_what_is_there(extension):
    total = torch.ones(1, 1, 3)
    extension.gather_points_backward(torch.ones(1, 1, 2), torch.tensor([[2, 2]]).int(), total, b=1, c=1, n=3, npoints=2)
    assert total.tolist() == [[[1, 1, 3]]]


def test_tensors_of_the_wrong_shape_are_named(extension):
    features, rois, none = torch.ones(1, 2, 4, 4), torch.tensor([[0, 0.0, 0, 3, 3]]), torch.zeros(0)
    with pytest.raises(ValueError, match="output must have shape"):
        extension.roi_align_forward(features, rois, torch.ones(1, 2, 3, 3), none, none, 2, 2, 1.0, 0, 1, True)
    with pytest.raises(ValueError, match="grad_output must have shape"):
        extension.roi_align_backward(torch.ones(2, 2, 2, 2), rois, none, none, features, 2, 2, 1.0, 0, 1, True)


def test_every_operator_that_we_have_has_its_entry_points(ops, extension):
    lacking = set()
    for name in filter(str.islower, ours.__all__):
        function = mmcvs_own(ops, name)
        source = inspect.getsource(inspect.getmodule(getattr(function, "__self__", function)))
        lacking |= {part.partition("(")[0] for part in source.split("ext_module.")[1:]} - _entries.ENTRIES.keys()
    assert lacking == {"softmax_focal_loss_forward", "softmax_focal_loss_backward"}
    with pytest.raises(NotImplementedError, match="'softmax_focal_loss_forward'"):
        extension.softmax_focal_loss_forward()
