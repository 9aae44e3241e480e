"""The entry points of OpenPCDet and BEVFusion, called as their Python calls them, against plain definitions."""

import importlib
import math

import pytest
import shapely
import torch

import tritonops
from tests.points.test_bev_pool import summed_by_torch
from tests.points.test_box_pooling import cells_by_definition, pooled_by_definition
from tests.points.test_grouping import grouped_by_torch, interpolated_by_torch, with_gradient
from tests.points.test_neighbourhoods import balls_by_definition, farthest_by_definition, squared
from tests.points.test_stacks import voxel_balls_by_definition
from tests.support.extensions import clone, supplied  # noqa: F401
from tritonops._cases.boxes.solids import solids
from tritonops._cases.evaluation import seeded_upstream
from tritonops._cases.points.bev_pool import splat
from tritonops._cases.points.clouds import counts, room
from tritonops._cases.points.grouping import interpolation, lookup, stacked_interpolation
from tritonops._cases.points.scenes import blocks, distinct_features
from tritonops._cases.points.voxel_query import query
from tritonops.diagnostics.agreement import assert_same
from tritonops.patches._libraries import SUPPLIED

OURS = [name for name in SUPPLIED if name.startswith(("pcdet.", "projects."))]


@pytest.fixture(autouse=True)
def packages(clone):  # noqa: F811
    clone({f"{name.rpartition('.')[0].replace('.', '/')}/__init__.py": "" for name in OURS})


def module(ending):
    return supplied(next(name for name in OURS if name.endswith(ending)))


def written(route, entry, *args, **options):
    """The arguments after the call."""
    return route(lambda *moved: (entry(*moved), moved)[1], *args, **options)


def integers(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def footprint(box):
    x, y, _, dx, dy, _, yaw = box.tolist()
    return shapely.affinity.rotate(shapely.box(x - dx / 2, y - dy / 2, x + dx / 2, y + dy / 2), yaw, use_radians=True)


def areas_and_ious(first, second):
    pairs = [[(footprint(a), footprint(b)) for b in second] for a in first]
    areas = torch.tensor([[(a & b).area for a, b in row] for row in pairs])
    return areas, areas / torch.tensor([[(a | b).area for a, b in row] for row in pairs])


def test_overlaps(route):
    first, second = solids(6, 2, per_object=1000).split(3)
    areas, ious = areas_and_ious(first, second)
    assert areas.all()
    expected = {
        "boxes_overlap_bev_gpu": areas,
        **dict.fromkeys(["boxes_aligned_overlap_bev_gpu", "paired_boxes_overlap_bev_gpu"], areas.diagonal()[:, None]),
        **dict.fromkeys(["boxes_iou_bev_gpu", "boxes_iou_bev_cpu"], ious),
        "boxes_aligned_iou_bev_cpu": ious.diagonal()[:, None],
    }
    with module("iou3d_nms_cuda") as ext:
        for name, result in expected.items():
            assert_same(written(route, getattr(ext, name), first, second, torch.zeros(result.shape))[2], result)


@pytest.mark.parametrize(("name", "kept"), [("nms_gpu", [0, 1]), ("nms_normal_gpu", [0])])
def test_nms_keeps_its_result_on_the_host(route, name, kept):
    boxes, keep = torch.tensor([[0, 0, 0, 4, 1, 1, yaw] for yaw in (0, math.pi / 2, 0.1)]), torch.full((3,), -1)
    with module("iou3d_nms_cuda") as ext:
        count = route(lambda moved: getattr(ext, name)(moved, keep, 0.5), boxes)
    assert keep[:count].tolist() == kept


def test_boxes_have_a_centre_and_a_margin(route):
    box = torch.tensor([[0.0, 0, 5, 2, 2, 2, 0]])
    points = torch.tensor([[1, 0, 4], [0, 1.005, 6], [1.02, 0, 5], [0, 0, 6.005], [0, 0, 4.5]])
    with module("roiaware_pool3d_cuda") as ext:
        assert written(route, ext.points_in_boxes_cpu, box, points, integers(1, 5))[2].tolist() == [[1, 1, 0, 0, 1]]
        first = written(route, ext.points_in_boxes_gpu, box[None], points[None], integers(1, 5))[2]
        assert first.tolist() == [[0, -1, -1, -1, 0]]
        outputs = integers(1, 2, 1, 1, 3), integers(1, 2, 1, 1, 4), torch.zeros(1, 2, 1, 1, 3)
        assert written(route, ext.forward, box, points, points, *outputs, 0)[4].flatten().tolist() == [0] * 4 + [
            2,
            0,
            4,
            0,
        ]
    with module("roipoint_pool3d_cuda") as ext:
        outputs = torch.zeros(1, 1, 3, 6), integers(1, 1) + 1
        pooled, empty = written(route, ext.forward, points[None], box[None], -points[None], *outputs)[3:]
    assert (pooled[0, 0].tolist(), empty.item()) == (torch.cat([points, -points], 1)[[0, 4, 0]].tolist(), 0)


@pytest.mark.parametrize(("method", "mode"), [(0, "max"), (1, "avg")])
def test_roiaware_pooling(route, method, mode):
    (points, rois), features, size = blocks(40, 3), distinct_features(40, 2), (2, 1, 2)
    points[:, :2] += 0.25  # clear of the margin
    centred = rois + rois[:, 5:6] * torch.tensor([0, 0, 0.5, 0, 0, 0, 0])
    pooled, gradient = with_gradient(pooled_by_definition)(features, rois, points, size, 4, mode)
    outputs = integers(3, *size, 2), integers(3, *size, 4), torch.zeros_like(pooled)
    with module("roiaware_pool3d_cuda") as ext:
        argmax, lists, result = written(route, ext.forward, centred, points, features, *outputs, method)[3:6]
        total = written(route, ext.backward, lists, argmax, seeded_upstream(pooled), torch.ones(40, 2), method)[3]
    assert_same((result, total), (pooled, gradient + 1))
    for cell, members in cells_by_definition(rois, points, size, 4).items():
        assert lists[cell][: len(members) + 1].tolist() == [len(members), *members]


def test_batched_searches(route):
    points, centres = room(2, 20), room(2, 4, seed=1)
    with module("pointnet2_batch_cuda") as ext:
        chosen = written(
            route, ext.farthest_point_sampling_wrapper, 2, 20, 5, points, torch.ones(2, 20), integers(2, 5)
        )
        balls = written(route, ext.ball_query_wrapper, 2, 20, 4, 2.0, 3, centres, points, integers(2, 4, 3))
        nearest = written(
            route, ext.three_nn_wrapper, 2, 4, 20, centres, points, torch.zeros(2, 4, 3), integers(2, 4, 3)
        )
    assert chosen[-1].tolist() == [farthest_by_definition(cloud, 5) for cloud in points]
    assert balls[-1].tolist() == [balls_by_definition(0.0, 2.0, 3, *pair) for pair in zip(points, centres, strict=True)]
    assert_same((nearest[-2], nearest[-1].long()), tuple(squared(centres, points).topk(3, largest=False)))


@pytest.mark.parametrize(
    ("name", "sizes", "arguments", "definition"),
    [
        ("gather_points", (2, 3, 7, 5), lookup((2, 3, 7), 5), grouped_by_torch),
        ("group_points", (2, 3, 7, 5, 2), lookup((2, 3, 7), 5, 2), grouped_by_torch),
        ("three_interpolate", (2, 3, 7, 5), interpolation((2, 3, 7), 5), interpolated_by_torch),
    ],
)
def test_batched_gathers(route, name, sizes, arguments, definition):
    features, *others = arguments.values()
    output, gradient = with_gradient(definition)(features, *others)
    with module("pointnet2_batch_cuda") as ext:
        forward, backward = getattr(ext, f"{name}_wrapper"), getattr(ext, f"{name}_grad_wrapper")
        assert_same(written(route, forward, *sizes, features, *others, 0 * output)[-1], output)
        assert_same(written(route, backward, *sizes, seeded_upstream(output), *others, 0 * features)[-1], gradient)


def test_stacked_searches(route):
    points, centres, sizes, rows = room(20), room(5, seed=1), counts(12, 8), counts(2, 3)
    clouds = list(zip(points.split([12, 8]), centres.split([2, 3]), strict=True))
    call = query((2, 3, 4, 5), 5, (0, 1, 2), 2.0, 4)
    tensors = call["new_xyz"], call["xyz"], call["new_coords"], call["point_indices"], integers(5, 4)
    with module("pointnet2_stack_cuda") as ext:
        chosen = written(
            route, ext.stack_farthest_point_sampling_wrapper, points, torch.ones(20), sizes, integers(5), rows
        )
        balls = written(route, ext.ball_query_wrapper, 2, 5, 4.0, 3, centres, rows, points, sizes, integers(5, 3))
        nearest = written(route, ext.three_nn_wrapper, centres, rows, points, sizes, torch.zeros(5, 3), integers(5, 3))
        voxels = written(route, ext.voxel_query_wrapper, 5, 3, 4, 5, 4, 2.0, 0, 1, 2, *tensors)
        with pytest.raises(NotImplementedError, match=r"pointnet2_stack_cuda\.vector_pool_wrapper"):
            ext.vector_pool_wrapper()
    assert chosen[3].tolist() == farthest_by_definition(points[:12], 2) + [
        12 + i for i in farthest_by_definition(points[12:], 3)
    ]
    assert balls[-1].tolist() == [ball for pair in clouds for ball in balls_by_definition(0.0, 4.0, 3, *pair)]
    apart = squared(centres, points).where((torch.arange(5)[:, None] < 2) == (torch.arange(20) < 12), torch.inf)
    assert_same((nearest[-2], nearest[-1].long()), tuple(apart.topk(3, largest=False)))
    assert voxels[-1].tolist() == voxel_balls_by_definition(**call)


def test_stacked_gathers(route):
    features, idx, weight = stacked_interpolation((1, 2, 7), 5, among=range(3)).values()
    sizes, rows, starts = counts(4, 3), counts(2, 3), torch.tensor([0, 0, 4, 4, 4])[:, None]
    grouped, from_groups = with_gradient(lambda own: own[idx + starts].mT.contiguous())(features)
    mixed, from_mixes = with_gradient(lambda own: (own[idx] * weight[..., None]).sum(1))(features)
    with module("pointnet2_stack_cuda") as ext:
        results = (
            written(route, ext.group_points_wrapper, 2, 5, 2, 3, features, sizes, idx, rows, 0 * grouped),
            written(
                route,
                ext.group_points_grad_wrapper,
                2,
                5,
                2,
                7,
                3,
                seeded_upstream(grouped),
                idx,
                rows,
                sizes,
                0 * features,
            ),
            written(route, ext.three_interpolate_wrapper, features, idx, weight, 0 * mixed),
            written(route, ext.three_interpolate_grad_wrapper, seeded_upstream(mixed), idx, weight, 0 * features),
        )
    assert_same([result[-1] for result in results], [grouped, from_groups, mixed, from_mixes])


def test_places_in_groups():
    with module("ingroup_inds_cuda") as ext:
        ext.forward(torch.tensor([7, 2, 7, 7, 0, 2]), places := torch.full((6,), -1))
    assert places.tolist() == [0, 0, 1, 2, 0, 1]


@pytest.mark.parametrize("name", [name for name in OURS if name.endswith("bev_pool_ext")])
def test_bev_pool_has_its_channels_last(route, name):
    feats, coords, *size = splat(9, 2, (2, 3, 4, 5)).values()
    pooled, gradient = with_gradient(lambda own: summed_by_torch(own, coords, *size).movedim(1, 4))(feats)
    others = coords.int(), integers(9) + 1, torch.arange(9).int(), *size
    with supplied(name) as ext:
        assert_same(route(ext.bev_pool_forward, feats, *others), pooled)
        assert_same(route(ext.bev_pool_backward, seeded_upstream(pooled), *others), gradient)


def test_bevfusions_cells_start_with_x(route):
    points, grid = torch.tensor([[2.5, 1, 0], [9, 0, 0], [0, 0, 1], [2, 1.5, 0]]), ([1, 1, 1], [0, 0, 0, 3, 2, 2])
    outputs = [tensor.to(route.device) for tensor in (torch.zeros(3, 2, 3), integers(3, 3), integers(3))]
    with module("voxel_layer") as ext:
        cells = written(route, ext.dynamic_voxelize, points, integers(4, 3), *grid, 3)[1]
        assert route(lambda moved: ext.hard_voxelize(moved, *outputs, *grid, 2, 3, 3, True), points) == 2
    assert cells.tolist() == [[2, 1, 0], [-1] * 3, [0, 0, 1], [2, 1, 0]]
    assert (outputs[1].tolist(), outputs[2].tolist()) == ([[2, 1, 0], [0, 0, 1], [0] * 3], [2, 1, 0])
    assert outputs[0][0].tolist() == points[[0, 3]].tolist()


def test_a_clone_of_openpcdet_imports_without_its_build(clone, monkeypatch):  # noqa: F811
    monkeypatch.delattr(torch.jit, "script", raising=False)
    rotations = "pcdet.datasets.argo2.argo2_utils.so3"
    clone({"pcdet/__init__.py": "from .version import __version__"})
    clone({f"{rotations.replace('.', '/')}.py": "import torch\n@torch.jit.script\ndef twice(x): return 2 * x"})
    with tritonops.patch_extensions():
        assert importlib.import_module(rotations).twice(2) == 4
        assert importlib.import_module("pcdet").__version__ == "0+unbuilt"
    assert not hasattr(torch.jit, "script")


def test_bad_arguments_are_named():
    with module("roiaware_pool3d_cuda") as ext, pytest.raises(ValueError, match="grad_out must have shape"):
        ext.backward(integers(1, 2, 2, 2, 4), integers(1, 2, 2, 2, 3), torch.ones(1, 2, 2, 1, 3), torch.ones(5, 3), 0)
    with module("iou3d_nms_cuda") as ext, pytest.raises(ValueError, match="boxes_b must have shape"):
        ext.paired_boxes_overlap_bev_gpu(torch.ones(2, 7), torch.ones(3, 7), torch.ones(2, 1))
