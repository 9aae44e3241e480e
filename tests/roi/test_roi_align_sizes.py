"""RoIAlign at large and changing sizes: offsets, memory, repeatability and the number of compilations."""

import tracemalloc

import pytest
import torch
from triton.runtime import interpreter
from triton.runtime.jit import KernelInterface

import tritonops
from tests.support import compiler
from tests.support.gradients import with_gradient
from tests.support.routes import RUNNER, compiled_only, large_memory, recorded_launches, reference
from tritonops import roi_align
from tritonops._cases.roi.inputs import feature_map, hostile_rois, ramp, seeded_rois
from tritonops.diagnostics.agreement import assert_same


def spread_out(route, shape, strides, value):
    """A small view whose strides spread it over a huge allocation that is otherwise never touched."""
    return torch.empty_strided(shape, strides, dtype=torch.float16, device=route.device).copy_(value)


@pytest.mark.parametrize("far_axis", range(4))
@large_memory
def test_offsets_past_2_to_the_31(route, far_axis, monkeypatch):
    monkeypatch.setenv("PTXSIM_RACES", "0")  # its records are as large as the allocation
    x, upstream, rois = feature_map(3, 3, 3, 3).half(), feature_map(3, 3, 3, 3, seed=1).half(), seeded_rois(3, 3, 3, 3)
    rois[2] = torch.tensor([2, 0, 0, 3, 3])
    strides = [27, 9, 3, 1]
    strides[far_axis] = 2**30 + 64
    far_x, far_upstream = (spread_out(route, t.shape, strides, t) for t in (x, upstream))
    expected = reference(with_gradient, roi_align, x.double(), rois, 3, upstream=upstream)
    assert_same(route(with_gradient, roi_align, far_x, rois, 3, upstream=far_upstream), expected)


@large_memory
def test_last_image_of_a_map_past_2_to_the_31(route, monkeypatch):
    monkeypatch.setenv("PTXSIM_RACES", "0")
    x = torch.empty(3, 1, 32768, 32768, dtype=torch.float16, device=route.device)
    x[2, 0, :4, :4] = 7
    assert route(roi_align, x, torch.tensor([[2.0, 0, 0, 2, 2]]), 1, 1.0, 2).item() == 7


@pytest.fixture
def last_program_only(monkeypatch):
    """Has the interpreter run just the last program of a long grid, and those that plan for it. A GPU runs them all."""
    if RUNNER == "ptxsim":
        pytest.skip("the simulator would run millions of programs")
    builder, bind_grid, skipped = interpreter.interpreter_builder, KernelInterface.__getitem__, [0]

    def shortened(kernel, grid):
        skipped[0] = grid[0] - (3 if "plan" in kernel.fn.__name__ else 1) if grid[0] > 100 else 0
        return bind_grid(kernel, (grid[0] - skipped[0], *grid[1:]))

    if RUNNER == "interpreter":
        monkeypatch.setattr(KernelInterface, "__getitem__", shortened)
        monkeypatch.setattr(
            builder, "set_grid_idx", lambda x, y, z: setattr(builder, "grid_idx", (x + skipped[0], y, z))
        )


@pytest.mark.usefixtures("last_program_only")
@pytest.mark.parametrize(("count", "channels"), [(2**19 + 9, 64), (1, 2**25 + 64)])
@large_memory
def test_output_past_2_to_the_31(kernel, count, channels):
    x = torch.full((), 7, dtype=torch.float16, device=kernel.device).expand(1, channels, 2, 2)
    rois = torch.tensor([[0.0, 0, 0, 1, 1]], device=kernel.device).expand(count, 5)
    last = kernel(lambda: roi_align(x, rois, 8, 1.0, 1)[-1, -64:])
    assert torch.equal(last, torch.full_like(last, 7))


@pytest.mark.usefixtures("last_program_only")
@pytest.mark.parametrize("shape", [(3, 1, 32768, 32768), (1, 3, 32768, 32768), (1, 1, 65536 + 4, 32768)])
@large_memory
def test_gradient_past_2_to_the_31(kernel, shape):
    x = torch.zeros((), dtype=torch.float16, device=kernel.device).expand(shape)
    rois = torch.tensor([[shape[0] - 1.0, shape[3] - 2, shape[2] - 2, shape[3], shape[2]]], device=kernel.device)
    upstream = torch.ones(1, shape[1], 1, 1)
    corner = kernel(lambda: with_gradient(roi_align, x, rois, 1, 1.0, 2, True, upstream=upstream)[1][-1, -1, -3:, -3:])
    assert corner.tolist() == [[0, 0, 0], [0, 0.25, 0.25], [0, 0.25, 0.25]]


@compiled_only
def test_gradient_of_512_equal_rois_repeats(kernel, monkeypatch):
    rois, upstream = torch.tensor([[0, 0.3, 0.3, 2.9, 2.9]] * 512), torch.linspace(0.1, 1, 2048).view(512, 1, 2, 2)
    first = kernel(with_gradient, roi_align, ramp(), rois, 2, 1.0, 2, upstream=upstream)[1]
    monkeypatch.setenv("PTXSIM_REVERSE", "1")
    assert torch.equal(kernel(with_gradient, roi_align, ramp(), rois, 2, 1.0, 2, upstream=upstream)[1], first)
    assert first.sum().item() == pytest.approx(1126.4)


@compiled_only
@pytest.mark.parametrize(
    ("count", "channels", "bins", "sampling_ratio", "layout", "dtype"),
    [
        (1100, 3, 7, 2, torch.contiguous_format, torch.float32),
        (40, 150, 14, -1, torch.contiguous_format, torch.bfloat16),
        (40, 136, 7, -1, torch.channels_last, torch.float16),
        (40, 70, (28, 5), 3, torch.channels_last, torch.float32),
    ],
)
def test_many_rois_tiles_and_channels(kernel, count, channels, bins, sampling_ratio, layout, dtype):
    x = feature_map(2, channels, 37, 70).to(dtype, memory_format=layout)
    call = (x, torch.cat([hostile_rois(2, 37, 70), seeded_rois(count, 2, 37, 70)]), bins, 1.0, sampling_ratio, True)
    assert_same(kernel(with_gradient, roi_align, *call), reference(with_gradient, roi_align, *call))


def test_reference_memory_does_not_grow_with_the_rois():
    def peak_beside_results(count):
        x, rois = feature_map(1, 16, 40, 40), seeded_rois(20, 1, 40, 40).repeat(count // 20, 1)
        upstream = torch.ones(count, 16, 7, 7)
        tracemalloc.start()
        try:
            reference(with_gradient, roi_align, x, rois, 7, upstream=upstream)
            return tracemalloc.get_traced_memory()[1] - upstream.nbytes
        finally:
            tracemalloc.stop()

    peak_beside_results(20)  # imports
    assert peak_beside_results(600) < 1.2 * peak_beside_results(20)


@pytest.mark.parametrize(("layout", "channel_counts"), [("nchw", [1, 16, 35]), ("channels_last", [8, 16, 264])])
@pytest.mark.slow
def test_sizes_do_not_recompile(kernel, layout, channel_counts):
    memory_format = torch.channels_last if layout == "channels_last" else torch.contiguous_format
    sizes = [(1, 1, 1, (2, 3), 1), (2, 16, 16, (32, 64), 2), (16, 1025, 7, (37, 51), -1)]
    with tritonops.backend("triton"), recorded_launches(run=False) as launches:
        for channels, (images, count, bins, (height, width), ratio) in zip(channel_counts, sizes, strict=True):
            maps = [torch.empty(images, channels, height * k, width * k, device=kernel.device) for k in (2, 1)]
            maps = [level.contiguous(memory_format=memory_format).requires_grad_() for level in maps]
            rois = torch.empty(count, 5, device=kernel.device)
            out = tritonops.multiscale_roi_align(maps, rois, bins, [1 / images, 0.5 / images], ratio, count == 1)
            torch.autograd.grad(out, maps, torch.empty_like(out))
    assert list(compiler.compile_for("sm_90", compiler.described(launches)).values()) == [1] * 3
