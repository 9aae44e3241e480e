"""The poolings of points in boxes: by hand, and against loops over boxes and points."""

import math
import tracemalloc
from collections import defaultdict

import pytest
import torch
from torch import inf, nan

import tritonops
from tests.points.test_grouping import with_gradient
from tests.support.routes import compiled_only, reference
from tritonops._cases.inputs import generator
from tritonops._cases.points.scenes import blocks, distinct_features, street
from tritonops.compat import mmcv
from tritonops.diagnostics.agreement import assert_same
from tritonops.ops.roiaware_pool import pooled_with_indices

CUBE = torch.tensor([[1.0, 1, 0, 2, 2, 2, 0]])


def members_by_definition(box, points):
    """Each point in the box, with its share of the way along each of the box's axes."""
    x, y, z, dx, dy, dz, yaw = box.tolist()
    for index, (px, py, pz) in enumerate(points.tolist()):
        along = (px - x) * math.cos(yaw) + (py - y) * math.sin(yaw)
        across = (py - y) * math.cos(yaw) - (px - x) * math.sin(yaw)
        if abs(along) < dx / 2 and abs(across) < dy / 2 and z <= pz <= z + dz:
            yield index, (along / dx + 0.5, across / dy + 0.5, (pz - z) / dz)


def cells_by_definition(rois, points, size, limit):
    cells = defaultdict(list)
    for number, box in enumerate(rois):
        for index, shares in members_by_definition(box, points):
            cell = (min(int(share * side), side - 1) for share, side in zip(shares, size, strict=True))
            cells[(number, *cell)].append(index)
    return {cell: members[: limit - 1] for cell, members in cells.items()}


def pooled_by_definition(features, rois, points, size, limit, mode):
    pooled = features.new_zeros(len(rois), *size, features.shape[1])
    for cell, members in cells_by_definition(rois, points, size, limit).items():
        pooled[cell] = features[members].max(0).values if mode == "max" else features[members].mean(0)
    return pooled


def pool(features, rois, points, *options):
    return tritonops.roiaware_pool3d(rois, points, features, *options)


def test_sampling_by_hand(route):
    points = torch.tensor([[[1.0, 1, 2], [2, 1, 1], [nan, 1, 1], [1, 1, 0], [1, 3, 1]]])
    turned = torch.tensor([[1, 2, 0.5, 4, 1, 1, math.pi / 2]])
    boxes, features = torch.cat([CUBE, CUBE + 9, turned])[None], torch.arange(5.0).view(1, 5, 1)
    pooled, empty = route(mmcv.RoIPointPool3d(3), points, features, boxes)
    assert pooled.tolist() == [[[[1, 1, 2, 0], [1, 1, 0, 3], [1, 1, 2, 0]], [[0] * 4] * 3, [[1, 3, 1, 4]] * 3]]
    assert empty.tolist() == [[0, 1, 0]]


@pytest.mark.parametrize(("scene", "count", "samples"), [(street, 2049, 130), (blocks, 4097, 1500)])
def test_samples_equal_brute_force(route, scene, count, samples):
    points, boxes = scene(count, 4)
    points[-1] = boxes[-1, :3] + 0.25
    pooled, _ = route(
        mmcv.RoIPointPool3d(samples), points[None], torch.arange(count).view(1, -1, 1).float(), boxes[None]
    )
    members = [[index for index, _ in members_by_definition(box, points)] for box in boxes]
    assert min(map(len, members)) < samples < max(map(len, members))
    assert pooled[0, ..., 3].tolist() == [(own * samples)[:samples] for own in members]
    assert torch.equal(pooled[0, ..., :3], points[pooled[0, ..., 3].long()])


def test_sampling_has_no_gradient():
    pooled, _ = tritonops.roipoint_pool3d(CUBE[None, :, :3], torch.ones(1, 1, 1, requires_grad=True), CUBE[None], 2)
    with pytest.raises(NotImplementedError, match="roipoint_pool3d"):
        pooled.sum().backward()


@pytest.mark.parametrize(
    ("mode", "pooled", "gradient"),
    [("max", [5, 0, 0, 3], [0, 1, 0, 0, 1, 0]), ("avg", [4, 0, 0, 3], [1 / 3, 1 / 3, 1 / 3, 0, 1, 0])],
)
def test_cells_by_hand(route, mode, pooled, gradient):
    """The fourth point finds its cell full, the fifth is on a border and on the top, and the last is on a side."""
    points = torch.tensor([*[[0.5, 1, 0]] * 4, [1, 1, 2], [2, 1, 1]])
    features = torch.tensor([[2.0], [5], [5], [9], [3], [7]])
    results = route(with_gradient(pool, torch.ones_like), features, CUBE, points, (2, 1, 2), 4, mode)
    assert_same(results, (torch.tensor(pooled).view(1, 2, 1, 2, 1).float(), torch.tensor(gradient)[:, None].float()))


def test_nan_and_minus_infinity_never_win(route):
    features = torch.tensor([[nan, nan, -inf], [-2, -inf, -inf], [nan, nan, inf]])
    pooled, gradient = route(with_gradient(pool, torch.ones_like), features, CUBE, torch.ones(3, 3), 1)
    assert (pooled.flatten().tolist(), gradient.tolist()) == ([-2, 0, inf], [[0, 0, 0], [1, 0, 0], [0, 0, 1]])


@pytest.mark.parametrize("mode", ["max", "avg"])
@pytest.mark.parametrize(
    ("scene", "count", "boxes", "size", "limit"),
    [
        (blocks, 400, 2, (1, 1, 2), 140),
        pytest.param(blocks, 9000, 2, (1, 2, 2), 700, marks=compiled_only),
        pytest.param(street, 2049, 33, (5, 3, 4), 6, marks=compiled_only),
        pytest.param(blocks, 40, 2200, (2, 1, 1), 128, marks=compiled_only),
    ],
)
def test_cells_equal_brute_force(route, mode, scene, count, boxes, size, limit):
    (points, rois), features = scene(count, boxes), (2 * distinct_features(count, 17)).round()  # with ties
    _, counts, _, _, members = route(pooled_with_indices, rois, points, features, size, limit, mode, 0.0, True)
    listed = {cell: members[cell][: counts[cell]].tolist() for cell in map(tuple, counts.nonzero().tolist())}
    assert listed == cells_by_definition(rois, points, size, limit)
    arguments = rois, points, size, limit, mode
    expected = with_gradient(pooled_by_definition)(features.double(), *arguments)
    assert_same(route(with_gradient(pool), features, *arguments), expected)


@compiled_only
def test_long_sums_are_accurate_and_repeat(route, monkeypatch):
    call, features = with_gradient(pool, lambda out: torch.full_like(out, 0.1)), torch.full((200_000, 1), 100.1)
    points = 0.5 + torch.rand(200_000, 3, generator=generator())
    pooled, _ = route(call, features, CUBE, points, (1, 8, 8), 2**20, "avg")
    torch.testing.assert_close(pooled[0, 0, 2:6, 2:6], features[:1].expand(4, 4, 1), rtol=3e-7, atol=0)
    results = route(call, features[:1], CUBE.expand(2000, 7), points[:1], 1, 2, "avg")
    torch.testing.assert_close(results[1], torch.tensor([[200.0]]), rtol=1e-6, atol=0)
    (points, rois), features = street(3000, 40), distinct_features(3000, 3)
    first = route(with_gradient(pool), features, rois, points, 3, 128, "avg")
    monkeypatch.setenv("PTXSIM_REVERSE", "1")
    assert all(map(torch.equal, route(with_gradient(pool), features, rois, points, 3, 128, "avg"), first))


def test_the_reference_holds_no_matrix_of_boxes_and_points():
    (points, rois), features = street(8000, 300), torch.ones(8000, 1)
    tracemalloc.start()
    try:
        reference(with_gradient(pool), features, rois, points, 2)
        reference(tritonops.roipoint_pool3d, points[None], features[None], rois[None], 4)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8000 * 300
