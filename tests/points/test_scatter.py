"""Reductions over voxels against a loop over the voxels, and values worked out by hand."""

import pytest
import torch

from tests.support.routes import compiled_only, operators_run
from tritonops._cases.evaluation import seeded_upstream
from tritonops._cases.points.scatter import scattered
from tritonops.compat import mmcv
from tritonops.diagnostics.agreement import assert_same
from tritonops.ops.scatter import scatter_points

reductions = pytest.mark.parametrize("reduce_type", ["max", "sum", "mean"])


def by_loop(feats, coors, reduce_type):
    members = {}
    for point, cell in enumerate(coors.tolist()):
        if min(cell) >= 0:
            members.setdefault(tuple(cell), []).append(point)
    cells, owners, rows = sorted(members), torch.full([len(coors)], -1, dtype=torch.int32), []
    for voxel, cell in enumerate(cells):
        owners[members[cell]] = voxel
        row = getattr(feats[members[cell]].double(), reduce_type)(0)
        rows.append(row.values if reduce_type == "max" else row)
    return torch.stack(rows).to(feats.dtype), coors.new_tensor(cells), owners


def both_passes(function, feats, coors, reduce_type):
    feats = feats.detach().requires_grad_()
    results = function(feats, coors, reduce_type)
    return *results, torch.autograd.grad(results[0], feats, seeded_upstream(results[0]))[0]


def check(route, *call):
    assert_same(route(both_passes, scatter_points, *call), both_passes(by_loop, *call))


def in_runs(*lengths):
    """Voxels of these sizes, shuffled, with many equal features. The first is the points without a voxel."""
    call = scattered(sum(lengths), 3, (1,), "max")
    voxel = torch.arange(-1, len(lengths) - 1).repeat_interleave(torch.tensor(lengths))
    return call["feats"].round(), voxel[call["feats"][:, 0].argsort(), None].int()


@pytest.mark.parametrize(("reduce_type", "expected"), [("max", [8, 2, 5]), ("sum", [8, 2, 6]), ("mean", [8, 2, 3])])
def test_by_hand(route, reduce_type, expected):
    coors = torch.tensor([[1, 0, 0], [0, 2, 0], [3, -1, 3], [0, 1, 9], [1, 0, 0]], dtype=torch.int32)
    feats, cells, owners = route(scatter_points, torch.tensor([[1.0], [2], [4], [8], [5]]), coors, reduce_type)
    assert (feats[:, 0].tolist(), owners.tolist()) == (expected, [2, 1, -1, 0, 2])
    assert cells.tolist() == [[0, 1, 9], [0, 2, 0], [1, 0, 0]]


def test_the_first_maximum_gets_the_gradient_and_nan_never_wins(route):
    nan, low = torch.nan, -torch.inf
    feats = torch.tensor([[1, nan, nan, nan], [3, 2, nan, low], [3, nan, nan, low]])
    maxima, _, gradient = route(both_passes, mmcv.dynamic_scatter, feats, torch.zeros(3, 3, dtype=torch.int32), "max")
    assert maxima.tolist() == [[3, 2, low, low]]
    assert_same(gradient, torch.tensor([[0, 0, 0, 0], [1, 1, 0, 1], [0, 0, 0, 0]]) * seeded_upstream(maxima))


@pytest.mark.parametrize(
    ("reduce_type", "lengths"),
    [
        ("max", (0, 32)),
        ("max", (0, 33)),
        ("sum", (32, 32, 1, 30, 1, 65)),
        ("mean", (40, 1, 2, 100, 3, 1)),
        ("max", (3, 1, 500, 2, 7, 1, 40)),
        ("mean", (0, 5, 1000, *[1] * 40)),
    ],
)
def test_voxels_across_chunks(route, reduce_type, lengths):
    check(route, *in_runs(*lengths), reduce_type)


@pytest.mark.parametrize(
    ("dtype", "values"),
    [(torch.int32, [0, 2**21 - 1]), (torch.int32, [1, 2**21]), (torch.int64, [0, 2**32, 2**63 - 1, -(2**63)])],
    ids=["the widest that fit", "too wide", "int64"],
)
def test_wide_coordinates(route, dtype, values):
    coors = torch.cartesian_prod(*[torch.tensor(values, dtype=dtype)] * 3).flip(0)[-28:].repeat(2, 1)
    check(route, scattered(len(coors), 3, (1,), "max")["feats"], coors, "max")


@compiled_only
@reductions
def test_a_crowd_among_small_voxels(route, reduce_type, monkeypatch):
    feats, coors = in_runs(1000, *range(1, 100), 150_000, 2, 5000)
    call = (feats + 0.1).abs(), coors, reduce_type
    check(route, *call)
    first = route(both_passes, scatter_points, *call)
    monkeypatch.setenv("PTXSIM_REVERSE", "1")
    assert all(map(torch.equal, first, route(both_passes, scatter_points, *call)))


@pytest.mark.parametrize("average", [True, False])
def test_the_module_takes_a_batch_in_one_call(route, average):
    feats, coors, reduce_type = scattered(30, 3, (3, 1, 2, 2), "mean" if average else "max").values()
    layer = mmcv.DynamicScatter([1, 1, 1], [0, 0, 0, 2, 2, 1], average)
    with operators_run() as ran:
        voxels, cells = route(layer, feats, coors)
    assert ran == {"scatter_points": 1}
    clouds = [by_loop(feats[coors[:, 0] == cloud], coors[coors[:, 0] == cloud], reduce_type) for cloud in range(3)]
    assert_same((voxels, cells), tuple(torch.cat([cloud[part] for cloud in clouds]) for part in (0, 1)))


@pytest.mark.parametrize(("dtype", "large"), [(torch.float32, 3e38), (torch.float64, 1.7e308)])
def test_sums_that_overflow_only_on_the_way(route, dtype, large):
    tiny = torch.finfo(dtype).tiny
    feats = torch.tensor([[large, tiny, torch.inf]], dtype=dtype).repeat(66, 1)
    coors = torch.tensor([[0]] * 2 + [[1]] * 64).int()  # the second voxel spans three chunks
    means = route(mmcv.dynamic_scatter, feats, coors, "mean")[0]
    torch.testing.assert_close(means, feats[:2], rtol=1e-5, atol=0)
    feats[2:4] *= -1
    sums = route(mmcv.dynamic_scatter, feats[2:5, :1].repeat(1, 2), coors[2:5], "sum")[0]
    torch.testing.assert_close(sums, feats[2:3, :1].repeat(1, 2), rtol=1e-5, atol=0)
