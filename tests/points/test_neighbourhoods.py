"""Farthest sampling, ball query and nearest points: by hand, and against definitions in torch."""

import functools
import tracemalloc

import pytest
import torch
from torch import inf, nan

from tests.support.routes import compiled_only, reference
from tritonops._cases.inputs import spoiled
from tritonops._cases.points.clouds import counts, lattice, room
from tritonops.compat import mmcv
from tritonops.patches.mmcv import _mmdet3d
from tritonops.patches.mmcv._habits import as_known_caller


def line(*xs):
    return torch.tensor([[[x, 0.0, 0.0] for x in xs]])


def squared(centres, points):
    x, y, z = (centres[..., None, :] - points[..., None, :, :]).unbind(-1)
    return x * x + y * y + z * z


def farthest_by_definition(cloud, samples):
    chosen = [0]
    while len(chosen) < samples:
        gaps = squared(cloud[chosen], cloud).amin(0)
        gaps[chosen] = -1
        chosen.append(int((gaps == gaps.max()).nonzero()[0]))
    return chosen


def balls_by_definition(inner, outer, samples, cloud, centres):
    inner, outer = torch.tensor([inner, outer]).square()
    rows = (((d == 0) | (d >= inner) & (d < outer)).nonzero()[:, 0].tolist() for d in squared(centres, cloud))
    return [(row + (row[:1] or [0]) * samples)[:samples] for row in rows]


@pytest.mark.parametrize(
    ("xs", "expected"),
    [
        ([0, 0, 4, 4, 2], [0, 2, 4, 1, 3]),
        ([1, 0.01, 0.9], [0, 1]),
        ([nan, 1, inf, 1, 5], [1, 4, 3, 0, 2, 0, 0]),
        ([0, 2e5, 3e5], [0, 2, 1]),  # MMCV's distances stop at 1e5
    ],
)
def test_farthest_by_hand(route, xs, expected):
    points = line(*xs)
    assert route(mmcv.furthest_point_sample, points, len(expected)).tolist() == [expected]
    assert route(mmcv.furthest_point_sample_with_dist, squared(points, points), len(expected)).tolist() == [expected]


def test_distances_are_read_by_rows(route):
    distances = torch.tensor([[[0, -1, 0, 5], [9, 0, 0, 0], [1, 0, 0, 0], [2, 7, nan, 0]]])
    assert route(mmcv.furthest_point_sample_with_dist, distances, 4).tolist() == [[0, 3, 1, 2]]


@pytest.mark.parametrize("count", [1024, 1025, 4097, 8193])
def test_farthest_around_the_blocks(route, count):
    clouds = torch.stack([lattice(count, cells=20), torch.ones(count, 3)])
    clouds[:, -1] = 50
    assert route(mmcv.furthest_point_sample, clouds, 5).tolist() == [farthest_by_definition(c, 5) for c in clouds]


@compiled_only
def test_every_point_is_sampled_once(kernel):
    cloud = lattice(1, 4200, cells=12)
    order = kernel(mmcv.furthest_point_sample, cloud, 4200)
    assert order.sort().values.tolist() == [list(range(4200))]
    assert torch.equal(order, reference(mmcv.furthest_point_sample, cloud, 4200))
    assert torch.equal(kernel(mmcv.furthest_point_sample_with_dist, squared(cloud, cloud), 4200), order)


def test_balls_by_hand(route):
    points, centres = line(9, 2, nan, 1, 0, 0.5, inf), line(0, 50, nan, inf)
    empty = [[0] * 4] * 3
    assert route(mmcv.ball_query, 0, 2, 4, points, centres).tolist() == [[[3, 4, 5, 3], *empty]]
    assert route(mmcv.ball_query, 1, 2, 4, points, centres).tolist() == [[[3, 4, 3, 3], *empty]]
    assert route(mmcv.ball_query, 0, inf, 6, points, centres[:, :1]).tolist() == [[[0, 1, 3, 4, 5, 0]]]


def test_a_ball_whose_squared_radius_underflows_holds_its_centre(route):
    assert route(mmcv.ball_query, 0, 1e-30, 3, line(1, 0, 2, 0), line(0)).tolist() == [[[1, 3, 1]]]


def test_stacked_balls_by_hand(route):
    points, centres = line(0, 1, 7, 0, 1)[0], line(0, 7, 0, 0, 7, 0)[0]
    balls = route(mmcv.ball_query, 0, 2, 3, points, centres, counts(2, 0, 3), counts(2, 1, 2))
    assert balls.tolist() == [[0, 1, 0], [-1, 0, 0], [-1, 0, 0], [1, 2, 1], [0, 0, 0], [-1, 0, 0]]


@pytest.mark.parametrize(("count", "radius", "samples"), [(33, 3.0, 17), (513, 0.6, 4), (1100, 9.0, 40)])
def test_balls_around_the_blocks(route, count, radius, samples):
    points = room(1, count)
    centres = points[:, -33:]
    expected = balls_by_definition(0.0, radius, samples, points[0], centres[0])
    assert route(mmcv.ball_query, 0, radius, samples, points, centres).tolist() == [expected]


def test_nearest_by_hand(route):
    points, centres = line(3, nan, -1, 1, inf, 3), line(0, 3, nan)
    assert route(mmcv.knn, 5, points, centres).mT.tolist() == [[[2, 3, 0, 5, 0], [0, 5, 3, 2, 0], [0] * 5]]
    distances, indices = route(mmcv.three_nn, centres, points)
    assert indices.tolist() == [[[2, 3, 0], [0, 5, 3], [0, 0, 0]]]
    assert distances.tolist() == [[[1, 1, 3], [0, 0, 2], [inf] * 3]]


@pytest.mark.parametrize(("count", "k"), [(257, 1), (520, 32), pytest.param(600, 99, marks=compiled_only)])
def test_nearest_around_the_blocks(route, count, k):
    points, centres = lattice(1, count), lattice(1, 3, seed=1) + 0.5
    points[0, -1] = centres[0, 0]
    expected = squared(centres, points).argsort(stable=True)[..., :k].mT
    assert route(mmcv.knn, k, points, centres).tolist() == expected.tolist()


def test_only_known_callers_get_wide_points_read_as_mmcv_does():
    points = room(2, 5)
    wide = torch.cat([points, room(2, 5) + 9]).view(2, 5, 6).mT.contiguous().mT
    knn, three_nn = (functools.partial(as_known_caller, function) for function in (_mmdet3d.knn, _mmdet3d.three_nn))
    for centres in None, wide, points:
        assert torch.equal(knn(2, wide, centres), mmcv.knn(2, points))
    assert torch.equal(knn(2, points.mT, None, True), mmcv.knn(2, points))
    assert all(map(torch.equal, three_nn(wide, wide), mmcv.three_nn(points, points)))
    for other_caller in mmcv.knn, _mmdet3d.knn:
        with pytest.raises(ValueError, match="xyz must have shape"):
            other_caller(2, wide)
    with pytest.raises(ValueError, match="source must have shape"):
        three_nn(wide, wide[..., :2])


def test_an_empty_cloud_gives_indices_that_read_zeros(route):
    points, centres = room(1, 0), room(1, 2)
    samples = route(mmcv.furthest_point_sample, points, 2, launches=False)
    balls = route(mmcv.ball_query, 0, 1, 3, points, centres, launches=False)
    indices = torch.cat([samples[..., None], balls, route(mmcv.knn, 2, points, centres).mT], 2)
    assert indices.unique().tolist() == [-1]
    assert torch.equal(route(mmcv.grouping_operation, points.mT, indices), torch.zeros(1, 3, 2, 6))


@compiled_only
def test_a_room_at_votenets_size(kernel):
    points = spoiled(room(1, 20000), 0.001)
    centres = points[:, kernel(mmcv.furthest_point_sample, points, 256)[0]]
    assert centres.isfinite().all()
    assert torch.equal(centres, points[:, reference(mmcv.furthest_point_sample, points, 256)[0]])
    expected = balls_by_definition(0.0, 0.4, 64, points[0], centres[0])
    assert kernel(mmcv.ball_query, 0, 0.4, 64, points, centres).tolist() == [expected]
    assert torch.equal(kernel(mmcv.knn, 16, points, centres), reference(mmcv.knn, 16, points, centres))


def test_the_reference_holds_no_matrix_of_all_pairs():
    points = room(1, 3000)
    tracemalloc.start()
    try:
        reference(mmcv.ball_query, 0, 0.2, 8, points, points)
        reference(mmcv.knn, 8, points)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3000 * 3000
