"""Voxelisation against MMCV's recordings, a loop over the points, and values worked out by hand."""

import numpy as np
import pytest
import torch

from tests import golden
from tests.support.routes import compiled_only
from tritonops._cases.points.voxelization import FINE, PILLARS, SMALL, borders, lattice, scan
from tritonops.compat import mmcv

UNIT = [1, 1, 1], [0, 0, 0, 4, 1, 1]


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def by_loop(points, voxel_size, coors_range, max_points, max_voxels):
    size, low, high = torch.tensor([voxel_size, coors_range[:3], coors_range[3:]], dtype=torch.float32)
    grid, members = [int(cells + 0.5) for cells in ((high - low) / size).tolist()], {}
    for point, position in enumerate(((points[:, :3] - low) / size).tolist()):
        if all(0 <= along < cells for along, cells in zip(position, grid, strict=True)):
            members.setdefault(tuple(map(int, position[::-1])), []).append(point)
    kept = {cell: members[cell][:max_points] for cell in list(members)[:max_voxels]}
    voxels = points.new_zeros(len(kept), max_points, points.shape[1])
    for voxel, rows in zip(voxels, kept.values(), strict=True):
        voxel[: len(rows)] = points[rows]
    return voxels, torch.tensor(list(kept)).int().view(-1, 3), torch.tensor(list(map(len, kept.values()))).int()


def along_x(*xs):
    """The last column is the point's number."""
    return torch.tensor([[x, 0.5, 0.5, number] for number, x in enumerate(xs)])


@pytest.mark.parametrize("deterministic", [True, False])
def test_the_first_points_of_the_first_voxels(route, deterministic):
    voxels, coors, sizes = route(mmcv.voxelization, along_x(2.5, 0.5, 2.1, 2.9, 1.5, 0.1), *UNIT, 2, 2, deterministic)
    assert voxels[..., 3].tolist() == [[0, 2], [1, 5]]
    assert (coors.tolist(), sizes.tolist()) == ([[0, 0, 2], [0, 0, 0]], [2, 2])


@golden.cases("voxelization")
def test_recorded(route, case):
    points, (size, bounds, *limits), expected = case.inputs["points"], case.kwargs.values(), case.outputs
    result = route(mmcv.voxelization, points, size, bounds, *limits)
    assert_equal(result, (expected["voxels"], expected["coors"], expected["num_points_per_voxel"]))
    assert_equal(route(mmcv.voxelization, points, size, bounds, -1), expected["dynamic_coors"])
    assert_equal(mmcv.Voxelization(size, bounds, *limits).grid_size, expected["grid_size"])


@pytest.mark.parametrize(
    ("count", "max_points", "max_voxels"), [(2, 1, 1), (255, 3, 5), (256, 1, 99), (257, 300, 2), (30, 2, 0)]
)
def test_sizes_around_a_block(route, count, max_points, max_voxels):
    call = lattice(count + 3, 9)[3:], *SMALL, max_points, max_voxels
    assert_equal(route(mmcv.voxelization, *call), by_loop(*call))


def test_cells_whose_numbers_differ_only_past_32_bits(route):
    points = torch.tensor([[0.0, 0, 0], [0, 0, 1], [65535, 65535, 65535], [0, 0, 0]])
    _, coors, sizes = route(mmcv.voxelization, points, [1, 1, 1], [0, 0, 0, 2**16, 2**16, 2**16], 2)
    assert (coors.tolist(), sizes.tolist()) == ([[0, 0, 0], [1, 0, 0], [65535] * 3], [2, 1, 1])


def test_only_a_position_must_be_finite(route):
    points = along_x(torch.nan, torch.inf, -torch.inf, 3e38, -1e-45, 4, -0.0, 0.5, 0.5)
    points[6, 3], points[7, 1], points[8, 2] = torch.nan, torch.nan, torch.inf
    assert route(mmcv.voxelization, points, *UNIT, -1).tolist() == [[-1] * 3] * 6 + [[0] * 3] + [[-1] * 3] * 2
    assert_equal(route(mmcv.voxelization, points, *UNIT, 1)[0], points[None, 6:7])


def test_integer_points(route):
    call = (8 * lattice(40)).to(torch.int16), [8, 4, 16], [0, -4, -16, 24, 4, 16], 2, 9
    assert_equal(route(mmcv.voxelization, *call), by_loop(*call))


@compiled_only
@pytest.mark.parametrize(
    "call",
    [
        lambda: (scan(120_000), *PILLARS, 32, 16_000),
        lambda: (borders(20_000, FINE).repeat(2, 1), *FINE, 3, 10_000),
        lambda: (along_x(*[1.5] * 70_000), *UNIT, 66_000, 5),
    ],
    ids=["a scan", "borders of a fine grid", "one voxel"],
)
def test_real_sizes(route, call):
    assert_equal(route(mmcv.voxelization, *call()), by_loop(*call()))


def test_there_is_no_gradient(route):
    with route.active():
        voxels = mmcv.voxelization(lattice(9).to(route.device).requires_grad_(), *SMALL, 2)[0]
    with pytest.raises(NotImplementedError, match="no gradient"):
        voxels.sum().backward()


@pytest.mark.parametrize("pair", [(1, 3), [1, 3], np.array([1, 3])])
def test_the_module_has_a_limit_for_each_mode(pair):
    layer, points = mmcv.Voxelization(np.float32(UNIT[0]), torch.tensor(UNIT[1]), 2, pair), along_x(0, 1, 2, 3)
    assert [len(layer.train(training)(points)[0]) for training in (True, False)] == [1, 3]
    assert layer.pcd_shape == [1, 1, 4]
    assert mmcv.Voxelization(*UNIT, -1, (-1, -1))(points)[:, 2].tolist() == [0, 1, 2, 3]


def test_the_module_names_its_own_arguments():
    with pytest.raises(ValueError, match="point_cloud_range"):
        mmcv.Voxelization([1, 1, 1], [0, 0, 4, 4], 2)
    with pytest.raises(ValueError, match="max_voxels"):
        mmcv.Voxelization(*UNIT, 2, (1, 2, 3))
