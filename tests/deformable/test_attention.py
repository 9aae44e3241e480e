"""Multi-scale deformable attention: values by hand, `grid_sample`, block edges and hostile inputs."""

from functools import partial
from math import inf, nan

import numpy as np
import pytest
import torch

import tritonops
from tests.support.gradients import with_gradient
from tests.support.routes import compiled_only, large_memory, reference
from tritonops import ms_deform_attn
from tritonops._cases.deformable.attention import ENTRIES, attention, with_grid_sample
from tritonops._cases.evaluation import evaluate, seeded_upstream
from tritonops._cases.inputs import generator
from tritonops.compat.mmcv import MultiScaleDeformableAttnFunction
from tritonops.diagnostics.agreement import assert_same
from tritonops.diagnostics.determinism import deterministic_algorithms
from tritonops.kernels.common.tuning import overridden
from tritonops.ops.attention import _ms_deform_attn as unchecked

exactly = partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)
RAMP = torch.arange(8.0).view(1, 8, 1, 1)  # as a 2 x 4 map, 4y + x


@pytest.fixture(params=[False, True], ids=["atomics", "deterministic"])
def either_mode(request):
    with deterministic_algorithms(request.param):
        yield


def both_passes(*args, function=ms_deform_attn, wrt=(0, 3, 4), upstream=seeded_upstream):
    args = [arg.detach().requires_grad_() if place in wrt else arg for place, arg in enumerate(args)]
    out = function(*args)
    return out.detach(), *torch.autograd.grad(out, [args[place] for place in wrt], upstream(out))


def peer(value, shapes, starts, locations, weights):
    return with_grid_sample(value, shapes.tolist(), locations, weights)


def expected_of(*args):
    return both_passes(*(arg.double() if arg.is_floating_point() else arg for arg in args), function=peer)


def on_ramp(route, places, value=RAMP, weight=1.0):
    """One query for each (x, y): the outputs, and the gradients of their sum."""
    locations = torch.tensor(places).view(1, -1, 1, 1, 1, 2)
    weights = torch.full(locations.shape[:-1], weight)
    results = route(both_passes, value, [(2, 4)], [0], locations, weights, upstream=torch.ones_like)
    return [result.flatten().tolist() for result in results]


@pytest.mark.usefixtures("either_mode")
def test_by_hand(route):
    out, value_grad, location_grad, weight_grad = on_ramp(route, [(0.4375, 0.5)], weight=2.0)  # x = 1.25, y = 0.5
    assert out == [6.5]
    assert value_grad == [0, 0.75, 0.25, 0, 0, 0.75, 0.25, 0]
    assert location_grad == [2 * 1 * 4, 2 * 4 * 2]  # weight, slope, side
    assert weight_grad == [3.25]


def test_centres_edges_and_beyond(route):
    places = [(0.375, 0.25), (0.875, 0.75), (1, 0.75), (1, 1), (-0.125, 0.75), (1.125, 0.75), (0.5, -0.5), (3e38, 0.5)]
    out, _, location_grad, _ = on_ramp(route, places)
    assert out == [1, 7, 3.5, 1.75, 0, 0, 0, 0]
    assert location_grad[::2] == [4, -28, -28, -14, 16, 0, 0, 0]


@pytest.mark.usefixtures("either_mode")
def test_location_that_is_not_finite_gives_nan_and_no_gradient(route):
    out, value_grad, location_grad, weight_grad = on_ramp(route, [(0.375, 0.25), (nan, 0.5), (0.5, inf), (-inf, nan)])
    exactly(out, [1.0, nan, nan, nan])
    assert value_grad == [0, 1, 0, 0, 0, 0, 0, 0]
    assert (location_grad, weight_grad) == ([4, 8, 0, 0, 0, 0, 0, 0], [1, 0, 0, 0])


def test_a_row_does_not_run_into_the_next(route):
    value = RAMP.index_fill(1, torch.tensor(4), nan)
    out, *gradients = on_ramp(route, [(1.0, 0.125)], value)
    assert out == [3 * 0.5 * 0.75]
    assert all(np.isfinite(gradient).all() for gradient in gradients)


SIZES = [
    ([(2, 3), (2, 2), (1, 1)], {"points": 4}),
    *(([(2, 2)], {"queries": queries, "points": 4, "heads": 1}) for queries in (1, 8, 9)),
    *(([(1, cells)], {"queries": 33, "points": 1, "heads": 1}) for cells in (1, 5)),
    *(([(3, 1)], {"channels": size, "points": points, "heads": 1}) for size, points in ((1, 5), (32, 3), (33, 2))),
]
LARGER_SIZES = [
    ([(9, 7), (5, 4), (3, 2), (2, 1), (1, 1)], {"images": 2, "heads": 3, "queries": 11, "points": 9, "channels": 71}),
    ([(3, 2)], {"images": 37}),
    ([(25, 42), (13, 21)], {"images": 2, "heads": 8, "queries": 300, "points": 4, "channels": 32}),
    *(([(5, 6)], {"queries": size, "channels": size}) for size in (16, 17, 64)),
]


@pytest.mark.usefixtures("either_mode")
@pytest.mark.parametrize(
    ("shapes", "sizes"), [*SIZES, *(pytest.param(*row, marks=compiled_only) for row in LARGER_SIZES)], ids=str
)
def test_equals_grid_sample(route, shapes, sizes):
    args = attention(shapes, **sizes).values()
    assert_same(route(both_passes, *args), expected_of(*args))


@pytest.mark.usefixtures("either_mode")
def test_equals_grid_sample_on_every_centre_and_border(route):
    value, shapes, starts, _, _ = attention([(2, 4)], heads=1).values()
    locations = torch.cartesian_prod(torch.arange(-2, 11) / 8, torch.arange(-2, 7) / 4).view(1, 13, 1, 1, 9, 2)
    args = value, shapes, starts, locations, torch.rand(1, 13, 1, 1, 9, generator=generator())
    assert_same(route(both_passes, *args), expected_of(*args))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_rounding_does_not_choose_the_slope(route, dtype):
    """An encoder starts with every sample on a cell's centre, or as near as its type allows."""
    value, shapes, starts, _, weights = attention([(3, 21)], queries=63, heads=1, points=1).values()
    centres = torch.cartesian_prod(*((torch.arange(side, dtype=dtype) + 0.5) / side for side in (21, 3)))
    args = value.to(dtype), shapes, starts, centres.view(*weights.shape, 2), weights
    expected = expected_of(*args) if dtype == torch.float32 else reference(both_passes, *args)
    assert_same(route(both_passes, *args), expected)


def test_wide_map_keeps_the_fraction(route):
    value, shapes, starts, locations, weights = attention([(1, 100_003)], heads=1, channels=1).values()
    args = value, shapes, starts, torch.rand(locations.shape, generator=generator()), weights
    assert_same(route(ms_deform_attn, *args), expected_of(*args)[0])


@pytest.mark.parametrize(
    "width", [3, 4097, 100_003, pytest.param(2**24 - 1, marks=compiled_only), pytest.param(2**24, marks=compiled_only)]
)
def test_float32_locations_next_to_centres_fall_on_their_exact_side(route, width):
    """The map is a sawtooth, so the sign of the slope tells the cell."""
    cells = torch.cat([torch.tensor([-1, 0, width - 1, width]), torch.randint(width, (28,), generator=generator())])
    x = ((cells.double() + 0.5) / width).float()
    x = torch.cat([x, x.nextafter(x - 1), x.nextafter(x + 1)])
    locations = torch.stack([x, torch.full_like(x, 0.5)], 1).view(1, -1, 1, 1, 4, 2)
    value = torch.tensor([1.0, 2.0]).repeat(width // 2 + 1)[:width].view(1, width, 1, 1)
    args = value, [(1, width)], [0], locations, torch.ones(locations.shape[:-1])
    out, slopes = route(both_passes, *args, wrt=(3,), upstream=torch.ones_like)

    position = x.double() * width - 0.5
    left, right = (
        torch.where((at >= 0) & (at < width), 1 + at % 2, 0) for at in (position.floor(), position.floor() + 1)
    )
    assert_same(slopes[..., 0].flatten() / width, right - left)
    assert_same(out.flatten(), left.lerp(right, position % 1).view(-1, 4).sum(1))


BAD_LEVELS = [
    (2, 2, 5), (1, 2, -1), (-1, -2, 6), (1, -1, 6), (2**32 + 1, 2, 6), (2**32, 2**32, 6), (2**16, 2**16, 6),
    (2**24 + 1, 0, 6), (1, 2, 2**32 + 6), (1, 2, 2**63 - 1), (1, 2, -(2**63)),
]  # fmt: skip


@pytest.mark.parametrize(("height", "width", "start"), BAD_LEVELS)
def test_bad_level_on_the_device_gives_nan_and_no_gradient(route, height, width, start):
    value, shapes, starts, locations, weights = attention(heads=1).values()
    expected = expected_of(value, shapes, starts, locations, weights * torch.tensor([[1], [0]]))[1:]
    expected[2][:, :, :, 1] = 0
    shapes[1], starts[1] = torch.tensor([height, width]), start
    with deterministic_algorithms(start != 6):
        out, *gradients = route(both_passes, value, shapes, starts, locations, weights, function=unchecked)
    assert out.isnan().all()
    assert_same(gradients, expected)
    with pytest.raises(ValueError, match="spatial_shapes"):
        route(ms_deform_attn, value, shapes.tolist(), starts.tolist(), locations, weights)


def test_cpu_levels_are_checked_for_a_value_on_another_device():
    value, shapes, starts, locations, weights = attention().values()
    value, locations, weights = (tensor.to("meta") for tensor in (value, locations, weights))
    assert ms_deform_attn(value, shapes, starts, locations, weights).shape == (1, 3, 6)
    with pytest.raises(ValueError, match="level_start_index"):
        ms_deform_attn(value, shapes, starts + 1, locations, weights)
    with pytest.raises(ValueError, match="spatial_shapes"):
        ms_deform_attn(value, 2 * shapes, starts.to("meta"), locations, weights)


@pytest.mark.parametrize("form", [torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.int, torch.Tensor.byte, list])
def test_levels_in_any_form(route, form):
    value, shapes, starts, *samples = args = attention(heads=1).values()
    assert_same(route(ms_deform_attn, value, form(shapes), form(starts), *samples), expected_of(*args)[0])


def test_lists_under_torch_compile():
    value, shapes, starts, *samples = args = attention().values()
    compiled = torch.compile(ms_deform_attn, fullgraph=True, backend="eager")
    assert_same(compiled(value, shapes.tolist(), starts.tolist(), *samples), expected_of(*args)[0])


@pytest.mark.usefixtures("either_mode")
@pytest.mark.parametrize(("place", "result"), [(0, 1), (3, 2), (4, 3)], ids=["value", "locations", "weights"])
def test_one_gradient_alone(route, place, result):
    args = attention(heads=1).values()
    assert_same(route(both_passes, *args, wrt=(place,))[1], expected_of(*args)[result])


@pytest.mark.usefixtures("either_mode")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_gradient_is_summed_in_float32(route, dtype):
    weights = torch.tensor([2048.0] + [0.5] * 32).view(1, 33, 1, 1, 1)  # either half type has 2048 + 0.5 = 2048
    args = torch.ones(1, 1, 1, 1, dtype=dtype), [(1, 1)], [0], torch.full((*weights.shape, 2), 0.5), weights
    exactly(route(both_passes, *args, upstream=torch.ones_like)[1], torch.full((1, 1, 1, 1), 2064, dtype=dtype))


@compiled_only
def test_crowded_gradient_repeats_in_deterministic_mode(kernel, monkeypatch):
    args = attention([(2, 2)], queries=500, points=4).values()
    with deterministic_algorithms():
        first = kernel(both_passes, *args)
        monkeypatch.setenv("PTXSIM_REVERSE", "1")
        exactly(kernel(both_passes, *args), first)
    assert_same(first, expected_of(*args))


@compiled_only
@pytest.mark.parametrize(("crowd", "deterministic"), [(32, True), (256, True), (32, False)])
def test_crowds_of_every_size_side_by_side(kernel, crowd, deterministic):
    """Runs on either side of each length at which the pieces change, on neighbouring cells, and some off the map."""
    lengths = torch.tensor([40, 33, 32, 31, 257, 256, 1, 1023, 1024, 16385, 2])
    cell = torch.arange(len(lengths)).repeat_interleave(lengths)[torch.randperm(19084, generator=generator())]
    value, shapes, starts, locations, weights = attention([(1, 8)], images=2, queries=4771, points=4).values()
    locations[..., 0] = (cell.view(4771, 1, 1, 4) - 1.25) / 8
    locations[..., 1] = 0.625
    args = value, shapes, starts, locations, weights
    with deterministic_algorithms(deterministic), overridden(ms_deform_attn_backward_crowd=crowd):
        assert_same(kernel(both_passes, *args, wrt=(0,)), expected_of(*args)[:2])


@pytest.mark.parametrize("samples", [128, 129, 256, 257])
def test_every_spare_row_is_added_once(route, samples):
    """All samples fall between the same four cells, with terms whose sums are exact."""
    weights = torch.arange(1.0, samples + 1).view(1, samples, 1, 1, 1)
    args = torch.ones(1, 4, 1, 2), [(2, 2)], [0], torch.full((*weights.shape, 2), 0.5), weights
    gradient = route(both_passes, *args, wrt=(0,), upstream=torch.ones_like)[1]
    exactly(gradient, torch.full((1, 4, 1, 2), samples * (samples + 1) / 8))


def test_work_in_several_pieces(route, monkeypatch):
    monkeypatch.setattr("tritonops.kernels.deformable.attention.SORTED_SAMPLES", 24)  # two images, then one
    monkeypatch.setattr("tritonops_reference.deformable.attention.CHUNK_VALUES", 88)  # two queries, then one
    args = attention(images=3, heads=1).values()
    with deterministic_algorithms():
        assert_same(route(both_passes, *args), expected_of(*args))


def spread_out(tensor, axis):
    """A copy whose last slice along `axis` lies past element 2³¹, by a stride that fits in 32 bits."""
    strides = list(tensor.stride())
    strides[axis] = 2**31 // (tensor.shape[axis] - 1) + 16
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


@compiled_only
@large_memory
@pytest.mark.parametrize(
    ("place", "axis"), [(place, axis) for place, axes in ((0, 4), (3, 5), (4, 5), (5, 3)) for axis in range(axes)]
)
def test_strides_that_pass_32_bits(kernel, place, axis):
    args = list(attention([(2, 2), (1, 2), (1, 1)], images=3, heads=3, points=3).values())
    args = [arg.half() if arg.is_floating_point() else arg for arg in args]

    def run(*args):
        if place == 5:
            return both_passes(*args, upstream=lambda out: spread_out(seeded_upstream(out), axis))
        return both_passes(*args[:place], spread_out(args[place], axis), *args[place + 1 :])

    assert_same(kernel(run, *args), expected_of(*args))
    if place == 5:
        with deterministic_algorithms(), pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)
            assert_same(kernel(run, *args), expected_of(*args))


@compiled_only
@large_memory
def test_value_gradient_past_32_bits(kernel, monkeypatch):
    value, shapes, starts, locations, weights = args = attention([(2, 2)], heads=2, channels=32).values()
    far = 2**25  # cells of 64 values

    def lazy_zeros(tensor, shape, dtype):
        """Clears only the cells that are reached, so that on the host the rest costs no memory."""
        sums = tensor.new_empty(shape, dtype=dtype)
        sums[:, far:] = 0
        return sums

    def run(value, *others):
        out, value_grad, *gradients = both_passes(value.expand(1, far + 4, 2, 32), *others)
        return out, value_grad[:, far:], *gradients

    value[:] = value[:, :1].clone()
    monkeypatch.setattr(torch.Tensor, "new_zeros", lazy_zeros)
    assert_same(kernel(run, value[:, :1], shapes, starts + far, locations, weights), expected_of(*args))


@pytest.mark.parametrize("step", [64, torch.tensor(2)], ids=["number", "tensor_that_leaves_a_remainder"])
def test_mmcv_function(route, step):
    args = attention(images=3, heads=1).values()
    assert_same(route(both_passes, *args, step, function=MultiScaleDeformableAttnFunction.apply), expected_of(*args))


@pytest.mark.usefixtures("either_mode")
@pytest.mark.filterwarnings("ignore:invalid value encountered in reduce")  # the interpreter's sums
def test_verify_accepts_values_and_gradients_that_overflowed(kernel, tmp_path):
    value, *others = attention(heads=1, queries=8).values()
    value[0, 1, 0, 0] = inf

    def run(*args):
        with tritonops.verify(directory=tmp_path) as seen:
            both_passes(*args, upstream=lambda out: seeded_upstream(out).index_fill(1, args[2][:1], inf))
        return seen

    with tritonops.backend("triton"):
        seen = run(*(arg.to(kernel.device) for arg in (value, *others)))
    assert seen.checked == {"ms_deform_attn": 1, "ms_deform_attn_backward": 1}


def test_location_gradient_on_a_nearly_flat_map(route):
    value = 100 + 0.01 * torch.randn(1, 4 * 168, 1, 32, generator=generator())
    locations = 0.25 + 0.5 * torch.rand(1, 8, 1, 1, 4, 2, generator=generator())

    def attend(locations, value):
        return tritonops.ms_deform_attn(value, [(4, 168)], [0], locations, torch.ones_like(locations[..., 0]))

    assert_same(
        route(with_gradient, attend, locations, value), with_gradient(attend, locations.double(), value.double())
    )


@compiled_only
@pytest.mark.usefixtures("either_mode")
def test_thousands_of_samples_on_one_cell_add_up(route):
    def attend(value, locations):
        return tritonops.ms_deform_attn(value, [(8, 8)], [0], locations, torch.ones_like(locations[..., 0]))

    value, locations, ones = torch.ones(1, 64, 1, 2), torch.full((1, 5000, 1, 1, 4, 2), 0.43), torch.ones(1, 5000, 2)
    actual = route(with_gradient, attend, value, locations, upstream=ones)
    assert_same(actual, with_gradient(attend, value.double(), locations.double(), upstream=ones))


def test_deterministic_mode_refuses_more_samples_than_torch_sorts(kernel, monkeypatch):
    monkeypatch.setattr("tritonops.kernels.deformable.attention.MAX_SORTED_SAMPLES", 4)
    arguments = torch.ones(1, 1, 1, 1), [(1, 1)], [0], torch.ones(1, 1, 1, 1, 4, 2), torch.ones(1, 1, 1, 1, 4)
    with deterministic_algorithms(), pytest.raises(ValueError, match="attention_weights must have under 4 samples"):
        kernel(with_gradient, tritonops.ms_deform_attn, *arguments)


def ragged(counts):
    """Arguments with `counts` points, and those with all points in which the others weigh nothing."""
    full = attention([(3, 2), (2, 2), (1, 2)], heads=1, points=max(counts))
    used = torch.arange(max(counts)) < torch.tensor(counts)[:, None]
    full["attention_weights"] *= used
    picked = {name: full[name][:, :, :, used] for name in ("sampling_locations", "attention_weights")}
    return full | picked | {"level_start_index": None, "points_per_level": counts}, full, used


@pytest.mark.parametrize("counts", [[3, 6, 3], [2, 2, 2], [1, 0, 2]], ids=str)
def test_points_per_level(route, counts):
    (entry,) = ENTRIES
    arguments, full, used = ragged(counts)
    expected, (by_value, *by_sample) = reference(evaluate, entry, full)
    assert_same(route(evaluate, entry, arguments), (expected, by_value, *(g[:, :, :, used] for g in by_sample)))


def test_points_per_level_must_add_up():
    with pytest.raises(
        ValueError, match=r"points_per_level must add up to the 12 of sampling_locations, got \[3, 3, 3\]"
    ):
        ms_deform_attn(**ragged([3, 6, 3])[0] | {"points_per_level": [3, 3, 3]})


@pytest.mark.slow
def test_points_per_level_compile():
    arguments = ragged([3, 6, 3])[0] | {"spatial_shapes": [(3, 2), (2, 2), (1, 2)]}
    compiled = torch.compile(ms_deform_attn, fullgraph=True, backend="aot_eager")
    assert_same(compiled(**arguments), ms_deform_attn(**arguments))
