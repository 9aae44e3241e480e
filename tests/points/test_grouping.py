"""Reading features by index, and the gradients' sums: by hand, and against torch's indexing."""

import pytest
import torch
from torch import nan

from tests.support.routes import compiled_only
from tritonops._cases.evaluation import seeded_upstream
from tritonops._cases.inputs import generator
from tritonops._cases.points.clouds import counts
from tritonops._cases.points.grouping import interpolation, lookup
from tritonops.compat import mmcv
from tritonops.diagnostics.agreement import assert_same
from tritonops.diagnostics.launches import recorded_launches
from tritonops.kernels.common.tuning import overridden


def with_gradient(function, upstream=seeded_upstream):
    def call(features, *others):
        features = features.detach().requires_grad_()
        result = function(features, *others)
        return result.detach(), torch.autograd.grad(result, features, upstream(result))[0]

    return call


def grouped_by_torch(features, indices):
    return torch.stack([cloud[:, index] for cloud, index in zip(features, indices, strict=True)])


def interpolated_by_torch(features, indices, weight):
    return (grouped_by_torch(features, indices) * weight[:, None]).sum(3)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_indices_outside_the_cloud(route, dtype):
    limits = torch.iinfo(dtype)
    features = torch.tensor([[[1.0, 2, 3]], [[4, 5, 6]]])
    indices = torch.tensor([[2, 3, 2, limits.max // 2 + 1], [-1, 0, limits.min, limits.max]], dtype=dtype)
    expected = torch.tensor([[[3, nan, 3, nan]], [[0, 4, 0, nan]]]), torch.tensor([[[0.0, 0, 2]], [[1, 0, 0]]])
    assert_same(route(with_gradient(mmcv.gather_points, torch.ones_like), features, indices), expected)


def test_stacked_by_hand(route):
    features, indices = torch.tensor([[1.0], [2], [3], [4], [5]]), torch.tensor([[1, 2], [0, -1], [2, 2], [0, 0]]).int()
    call = with_gradient(mmcv.grouping_operation, torch.ones_like)
    expected = torch.tensor([[[2.0, 0]], [[3, 0]], [[5, 5]], [[0, 0]]]), torch.tensor([[0.0], [1], [1], [0], [2]])
    assert_same(route(call, features, indices, counts(2, 0, 3), counts(1, 0, 2)), expected)


def test_an_index_past_a_stacked_cloud_reads_zero(route):
    features, ones = torch.tensor([[5.0], [7]]), counts(1, 1)
    assert not route(mmcv.grouping_operation, features, torch.tensor([[1], [1]]).int(), ones, ones).any()


def test_the_ball_of_an_empty_cloud_groups_to_zeros(route):
    def call(points, centres, *stack):
        return mmcv.grouping_operation(points, mmcv.ball_query(0, 1, 2, points, centres, *stack), *stack)

    grouped = route(call, torch.ones(1, 3), torch.ones(2, 3), counts(0, 1), counts(1, 1))
    assert_same(grouped, torch.stack([torch.zeros(3, 2), torch.ones(3, 2)]))


@pytest.mark.parametrize(("shape", "results"), [((2, 9, 17), (27, 10)), ((1, 33, 3), (11, 9))])
def test_grouping_equals_indexing(route, shape, results):
    features, indices = lookup(shape, *results).values()
    expected = with_gradient(grouped_by_torch)(features, indices)
    assert_same(route(with_gradient(mmcv.grouping_operation), features, indices), expected)


def test_interpolation_equals_indexing(route):
    arguments = interpolation((2, 3, 4), 45).values()
    expected = with_gradient(interpolated_by_torch)(*arguments)
    assert_same(route(with_gradient(mmcv.three_interpolate), *arguments), expected)


def test_a_result_can_be_changed_in_place():
    """As MMDetection3D does."""
    features, indices = lookup((1, 2, 3), 4, 2).values()
    doubled = with_gradient(lambda *arguments: mmcv.grouping_operation(*arguments).mul_(2))(features, indices)
    assert_same(doubled, with_gradient(lambda *arguments: 2 * grouped_by_torch(*arguments))(features, indices))


@compiled_only
def test_a_crowds_gradient_is_accurate_and_repeats(route, monkeypatch):
    features, indices = lookup((1, 3, 50), 4096, 64).values()
    indices[:, 100:] = 7
    indices[:, 60:100] = 8
    upstream = torch.rand(1, 3, 4096, 64, generator=generator()) + 0.1
    call = with_gradient(mmcv.grouping_operation, upstream.to)
    gradient = route(call, features, indices)[1]
    exact = with_gradient(grouped_by_torch, upstream.to)(features.double(), indices)[1]
    torch.testing.assert_close(gradient.double(), exact, rtol=1e-6, atol=0)
    monkeypatch.setenv("PTXSIM_REVERSE", "1")
    assert torch.equal(route(call, features, indices)[1], gradient)


@pytest.mark.parametrize("counted_pairs", [0, 2**28])
def test_counted_and_sorted_indices_give_the_same_gradient(kernel, counted_pairs):
    """Each cloud has crowds, which are summed in pieces, and indices that read no point."""
    features, indices = lookup((3, 2, 3), 257, among=range(-1, 3)).values()
    padded = with_gradient(lambda own, index: grouped_by_torch(torch.nn.functional.pad(own, (0, 1)), index))
    with overridden(nms_counted_pairs=counted_pairs), recorded_launches() as seen:
        assert_same(kernel(with_gradient(mmcv.gather_points), features, indices), padded(features, indices))
    assert any("count_runs" in launch.kernel.name for launch in seen) == bool(counted_pairs)
