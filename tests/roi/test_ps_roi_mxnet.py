"""MXNet's two R-FCN heads against its recorded outputs, and the deformable one against its definition."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import golden
from tests.support.routes import compiled_only, reference
from tritonops import deformable_psroi_pooling, psroi_pooling
from tritonops._cases.roi.inputs import feature_map, ramp, seeded_rois
from tritonops.diagnostics.agreement import assert_same


def with_gradients(function, data, rois, trans=None, *, grad_output=None, **options):
    leaves = [tensor.detach().requires_grad_() for tensor in (data, trans) if tensor is not None]
    offsets = {} if function is psroi_pooling else {"trans": None if trans is None else leaves[1]}
    out = function(leaves[0], rois, **offsets, **options)
    upstream = feature_map(*out.shape, seed=3).to(out) if grad_output is None else grad_output
    return out.detach(), *torch.autograd.grad(out, leaves, upstream)


def has_many_bins(case):
    return case.outputs["output"][:, 0].numel() > 50


def assert_matches_file(route, function, case):
    names = [name for name in ("output", "grad_data", "grad_trans") if name in case.outputs]
    results = route(with_gradients, function, **case.inputs, **case.kwargs)
    torch.testing.assert_close(dict(zip(names, results, strict=True)), case.outputs, rtol=1e-5, atol=1e-4)


@golden.cases("psroi_pooling", slow=has_many_bins)
def test_psroi_pooling_equals_mxnet(route, case):
    assert_matches_file(route, psroi_pooling, case)


@golden.cases("deformable_psroi_pooling", slow=has_many_bins)
def test_deformable_psroi_pooling_equals_mxnet(route, case):
    assert_matches_file(route, deformable_psroi_pooling, case)


def by_definition(data, rois, trans, spatial_scale, output_dim, group_size, pooled_size, part_size, **sampling):
    """One sample at a time, differentiated by autograd."""
    samples, (height, width) = sampling["sample_per_part"], data.shape[2:]
    nothing = 0 * (data.sum() + trans.sum())

    def positions(low, high, index, offset, size):
        low, high = (math.copysign(math.floor(abs(edge) + 0.5), edge) for edge in (low, high))
        start, length = low * spatial_scale - 0.5, max((high + 1 - low) * spatial_scale, 0.1)
        corner = start + length * (index / pooled_size + offset * sampling["trans_std"])
        every = [corner + step * length / pooled_size / samples for step in range(samples)]
        return [position.clamp(0, size - 1) for position in every if -0.5 <= position <= size - 0.5]

    def between(line, position):
        below, above = math.floor(position.item()), math.ceil(position.item())
        return line[below] + (position - below) * (line[above] - line[below])

    outputs = []
    for r, c, i, j in itertools.product(range(len(rois)), range(output_dim), range(pooled_size), range(pooled_size)):
        image, x1, y1, x2, y2 = rois[r].tolist()
        group = (c * group_size + i * group_size // pooled_size) * group_size + j * group_size // pooled_size
        k = c // (output_dim // (trans.shape[1] // 2))
        dx, dy = trans[r, 2 * k : 2 * k + 2, i * part_size // pooled_size, j * part_size // pooled_size]
        points = itertools.product(positions(y1, y2, i, dy, height), positions(x1, x2, j, dx, width))
        values = [between(between(data[int(image), group], y), x) for y, x in points]
        outputs.append(sum(values, nothing) / max(len(values), 1))
    return torch.stack(outputs).view(len(rois), output_dim, pooled_size, pooled_size)


@compiled_only
def test_deformable_psroi_pooling_equals_the_definition(route):
    small = st.integers(1, 3)

    @settings(max_examples=25)
    @given(small, small, small, small, st.integers(1, 2), st.integers(1, 2), st.integers(0, 1000))
    def check(bins, groups, parts, samples, classes, class_depth, seed):
        data = feature_map(2, classes * class_depth * groups**2, 5, 6, seed=seed).double()
        trans = feature_map(2, 2 * classes, parts, parts, seed=seed + 1).double()
        tensors = data, seeded_rois(2, 2, 18, 20, seed).double(), trans
        options = {"spatial_scale": 0.3, "output_dim": classes * class_depth, "group_size": groups, "trans_std": 0.3}
        options |= {"pooled_size": bins, "part_size": parts, "sample_per_part": samples}
        expected = with_gradients(by_definition, *tensors, **options)
        assert_same(route(with_gradients, deformable_psroi_pooling, *tensors, **options), expected)

    check()


ONE_CHANNEL = {"spatial_scale": 1.0, "output_dim": 1, "group_size": 1, "trans_std": 1.0}


def test_deformable_psroi_pooling_finds_parts_in_integers(route):
    """MXNet gives bin 13 of 22 the offset of part 12, as 13 / 22 * 22 is below 13 in float32."""
    trans, rois = torch.zeros(1, 2, 22, 22), torch.tensor([[0.0, 1, 1, 2, 2]])
    trans[0, 0, 13, 13] = 100
    out = route(deformable_psroi_pooling, ramp() + 1, rois, trans, pooled_size=22, **ONE_CHANNEL)
    assert (out[0, 0] == 0).nonzero().tolist() == [[13, 13]]


@pytest.mark.parametrize("offset", [math.nan, math.inf])
def test_deformable_psroi_pooling_shows_a_non_finite_offset_in_its_bin_alone(route, offset):
    trans, rois = torch.full((1, 2, 2, 2), 0.1), torch.tensor([[0.0, 1, 1, 2, 2]])
    upstream = torch.tensor([0.0, 1, 1, 1]).view(1, 1, 2, 2)
    call = deformable_psroi_pooling, ramp(), rois, trans
    out, *gradients = reference(with_gradients, *call, grad_output=upstream, pooled_size=2, **ONE_CHANNEL)
    trans[0, 1, 0, 0], upstream[0, 0, 0, 0], out[0, 0, 0, 0] = offset, math.nan, math.nan
    assert_same(route(with_gradients, *call, grad_output=upstream, pooled_size=2, **ONE_CHANNEL), (out, *gradients))


@compiled_only
@pytest.mark.parametrize(("depth", "groups", "classes"), [(21, 7, 1), (21, 7, 21), (70, 1, 2)])
def test_deformable_psroi_pooling_at_real_sizes(kernel, depth, groups, classes, monkeypatch):
    tensors = feature_map(2, depth * groups**2, 38, 63), seeded_rois(50, 2, 600, 1000)
    call = deformable_psroi_pooling, *tensors, feature_map(50, 2 * classes, 7, 7)
    options = {"spatial_scale": 1 / 16, "output_dim": depth, "group_size": groups, "pooled_size": 7}
    options |= {"sample_per_part": 4, "trans_std": 0.1}
    result = kernel(with_gradients, *call, **options)
    assert_same(result, reference(with_gradients, *call, **options))
    monkeypatch.setenv("PTXSIM_REVERSE", "1")
    torch.testing.assert_close(kernel(with_gradients, *call, **options), result, rtol=0, atol=0)


def test_offsets_carry_the_gradient_to_tiles_that_the_roi_misses(kernel):
    trans = torch.tensor([[[[4.1, 0.1], [0.1, 0.1]], [[0.1, 0.1], [0.1, -3.1]]]])
    call = deformable_psroi_pooling, feature_map(1, 1, 24, 24), torch.tensor([[0.0, 2, 18, 5, 21]]), trans
    result = kernel(with_gradients, *call, pooled_size=2, **ONE_CHANNEL)
    assert_same(result, reference(with_gradients, *call, pooled_size=2, **ONE_CHANNEL))
    assert result[1][0, 0, :, 16:].any()
    assert result[1][0, 0, :16].any()
