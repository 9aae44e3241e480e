"""Backward passes split the tiles on which RoIs crowd, and take too many RoIs in rounds."""

import dataclasses

import pytest
import torch

import tritonops
from tests.support.gradients import with_gradient
from tests.support.routes import compiled_only, recorded_launches, reference
from tritonops import roi_align, roi_pool
from tritonops._cases.inputs import generator
from tritonops._cases.roi.inputs import feature_map, hostile_rois, seeded_rois
from tritonops.compat import mmcv
from tritonops.diagnostics.agreement import assert_same
from tritonops.kernels.common.tuning import SETTINGS, overridden
from tritonops.kernels.roi import _roi_align_backward, _tile_plan

HEIGHT, WIDTH = 30, 70
NCHW, NHWC = torch.contiguous_format, torch.channels_last


def rotated(x, rois, bins):
    angles = torch.linspace(-4, 4, len(rois), device=rois.device)[:, None]
    turned = torch.cat([rois[:, :1], (rois[:, 1:3] + rois[:, 3:]) / 2, rois[:, 3:] - rois[:, 1:3], angles], 1)
    return mmcv.roi_align_rotated(x, turned, bins, 1.0, 2)


def deformable(x, rois, bins):
    """Two classes, whose offsets move bins out of their RoI. A group has several bins."""
    trans = feature_map(len(rois), 4, bins, bins).to(rois.device)
    return tritonops.deformable_psroi_pooling(x, rois, trans, 1.0, x.shape[1] // 4, 2, bins, bins, 2, 0.5)


def pyramid(x, rois, bins):
    levels = [x, x[:, :, ::2, ::2].contiguous(), x[:, :, 1::4, 1::4]]
    return tritonops.multiscale_roi_align(
        levels, rois, bins, [1, 1 / 2, 1 / 4], 2, canonical_scale=4, canonical_level=1
    )


POOLS = {
    "roi_align": roi_align,
    "roi_pool": roi_pool,
    "roi_align_rotated": rotated,
    "ps_roi": tritonops.ps_roi_align,
    "deformable": deformable,
}
every_pool = pytest.mark.parametrize("pool", POOLS.values(), ids=POOLS)


def crowds(spots, each):
    """Jittered RoIs on objects of 2 to 10 cells, among scattered and hostile ones, in no order."""
    rng = generator()
    corners = torch.rand(spots, 2, generator=rng) * torch.tensor([WIDTH - 6, HEIGHT - 6])
    objects = torch.cat([torch.arange(spots)[:, None] % 2, corners, corners + torch.linspace(2, 10, spots)[:, None]], 1)
    rois = objects.repeat(each, 1)
    rois[:, 1:] += 0.3 * torch.randn(len(rois), 4, generator=rng)
    rois = torch.cat([rois, seeded_rois(9, 2, HEIGHT, WIDTH), hostile_rois(2, HEIGHT, WIDTH)[7:]])
    return rois[torch.randperm(len(rois), generator=rng)]


@dataclasses.dataclass
class Run:
    results: tuple
    parts: dict  # of each split tile
    slots: int
    rounds: int


def planned(kernel, *call, **options):
    with recorded_launches() as launches:
        results = kernel(with_gradient, *call, **options)
    plans = [launch.args[:2] for launch in launches if launch.kernel.name.endswith("plan_kernel")]
    work, plan = plans[-1]
    jobs = work[plan.jobs_at :][: 2 * plan.slots].view(-1, 2).tolist()
    return Run(results, {tile: share >> 8 for tile, share in jobs if tile >= 0}, plan.slots, len(plans))


def check(kernel, monkeypatch, *call):
    """The kernels agree with the reference, and with themselves when the simulator runs programs last to first."""
    run = planned(kernel, *call)
    assert_same(run.results, reference(with_gradient, *call))
    monkeypatch.setenv("PTXSIM_REVERSE", "1")
    torch.testing.assert_close(kernel(with_gradient, *call), run.results, rtol=0, atol=0, equal_nan=True)
    monkeypatch.delenv("PTXSIM_REVERSE")
    return run


@pytest.fixture
def limit(monkeypatch):
    """Sets a limit of the plans, which are cached."""

    def forget():
        _tile_plan.plan_rounds.cache_clear()
        _roi_align_backward._tiling.cache_clear()

    def set_limit(name, value):
        monkeypatch.setattr(_tile_plan, name, value)
        forget()

    yield set_limit
    forget()


@compiled_only
@pytest.mark.parametrize(
    ("name", "layout", "dtype"),
    [
        # Splitting is shared code and each variant a compilation, so the other types and layouts are dealt out.
        *((name, NCHW, torch.float32) for name in POOLS),
        ("roi_align", NHWC, torch.float64),
        ("roi_pool", NHWC, torch.float16),
        ("ps_roi", NCHW, torch.bfloat16),
    ],
)
def test_several_crowded_spots(kernel, name, layout, dtype, monkeypatch):
    x = feature_map(2, 144, HEIGHT, WIDTH).to(dtype, memory_format=layout)
    assert len(check(kernel, monkeypatch, POOLS[name], x, crowds(4, 100), 3).parts) >= 3


@compiled_only
@every_pool
def test_more_crowded_tiles_than_slots(kernel, pool, limit, monkeypatch):
    call = pool, feature_map(2, 72, HEIGHT, WIDTH), crowds(12, 110), 3  # more RoIs than are read at once
    roomy = planned(kernel, *call)
    limit("GROUP_SLOTS", 5)
    cramped = check(kernel, monkeypatch, *call)
    assert 0 < len(cramped.parts) < len(roomy.parts)
    limit("SUMS_BYTES", 0)
    whole = planned(kernel, *call)  # with no tile split, the order of programs can't matter
    assert whole.slots == 0
    assert_same((roomy.results, whole.results), [reference(with_gradient, *call)] * 2)


@compiled_only
@pytest.mark.parametrize("layout", [NCHW, NHWC], ids=["nchw", "one level apart"])
def test_crowds_on_every_level_of_a_pyramid(kernel, layout, monkeypatch):
    x = feature_map(2, 40, HEIGHT, WIDTH).contiguous(memory_format=layout)
    run = check(kernel, monkeypatch, pyramid, x, crowds(5, 60), 7)
    first_tiles = torch.tensor([2 * 8 * 5, 2 * 8 * 5 + 2 * 4 * 3])
    assert set(torch.bucketize(torch.tensor(list(run.parts)), first_tiles, right=True).tolist()) == {0, 1, 2}


@compiled_only
@every_pool
def test_only_the_crowded_tile_is_split_and_into_many_parts(kernel, pool):
    rois = torch.cat([seeded_rois(8, 2, HEIGHT, WIDTH), torch.tensor([[1, 19.5, 8.2, 19.7, 8.4]] * 1000)])
    parts = planned(kernel, pool, feature_map(2, 72, HEIGHT, WIDTH), rois, 3).parts
    assert len(parts) <= 2
    assert max(parts.values()) >= 16


def test_parts_are_added_in_float32(kernel):
    x, rois = torch.zeros(1, 1, 1, 1, dtype=torch.bfloat16), torch.tensor([[0.0, 0, 0, 0, 0]] * 22)
    upstream = torch.tensor([1024.0, -1024] + [1 / 8] * 20).view(22, 1, 1, 1)  # in bfloat16, 1024 + 2 is 1024
    with overridden(roi_pool_backward_part_load=96):
        run = planned(kernel, roi_pool, x, rois, 1, upstream=upstream)
    assert (run.results[1].item(), run.parts) == (2.5, {0: 2})


@pytest.mark.parametrize("name", ["roi_align", "roi_pool", "roi_align_rotated"])
def test_rounds_keep_float32_sums(kernel, name, limit):
    limit("WORK_BYTES", 0)
    x, rois = torch.zeros(1, 1, 1, 1, dtype=torch.bfloat16), torch.tensor([[0.0, 0, 0, 0.4, 0.4]] * 3)
    upstream = torch.tensor([256.0, 1, 1]).view(3, 1, 1, 1)  # in bfloat16, 256 + 1 is 256
    run = planned(kernel, POOLS[name], x, rois, 1, upstream=upstream)
    assert (run.results[1].item(), run.results[1].dtype, run.rounds) == (258, torch.bfloat16, 3)


@compiled_only
@pytest.mark.parametrize(
    ("name", "size"),
    [("roi_align", 300_000), ("roi_pool", 150_000), ("roi_align_rotated", 160_000), ("deformable", 2000)],
)
def test_crowds_in_rounds(kernel, name, size, limit, monkeypatch):
    limit("WORK_BYTES", size)
    run = check(
        kernel,
        monkeypatch,
        POOLS[name],
        feature_map(2, 8 if name == "deformable" else 5, HEIGHT, WIDTH),
        crowds(2, 200),
        7,
    )
    assert run.rounds > 2
    assert run.parts


@compiled_only
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("setting", "value"), [(name, value) for name in SETTINGS if "roi_" in name for value in SETTINGS[name]]
)
def test_every_setting(kernel, setting, value):
    pool = POOLS[max((name for name in POOLS if setting.startswith(name)), key=len)]
    for layout in NCHW, NHWC:
        call = pool, feature_map(2, 144, HEIGHT, WIDTH).contiguous(memory_format=layout), crowds(2, 60), 3
        with overridden(**{setting: value}):
            assert_same(kernel(with_gradient, *call), reference(with_gradient, *call))


def deformed(x, rois, bins):
    """Most RoIs' bins move a little, and a few RoIs' by more than their own side."""
    offset = feature_map(len(rois), 2, bins, bins) * torch.where(torch.arange(len(rois)) % 7 == 0, 20, 1).view(
        -1, 1, 1, 1
    )
    return mmcv.deform_roi_pool(x, rois, offset.to(rois.device), bins)


def largest(x, rois, bins):
    return mmcv.roi_align(x, rois, bins, 1.0, 2, "max")


@compiled_only
@pytest.mark.parametrize("pool", [deformed, largest])
def test_crowds_of_spans_in_rounds(kernel, pool, limit, monkeypatch):
    limit("WORK_BYTES", 800_000)
    run = check(kernel, monkeypatch, pool, feature_map(2, 144, HEIGHT, WIDTH), crowds(3, 100), 3)
    assert run.rounds > 1
    assert run.parts
