"""OpenPCDet's operators on stacked clouds: by hand, and against definitions in torch."""

import itertools

import pytest
import torch
from torch import inf

import tritonops
from tests.points.test_grouping import with_gradient
from tests.points.test_neighbourhoods import farthest_by_definition, line, squared
from tritonops._cases.points.clouds import counts, lattice
from tritonops._cases.points.grouping import stacked_interpolation
from tritonops._cases.points.voxel_query import query
from tritonops.diagnostics.agreement import assert_same


def starts(sizes):
    return list(itertools.accumulate(sizes[:-1], initial=0))


@pytest.mark.parametrize("spelling", [list, torch.tensor])
def test_farthest_by_hand(route, spelling):
    points = line(0, 1, 9, 5, 3, 4, 8)[0]
    chosen = route(tritonops.stack_farthest_point_sample, points, counts(3, 0, 2, 2), spelling([2, 1, 4, 0]))
    assert chosen.tolist() == [0, 2, -1, 3, 4, 3, 3]


@pytest.mark.parametrize("sizes", [(1023, 5, 1025, 7, 1024), (4097, 4, 4095)])
def test_farthest_around_the_blocks(route, sizes):
    points = lattice(sum(sizes), cells=20)
    points[torch.tensor(sizes).cumsum(0) - 1] = 50
    clouds = zip(starts(sizes), points.split(sizes), strict=True)
    expected = [first + index for first, cloud in clouds for index in farthest_by_definition(cloud, 4)]
    assert route(tritonops.stack_farthest_point_sample, points, counts(*sizes), 4).tolist() == expected


def test_nearest_by_hand(route):
    points, centres = line(0, 1, 2, 3, 0, 5)[0], line(3, 0, 4, 0)[0]
    distances, indices = route(tritonops.stack_three_nn, centres, counts(1, 1, 1), points, counts(4, 0, 2))
    assert indices.tolist() == [[3, 2, 1], [-1] * 3, [5, 4, 4], [-1] * 3]
    assert distances.tolist() == [[0, 1, 2], [inf] * 3, [1, 4, inf], [inf] * 3]


def test_nearest_stay_in_their_cloud(route):
    sizes, rows = (257, 3, 40, 300), (3, 2, 0, 5)
    points, centres = lattice(sum(sizes)), lattice(sum(rows), seed=1) + 0.5
    clouds = zip(starts(sizes), points.split(sizes), centres.split(rows), strict=True)
    expected = torch.cat([first + squared(own, cloud).argsort(stable=True)[:, :3] for first, cloud, own in clouds])
    assert (
        route(tritonops.stack_three_nn, centres, counts(*rows), points, counts(*sizes))[1].tolist() == expected.tolist()
    )


@pytest.mark.parametrize("channels", [33, 257])
def test_interpolation_equals_indexing(route, channels):
    arguments = stacked_interpolation((1, channels, 5), 17).values()
    expected = with_gradient(lambda features, idx, weight: (features[idx] * weight[..., None]).sum(1))(*arguments)
    assert_same(route(with_gradient(tritonops.stack_three_interpolate), *arguments), expected)


def voxel_balls_by_definition(max_range, radius, nsample, xyz, new_xyz, new_coords, point_indices):
    balls, reach = [], torch.tensor([0, *max_range])
    voxels = (point_indices >= 0).nonzero()  # in the order of a walk by z, y and x
    for centre, cell in zip(new_xyz, new_coords, strict=True):
        around = point_indices[tuple(voxels[((voxels - cell).abs() <= reach).all(1)].T)]
        near = around[squared(centre[None], xyz[around])[0] <= radius**2].tolist()
        balls.append((near + near[:1] * nsample if near else [-1] + [0] * nsample)[:nsample])
    return balls


@pytest.mark.parametrize(
    ("reach", "radius", "samples"), [((0, 1, 2), 1.0, 3), ((3, 4, 2), 3.0, 40), ((9, 9, 9), 9.0, 129)]
)
def test_voxel_query_equals_brute_force(route, reach, radius, samples):
    arguments = query((2, 6, 9, 7), 16, reach, radius, samples)
    expected = voxel_balls_by_definition(**arguments)
    assert 0 < [ball[0] for ball in expected].count(-1) < 12
    assert route(tritonops.voxel_query, **arguments).tolist() == expected
