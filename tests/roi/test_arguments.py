"""What the RoI operators share: the forms of their arguments, the limit on samples, and tracing their modules."""

import tracemalloc

import numpy as np
import pytest
import torch
import torchvision

import tritonops
from tests.support.gradients import with_gradient
from tests.support.routes import compiled_only, reference
from tritonops._cases.roi.inputs import feature_map, ramp, seeded_rois
from tritonops.diagnostics.agreement import assert_same
from tritonops.ops._rois import MAX_SAMPLES

every_function = pytest.mark.parametrize("name", ["roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool"])
every_module = pytest.mark.parametrize(
    ("name", "options"),
    [("RoIAlign", (2, 0.5, 2)), ("RoIPool", (2, 0.5)), ("PSRoIAlign", (2, 0.5, 2)), ("PSRoIPool", (2, 0.5))],
)


@every_function
@pytest.mark.parametrize(
    ("size", "pair"), [(np.array([2, 3]), (2, 3)), (torch.tensor([2, 3]), (2, 3)), (torch.tensor(2), (2, 2))], ids=str
)
def test_output_size_as_an_array_or_tensor(name, size, pair):
    args = feature_map(2, 12, 6, 7), seeded_rois(3, 2, 6, 7)
    assert_same(getattr(tritonops, name)(*args, size), getattr(torchvision.ops, name)(*args, pair))


@every_function
def test_box_list_may_be_shorter_than_the_batch_but_not_longer(name):
    features, box = torch.cat([ramp(), -ramp()]), torch.tensor([[0.0, 0, 2, 2]])
    assert_same(getattr(tritonops, name)(features, [box], 1), getattr(torchvision.ops, name)(features, [box], 1))
    with pytest.raises(ValueError, match=r"^boxes .* got 3 for a batch of 2"):
        getattr(tritonops, name)(features, [box] * 3, 1)


def test_flags_as_numpy_bools():
    rois, trans = torch.tensor([[0.0, 0, 0, 2, 2]]), torch.full((1, 2, 1, 1), 0.5)
    flags = np.False_, np.True_
    assert [tritonops.roi_align(ramp(), rois, 1, 1.0, 2, flag).item() for flag in flags] == [5, 2.5]
    args = ramp(), rois, trans, 1.0, 1, 1, 1, 0, 1, 1.0
    assert [tritonops.deformable_psroi_pooling(*args, flag).item() for flag in flags] == [5, 0]


def deformable(data, rois, size, scale, samples):
    return tritonops.deformable_psroi_pooling(data, rois, None, scale, data.shape[1], 1, size, 0, samples, 0.0, True)


@compiled_only
@pytest.mark.parametrize(
    ("pool", "position"),
    [(tritonops.roi_align, 1.5), (tritonops.ps_roi_align, 1), (deformable, 1.5 - 1 / MAX_SAMPLES)],
    ids=["roi_align", "ps_roi_align", "deformable"],
)
def test_most_samples_allowed(route, pool, position):
    """On the ramp, the mean is 5 times the samples' mean position."""
    args = pool, ramp().double(), torch.tensor([[0.0, 1, 1, 2, 2]]), 1, 1.0, MAX_SAMPLES
    out, gradient = route(with_gradient, *args, upstream=torch.ones(1, 1, 1, 1))
    assert (out.item(), gradient.sum().item()) == pytest.approx((5 * position, 1))


@pytest.mark.parametrize("pool", [tritonops.roi_align, tritonops.ps_roi_align, deformable], ids=lambda f: f.__name__)
def test_reference_memory_at_the_most_samples(pool):
    args = pool, feature_map(1, 81, 8, 8), seeded_rois(4, 1, 8, 8), 1, 1.0, MAX_SAMPLES
    tracemalloc.start()
    try:
        reference(with_gradient, *args)
        assert tracemalloc.get_traced_memory()[1] < 64 * 2**20
    finally:
        tracemalloc.stop()


@every_module
@pytest.mark.parametrize("tracer", ["fx", "compile"])
def test_modules_are_traced(name, options, tracer):
    torch.compiler.reset()
    module = getattr(tritonops, name)(*options)
    if tracer == "fx":
        traced = torch.fx.symbolic_trace(module)
    else:
        traced = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    args = feature_map(2, 4, 9, 10), seeded_rois(3, 2, 8, 9)
    assert_same(with_gradient(traced, *args), with_gradient(getattr(torchvision.ops, name)(*options), *args))
