"""Multi-scale deformable attention: values by hand, `grid_sample`, block edges and hostile inputs."""

import tracemalloc
from functools import partial
from math import inf, nan

import numpy as np
import pytest
import torch

import tritonops
from tests.support.gradients import with_gradient, with_gradients
from tests.support.routes import compiled_only, large_memory, reference
from tritonops import ms_deform_attn
from tritonops._cases.deformable.attention import ENTRIES, attention, with_grid_sample
from tritonops._cases.evaluation import evaluate, seeded_upstream
from tritonops._cases.inputs import generator
from tritonops._core.tensors import tensors_in
from tritonops.compat.mmcv import MultiScaleDeformableAttnFunction
from tritonops.diagnostics.agreement import assert_same
from tritonops.diagnostics.determinism import deterministic_algorithms
from tritonops.diagnostics.launches import recorded_launches
from tritonops.ops.attention import _ms_deform_attn as unchecked
from tritonops.ops.attention import _ms_deform_attn_backward

both_passes = partial(with_gradients, function=ms_deform_attn, wrt=(0, 3, 4))
exactly = partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)
RAMP = torch.arange(8.0).view(1, 8, 1, 1)  # as a 2 x 4 map, 4y + x


@pytest.fixture(params=[False, True], ids=["tickets", "sorted"])
def either_mode(request):
    with deterministic_algorithms(request.param):
        yield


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
    ([(32, 64), (2, 2)], {"heads": 1}),  # more cells than are counted at once
    *(([(2, 2)], {"queries": queries, "points": 4, "heads": 1}) for queries in (1, 32, 33)),
    *(([(1, cells)], {"queries": 33, "points": 1, "heads": 1}) for cells in (1, 5)),
    *(([shape], {"queries": 8, "points": 4, "heads": 1}) for shape in ((4, 8), (9, 5))),  # whole bands, and a rest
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
@pytest.mark.parametrize(("deterministic", "reverse"), [(True, "0"), (False, "0"), (False, "1")])
def test_crowds_of_every_size_side_by_side(kernel, monkeypatch, deterministic, reverse):
    """Runs on either side of each length at which the pieces change, on neighbouring cells, and some off the map.

    In reverse, the cells' programs come first, and must sum the pieces themselves.
    """
    lengths = torch.tensor([40, 33, 32, 31, 159, 160, 1, 2079, 2080, 8223, 8224, 2])
    cell = torch.arange(len(lengths)).repeat_interleave(lengths)[torch.randperm(21064, generator=generator())]
    value, shapes, starts, locations, weights = attention([(2, 10)], images=2, queries=5266, points=4).values()
    locations[..., 0] = (cell.view(5266, 1, 1, 4) - 1.25) / 10
    locations[..., 1] = 0.625
    args = value, shapes, starts, locations, weights
    monkeypatch.setenv("PTXSIM_REVERSE", reverse)
    with deterministic_algorithms(deterministic):
        assert_same(kernel(both_passes, *args), expected_of(*args))


@pytest.mark.parametrize(("before", "crowd"), [(0, 31), (0, 32), (8, 32), (1, 159), (31, 160), (5, 257)])
def test_every_piece_is_added_once(route, before, crowd):
    """Some samples on a cell's centre, then a crowd between the next four cells, with terms whose sums are exact."""
    weights = torch.arange(1.0, before + crowd + 1).view(1, -1, 1, 1, 1)
    locations = torch.tensor([[0.125, 0.25]] * before + [[0.5, 0.5]] * crowd).view(*weights.shape, 2)
    args = torch.ones(1, 8, 1, 3), [(2, 4)], [0], locations, weights
    gradient = route(both_passes, *args, wrt=(0,), upstream=torch.ones_like)[1]
    first, share = weights[0, :before].sum().item(), weights[0, before:].sum().item() / 4
    assert gradient[0, :, 0].T.tolist() == [[first, share, share, 0, 0, share, share, 0]] * 3


@compiled_only
@pytest.mark.parametrize("channels", [32, 33, 256, 257])
def test_crowds_on_wide_heads(kernel, channels):
    """A piece's rows must fit where its records were, and the widest heads get no pieces."""
    args = attention([(2, 2), (1, 1)], queries=150, heads=1, points=4, channels=channels).values()
    assert_same(kernel(both_passes, *args), expected_of(*args))


@pytest.mark.parametrize("samples", [1, 40], ids=["alone", "in_a_crowd"])
def test_infinite_gradient_reaches_only_cells_with_a_share(route, samples):
    locations = torch.tensor([0.375, 0.25]).repeat(1, samples, 1, 1, 1, 1)
    args = RAMP, [(2, 4)], [0], locations, torch.ones(locations.shape[:-1])
    with np.errstate(invalid="ignore"):  # the interpreter's
        gradient = route(both_passes, *args, wrt=(0,), upstream=partial(torch.full_like, fill_value=inf))[1]
    assert gradient.flatten().tolist() == [0, inf, 0, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("queries", [12, pytest.param(3000, marks=compiled_only)])
@pytest.mark.parametrize(
    ("shapes", "starts"),
    [
        ([(4, 3), (2, 6)], [0, 0]),
        ([(4, 3), (4, 3)], [2, 0]),
        ([(4, 3), (4, 3)], [1, 1]),
        ([(1, 2), (4, 2), (2, 3)], [12, 1, 8]),
        ([(2, 2), (4, 2)], [10, 1]),
    ],
    ids=["other_width", "shifted", "the_same", "one_cell_shared", "gaps"],
)
def test_levels_that_overlap_or_leave_gaps(route, shapes, starts, queries):
    _, host_shapes, end_to_end, *samples = attention(shapes, queries=queries, heads=1, points=4).values()
    value = torch.randn(1, 14, 1, 3, generator=generator())
    cells = torch.cat([start + torch.arange(y * x) for start, (y, x) in zip(starts, shapes, strict=True)])
    expected = both_passes(
        value.double(), host_shapes, end_to_end, *(tensor.double() for tensor in samples),
        function=lambda value, *others: peer(value[:, cells], *others),
    )  # fmt: skip
    assert_same(route(both_passes, value, shapes, starts, *samples), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_work_memory_is_a_record_for_each_sample_and_a_count_for_each_cell(kernel, dtype):
    value, *others = attention([(40, 50)], queries=500, points=4, channels=32).values()
    value, *others = (tensor.to(kernel.device) for tensor in (value.to(dtype), *others))
    grad = value.new_empty(1, 500, 64)
    with tritonops.backend("triton"), recorded_launches(run=False) as launches:
        results = _ms_deform_attn_backward(grad, value, *others, [True] * 3)
    sizes = {tensor.data_ptr(): tensor.nbytes for launch in launches for tensor in tensors_in(launch.args)}
    work = sum(sizes.values()) - sum(tensor.nbytes for tensor in (grad, value, *others, *results))
    assert 16 * 4000 < work < 17 * 4000 + 4 * 4000
    assert results[0].data_ptr() in sizes


def test_work_in_several_pieces(route, monkeypatch):
    monkeypatch.setattr("tritonops.kernels.deformable._sampling.SORTED_SAMPLES", 24)  # two images, then one
    monkeypatch.setattr("tritonops_reference.deformable._sampling.CHUNK_VALUES", 88)  # two queries, then one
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
@pytest.mark.exhaustive
def test_value_gradient_past_32_bits(kernel):
    value, shapes, starts, locations, weights = attention([(2, 2)], heads=2, channels=512).values()
    value, far = value[:, :1].half(), 2**21  # cells of 1024 values

    def run(value, *others):
        out, value_grad, *gradients = both_passes(value.expand(1, far + 4, 2, 512), *others)
        return out, value_grad[:, far:], *gradients

    expected = reference(both_passes, value.repeat(1, 4, 1, 1), shapes, starts, locations, weights)
    assert_same(kernel(run, value, shapes, starts + far, locations, weights), expected)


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


def test_more_samples_than_32_bits_can_place_are_refused():
    locations = torch.ones(()).expand(1, 2**28 + 1, 1, 1, 4, 2)
    with pytest.raises(ValueError, match="sampling_locations must have at most 1073741824 samples"):
        ms_deform_attn(torch.ones(1, 1, 1, 1), [(1, 1)], [0], locations, locations[..., 0])


def ragged(counts):
    """Arguments with `counts` points, and those with all points in which the others weigh nothing."""
    full = attention([(3, 2), (2, 2), (1, 2)], heads=1, points=max(counts))
    used = torch.arange(max(counts)) < torch.tensor(counts)[:, None]
    full["attention_weights"] *= used
    picked = {name: full[name][:, :, :, used] for name in ("sampling_locations", "attention_weights")}
    return full | picked | {"level_start_index": None, "points_per_level": counts}, full, used


@pytest.mark.parametrize("counts", [[3, 6, 3], [2, 2, 2], [1, 0, 2]], ids=str)
def test_points_per_level(route, counts):
    entry = ENTRIES[0]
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


def test_reference_memory_does_not_grow_with_a_crowd_of_wide_samples():
    queries, channels = 8192, 512
    value, weights = torch.ones(1, 4, 1, channels, requires_grad=True), torch.ones(1, queries, 1, 1, 8)
    locations = torch.full((*weights.shape, 2), 0.25)  # the centre of the first cell
    out = reference(ms_deform_attn, value, torch.tensor([[2, 2]]), torch.tensor([0]), locations, weights)
    tracemalloc.start()
    try:
        out.sum().backward()
        assert tracemalloc.get_traced_memory()[1] < 4 * weights.numel() * channels
    finally:
        tracemalloc.stop()
    exactly(value.grad[0, :, 0], torch.tensor([[8.0 * queries], [0], [0], [0]]).expand(4, channels))
