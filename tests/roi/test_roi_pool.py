"""The five pooling operators on the hard inputs, against torchvision, and at real sizes."""

import tracemalloc
from math import inf, nan
from unittest import mock

import pytest
import torch
import torchvision
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st

import tritonops
from tests.support import compiler, routes
from tests.support.gradients import with_gradient
from tests.support.routes import compiled_only, large_memory, reference
from tritonops import ps_roi_align, ps_roi_pool, roi_pool
from tritonops._cases.roi.inputs import feature_map, huge_rois, invalid_rois, padding_rois, ramp, seeded_rois
from tritonops._core.tensors import moved
from tritonops.diagnostics.agreement import assert_same
from tritonops.kernels.roi._bin_gather import Gather


def psroi_pooling(data, rois, size):
    return tritonops.psroi_pooling(data, rois, 1.0, data.shape[1] // size**2, size)


def deformable(data, rois, size):
    trans = torch.zeros(len(rois), 2, size, size, device=rois.device)
    return tritonops.deformable_psroi_pooling(data, rois, trans, 1.0, data.shape[1] // size**2, size, size, 0, 2, 0.1)


# What each makes of the RoIs [0, 0, 2, 2] and, on the transposed ramp, [0, 0, 3, 1], by hand.
BY_HAND = {
    roi_pool: (10, 13),  # the far corner
    ps_roi_pool: (2.5, 4),  # cells 0 and 1; then 0 to 2 across and 0 down
    ps_roi_align: (2.5, 4),  # the centre, less half a cell
    psroi_pooling: (5, 6.5),  # cells 0 to 2; then 0 to 3 across and 0 to 1 down
    deformable: (2.5, 3.25),  # samples at 0 and 1; then 0 and 1.5 across and 0 and 0.5 down
}
every_pool = pytest.mark.parametrize("pool", BY_HAND, ids=lambda pool: pool.__name__)


def rois_of(*rows):
    return torch.tensor(rows, dtype=torch.float32)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@every_pool
def test_padding_gives_zeros_and_faulty_rois_give_nan(route, pool):
    features = torch.cat([ramp() + 100, ramp(), ramp() + 200])[1:2]
    sound, padding, invalid = rois_of([0, 0, 0, 2, 2]), padding_rois(), invalid_rois(1)
    upstream = torch.tensor([1] + [nan] * (len(padding) + len(invalid))).view(-1, 1, 1, 1)
    out, gradient = route(with_gradient, pool, features, torch.cat([sound, padding, invalid]), 1, upstream=upstream)
    assert_same(out.flatten(), torch.tensor([BY_HAND[pool][0]] + [0] * len(padding) + [nan] * len(invalid)))
    assert_same(gradient, reference(with_gradient, pool, features, sound, 1, upstream=upstream[:1])[1])
    assert gradient.sum().item() == pytest.approx(1)


@pytest.mark.parametrize(
    ("pool", "expected"),
    [
        (roi_pool, [15, 15, 0, 0, 0, 11]),
        (ps_roi_pool, [5, 5, 0, 0, 0, 3]),
        (ps_roi_align, [0, 0, 0, 0, 0, 0]),  # nearly all samples are off the map, and count as 0
        (psroi_pooling, [7.5, 7.5, 0, 0, 0, 5.5]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_huge_rois_take_bounded_time(route, pool, expected):
    """The third ends at 3, but -1e9 plus its width is 0 in float32."""
    assert_same(route(pool, ramp(), huge_rois(), 1).flatten(), torch.tensor(expected, dtype=torch.float32))


def test_a_scale_that_overflows_gives_nan(route):
    assert route(roi_pool, ramp(), rois_of([0, 0, 0, 3e38, 2]), 1, 2.0).isnan().all()


@every_pool
@large_memory
def test_offsets_past_two_to_the_31(route, pool):
    features = torch.empty(3, 1, 32768, 32768, dtype=torch.float16, device=route.device)
    features[2, 0, :4, :4] = 7
    assert route(pool, features, rois_of([2, 0, 0, 2, 2]), 1).item() == 7


@every_pool
@large_memory
def test_one_plane_past_two_to_the_31(route, pool):
    features = torch.empty(1, 1, 65540, 32768, dtype=torch.float16, device=route.device)
    features[0, 0, -8:, :8] = 7
    assert route(pool, features, rois_of([0, 2, 65536, 4, 65538]), 1).item() == 7


@pytest.mark.parametrize(
    ("pool", "module"), [(roi_pool, "_bin_gather"), (ps_roi_align, "_ps_roi_backward")], ids=["max", "mean"]
)
@pytest.mark.parametrize("axis", range(4))
@large_memory
def test_gradient_offsets_past_two_to_the_31(kernel, pool, module, axis):
    """A gradient with one huge stride stands in for one that is too large to fill."""
    strides = [2**30 if dimension == axis else 3 ** (3 - dimension) for dimension in range(4)]
    sparse = torch.empty_strided((3, 3, 3, 3), strides, dtype=torch.float16, device=kernel.device)
    features, rois = torch.arange(81.0).half().view(3, 3, 3, 3), rois_of([2, 0, 0, 3, 3])
    with mock.patch(f"tritonops.kernels.roi.{module}.empty_features", return_value=sparse):
        kernel(lambda *args: with_gradient(*args)[0], pool, features, rois, 1)
    assert_same(sparse, reference(with_gradient, pool, features, rois, 1)[1])


@every_pool
@large_memory
def test_upstream_offsets_past_two_to_the_31(route, pool):
    rois = rois_of(*[[0, 0, 0, 2, 2]] * 3)
    upstream = torch.empty(3, 2**30, dtype=torch.float16, device=route.device)[:, :1, None, None]
    upstream[:, 0, 0, 0] = torch.tensor([1, 2, 4])
    gradient = route(with_gradient, pool, ramp().half(), rois, 1, upstream=upstream)[1]
    assert gradient.sum().item() == pytest.approx(7, rel=2e-3)


@every_pool
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])
def test_half_types(route, pool, dtype):
    out = route(pool, ramp().to(dtype), rois_of([0, 0, 0, 2, 2]), 1)
    assert out.dtype == dtype
    assert_same(out.flatten(), torch.tensor(BY_HAND[pool][:1], dtype=torch.float64))


@pytest.mark.parametrize("pool", [ps_roi_pool, ps_roi_align, psroi_pooling], ids=lambda pool: pool.__name__)
def test_half_types_sum_in_float32(route, pool):
    features = torch.full((1, 1, 41, 4), 2047, dtype=torch.float16)
    assert route(pool, features, rois_of([0, 0, 0, 2, 40]), 1).item() == 2047


@every_pool
def test_strides_are_followed(route, pool):
    assert route(pool, ramp().transpose(2, 3), rois_of([0, 0, 0, 3, 1]), 1).item() == pytest.approx(BY_HAND[pool][1])


@every_pool
def test_gradient_has_the_layout_of_the_map(route, pool):
    features = feature_map(1, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    assert route(with_gradient, pool, features, rois_of([0, 0, 0, 2, 2]), 1)[1].stride() == features.stride()


@every_pool
def test_no_rois(route, pool):
    out, gradient = route(with_gradient, pool, ramp().repeat(1, 4, 1, 1), torch.empty(0, 5), 2, launches=False)
    assert out.shape == (0, 4 if pool is roi_pool else 1, 2, 2)
    assert_equal(gradient, torch.zeros(1, 4, 4, 4))


@every_pool
def test_an_infinite_upstream_value_stays_in_its_bin(route, pool):
    arguments, ones = (pool, ramp(), rois_of([0, 0, 0, 2, 2]), 1), torch.ones(1, 1, 1, 1)
    expected = torch.where(reference(with_gradient, *arguments, upstream=ones)[1] > 0, inf, 0)
    assert_equal(route(with_gradient, *arguments, upstream=inf * ones)[1], expected)


@compiled_only
@every_pool
def test_gradient_of_many_copies_repeats(kernel, pool, monkeypatch):
    features = ramp() if pool is roi_pool else ramp().repeat(1, 4, 1, 1)
    arguments = pool, features, rois_of(*[[0, 0.3, 0.3, 2.9, 2.9]] * 512), 2
    upstream = torch.linspace(0.1, 1, 2048).view(512, 1, 2, 2)
    first = kernel(with_gradient, *arguments, upstream=upstream)[1]
    assert first.sum().item() == pytest.approx(1126.4, rel=1e-5)
    monkeypatch.setenv("PTXSIM_REVERSE", "1")
    assert_equal(kernel(with_gradient, *arguments, upstream=upstream)[1], first)


@pytest.mark.parametrize("name", ["roi_pool", "ps_roi_pool"])
def test_more_rois_than_a_block(route, name):
    """Most are padding, to spare the interpreter. Image 1 is named in the second block only."""
    rois = rois_of(*[[-1, 0, 0, 2, 2]] * 35)
    rois[[0, 31, 32, 34], 0] = torch.tensor([0.0, 0, 0, 1])
    features, real = feature_map(2, 1, 4, 4), rois[:, 0] >= 0
    upstream = feature_map(35, 1, 1, 1)
    out, gradient = route(with_gradient, getattr(tritonops, name), features, rois, 1, upstream=upstream)
    expected = with_gradient(getattr(torchvision.ops, name), features, rois[real], 1, upstream=upstream[real])
    assert_same((out[real], gradient), expected)


def test_maximum_passes_over_nan_and_prefers_the_first(route):
    planes = [[nan, 1, 2, nan, 2, 0], [0, 0, 3, 3, 0, 0], [nan] * 6, [-inf] * 6, [-0.0, 0, -1, -1, -1, -1]]
    arguments = torch.tensor(planes).view(1, 5, 2, 3), rois_of([0, 0, 0, 2, 1]), 1
    out, gradient = route(with_gradient, roi_pool, *arguments, upstream=torch.ones(1, 5, 1, 1))
    assert out.flatten().tolist() == [2, 3, -inf, -inf, 0]
    assert gradient.view(5, 6).nonzero().tolist() == [[0, 2], [1, 2], [4, 0]]


def test_corners_round_half_away_from_zero(route):
    rois = rois_of([0, 0, 0, 0.49999997, 0], [0, 0, 0, 0.5, 0], [0, 0, 0, 2.5, 0], [0, -2, 0, -0.5, 0])
    assert route(roi_pool, ramp() + 1, rois, 1).flatten().tolist() == [1, 2, 4, 0]


def test_ps_roi_pool_gradient_is_the_slope_at_the_far_edges(route):
    """torchvision's forward leaves out the last row and column, but its backward includes them."""
    arguments = ramp(), rois_of([0, 0, 0, 4, 4]), 1
    out, gradient = route(with_gradient, ps_roi_pool, *arguments, upstream=torch.full((1, 1, 1, 1), 9))
    assert_same(out, torchvision.ops.ps_roi_pool(*arguments))
    assert_same(gradient[0, 0], torch.nn.functional.pad(torch.ones(3, 3), (0, 1, 0, 1)))


def test_adaptive_sampling_of_empty_and_inverted_rois_gives_zero(route):
    rois = rois_of([0, 1, 1, 1, 1], [0, 3, 3, 0, 0], [0, 2, 0, 1.5, 3])
    out, gradient = route(with_gradient, ps_roi_align, ramp(), rois, 1)
    assert not out.any()
    assert not gradient.any()


def test_adaptive_samples_far_off_the_map_are_skipped_exactly(route):
    features, rois = 1e4 * (feature_map(1, 1, 3, 4).double() + 3), rois_of([0, -200.3, -90.1, 310.7, 45.2]).double()
    expected = with_gradient(torchvision.ops.ps_roi_align, features, rois, 1)
    assert_same(route(with_gradient, ps_roi_align, features, rois, 1), expected)


coordinate = st.one_of(st.integers(-6, 20).map(lambda k: k / 2), st.floats(-3, 10, width=32))
side = st.one_of(st.integers(1, 16).map(lambda k: k / 2), st.floats(0.125, 8, width=32))
roi = st.tuples(st.integers(0, 1), coordinate, coordinate, side, side).map(lambda r: (*r[:3], r[1] + r[3], r[2] + r[4]))


@pytest.mark.parametrize("name", ["roi_pool", "ps_roi_pool", "ps_roi_align"])
@compiled_only
def test_equals_torchvision_on_random_rois(route, name):
    @settings(max_examples=100)
    @given(
        st.lists(roi, min_size=1, max_size=3),
        st.tuples(st.integers(1, 3), st.integers(1, 3)),
        st.sampled_from([1.0, 0.5, 0.3]),
        st.integers(-1, 3),
    )
    def check(rows, size, scale, sampling_ratio):
        features = feature_map(2, size[0] * size[1], 6, 7).mul(2).round()
        arguments = features, rois_of(*rows), size, scale, *[sampling_ratio] * (name == "ps_roi_align")
        expected = with_gradient(getattr(torchvision.ops, name), *arguments)
        if name == "ps_roi_pool":  # its gradient is that of its forward pass on a map without the last row and column
            inner = with_gradient(torchvision.ops.ps_roi_pool, features[..., :-1, :-1], *arguments[1:])[1]
            expected = expected[0], torch.nn.functional.pad(inner, (0, 1, 0, 1))
        assert_same(route(with_gradient, getattr(tritonops, name), *arguments), expected)

    check()


@pytest.mark.parametrize(
    ("name", "options"), [("RoIPool", (2, 0.5)), ("PSRoIPool", (2, 0.5)), ("PSRoIAlign", ((2, 1), 0.5, 3))]
)
def test_modules_are_torchvision_s(name, options):
    ours, theirs = getattr(tritonops, name)(*options), getattr(torchvision.ops, name)(*options)
    features, rois = feature_map(2, 4, 6, 7), seeded_rois(5, 2, 12, 14)
    assert_same(reference(ours, features, rois=rois), theirs(features, rois))
    assert repr(ours) == repr(theirs)


def test_half_boxes_in_a_list_keep_their_image():
    boxes = [torch.empty(0, 4, dtype=torch.bfloat16)] * 257 + [torch.ones(1, 4, dtype=torch.bfloat16)]
    assert reference(roi_pool, torch.arange(258.0).view(-1, 1, 1, 1).expand(-1, 1, 2, 2), boxes, 1).item() == 257


@every_pool
def test_reference_memory_does_not_grow_with_the_rois(pool):
    def working_memory(count):
        features, rois = feature_map(1, 49, 12, 12), seeded_rois(count, 1, 12, 12)
        tracemalloc.start()
        try:
            out, _ = reference(with_gradient, pool, features, rois, 7)
            return tracemalloc.get_traced_memory()[1] - out.nbytes * (2 if pool is roi_pool else 1)
        finally:
            tracemalloc.stop()

    assert working_memory(5600) < 1.2 * working_memory(1400)


@pytest.mark.slow
def test_sizes_do_not_recompile(kernel):
    with routes.recorded_launches(run=False), kernel.active() as launches:
        for count, size, depth in [(1, 1, 1), (2, 2, 16), (16, 4, 3), (33, 7, 8), (500, 3, 33)]:
            features = torch.empty(count % 3 + 1, depth * size**2, 16 + size % 2 * depth, 15 + count)
            for pool in roi_pool, deformable:
                with_gradient(pool, *moved((features, seeded_rois(count, 1, 9, 9)), kernel.device), size)
    binaries = compiler.compile_for("sm_90", compiler.described(launches))
    # Position-sensitive backward has a block for few channels and one for many.
    assert sorted(binaries.values()) == [1, 1, 1, 1, 1, 1, 2]


@compiled_only
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"])
@pytest.mark.parametrize(("name", "channels"), [("roi_pool", 200), ("ps_roi_pool", 35 * 49), ("ps_roi_align", 490)])
def test_real_sizes(kernel, name, channels, layout):
    features = feature_map(2, channels, 50, 84).contiguous(memory_format=layout)
    arguments = features, seeded_rois(100, 2, 500, 850), 7, 1 / 16
    expected = with_gradient(getattr(torchvision.ops, name), *arguments)
    assert_same(kernel(with_gradient, getattr(tritonops, name), *arguments), expected)
    assert_same(reference(with_gradient, getattr(tritonops, name), *arguments), expected)


@compiled_only
@pytest.mark.parametrize("size", [1, 7, 23])
def test_argmax_is_identical_on_both_routes(kernel, size):
    features, rois = feature_map(2, 5, 37, 41).round(), seeded_rois(150, 2, 37, 41)
    rois[::2, 1:] = rois[::2, 1:] * 1.5 - 9
    assert_equal(*(route(with_gradient, roi_pool, features, rois, size) for route in (kernel, reference)))


def test_backward_kernel_refuses_more_bins_than_it_can_number():
    grad = torch.empty(1, 1, 2**16, 2**15, device="meta")
    with pytest.raises(ValueError, match=r"output_size must have at most 2\*\*30 bins"):
        Gather(grad, (1, 1, 4, 4), False, tl.float32, 128, 96)
