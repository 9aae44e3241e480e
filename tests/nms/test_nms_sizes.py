"""NMS against its definition and torchvision: on random inputs, around every block size, and at real sizes."""

import tracemalloc
from unittest import mock

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

from tests.support import compiler, routes
from tests.support.routes import compiled_only, reference
from tritonops import batched_nms, nms, nms_padded
from tritonops._cases.inputs import chain, clustered_boxes, distinct_scores, grid_boxes, labels
from tritonops._core.tensors import moved
from tritonops.diagnostics.agreement import assert_same
from tritonops.kernels.common import ranking
from tritonops.kernels.common.tuning import Tuning, overridden
from tritonops.kernels.nms import _greedy
from tritonops.kernels.nms._triangle import mask_words


def by_definition(boxes, scores, classes, threshold):
    """One pair at a time, in float32 scalars."""

    def too_close(a, b):
        if not np.isfinite([a, b]).all():
            return False
        width, height = min(a[2], b[2]) - max(a[0], b[0]), min(a[3], b[3]) - max(a[1], b[1])
        if width <= 0 or height <= 0:
            return False
        areas = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1])
        return width * height / (areas - width * height) > np.float32(threshold)

    kept = []
    with np.errstate(all="ignore"):
        for i in torch.sort(scores, descending=True, stable=True).indices.tolist():
            if not any(classes[i] == classes[k] and too_close(boxes[i].numpy(), boxes[k].numpy()) for k in kept):
                kept.append(i)
    return kept


any_float = st.floats(width=32)
coordinate = st.integers(0, 6).map(float)
tidy_box = st.tuples(coordinate, coordinate, coordinate, coordinate).map(lambda b: (*b[:2], b[0] + b[2], b[1] + b[3]))
wild_box = st.tuples(*[st.one_of(coordinate, any_float)] * 4)
thresholds = st.one_of(st.sampled_from([0, 0.2, 0.25, 1 / 3, 0.5, 0.6, 2 / 3, 1]), st.floats(0, 1))


def detections(box):
    rows = st.lists(st.tuples(box, st.one_of(coordinate, any_float), st.integers(0, 1)), min_size=1, max_size=30)
    return rows.map(lambda found: [torch.tensor(column) for column in zip(*found, strict=True)])


@given(detections(st.one_of(tidy_box, wild_box)), thresholds)
def test_equals_the_definition(route, rows, threshold):
    assert route(batched_nms, *rows, threshold).tolist() == by_definition(*rows, threshold)


@given(detections(tidy_box), thresholds)
def test_equals_torchvision(route, rows, threshold):
    boxes, scores, _ = rows
    # torchvision's CPU code doesn't round the threshold to float32, so it gets one that is rounded already.
    expected = torchvision.ops.nms(boxes, scores, float(np.float32(threshold)))
    assert torch.equal(route(nms, boxes, scores, threshold), expected)


def around(*edges):
    return [edge + step for edge in edges for step in (-1, 0, 1)]


@pytest.mark.parametrize("count", around(32, 64, 256, 512))
def test_sizes_around_blocks(route, count):
    boxes, scores = clustered_boxes(count, count, per_object=4), labels(count, 50).float()
    boxes[-1], scores[-1] = boxes[scores.argmax()] + 0.25, -1  # the very last candidate must be suppressed
    assert torch.equal(route(nms, boxes, scores, 0.5), torchvision.ops.nms(boxes, scores, 0.5))


def test_reference_with_more_kept_boxes_than_a_block():
    boxes, scores = clustered_boxes(7000, per_object=1), distinct_scores(7000)
    expected = torchvision.ops.nms(boxes, scores, 0.75)
    assert len(expected) > 4096
    assert torch.equal(reference(nms, boxes, scores, 0.75), expected)


def test_many_windows(kernel):
    boxes, scores, classes = clustered_boxes(1100, per_object=2), distinct_scores(1100), labels(1100, 3)
    with overridden(nms_window_tiles=1), routes.recorded_launches() as launches:
        result = kernel(batched_nms, boxes, scores, classes, 0.5)
    assert len(launches) == 1 + 2 * 3
    assert len(result) > 512 + 76  # more than a window of kept boxes, so the mask programs loop over them
    assert torch.equal(result, torchvision.ops.batched_nms(boxes, scores, classes, 0.5))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.int32])
def test_sorting_agrees_with_counting(kernel, dtype):
    values = torch.tensor([0.0, -0.0, 2, -2, 1] + [torch.nan, -torch.nan, torch.inf] * dtype.is_floating_point)
    scores = values[labels(120, len(values))].to(dtype).view(60, 2).t()
    arguments = (grid_boxes(120, cells=30).view(2, 60, 4), scores, 0.45, 60)
    with overridden(nms_counted_pairs=0, nms_one_launch_boxes=0), routes.recorded_launches() as launches:
        result = kernel(nms_padded, *arguments)
    assert launches[0].kernel is ranking._keys_kernel
    assert torch.equal(result[0], reference(nms_padded, *arguments)[0])


def test_more_images_than_fit_the_mask(kernel):
    arguments = (grid_boxes(100).view(5, 20, 4), distinct_scores(100).view(5, 20), 0.3, 9)
    options = {"idxs": labels(100, 2).view(5, 20), "score_threshold": 0.5}
    with mock.patch("tritonops.kernels.nms.nms.MAX_IMAGES", 2), routes.recorded_launches() as launches:
        result = kernel(nms_padded, *arguments, **options)
    assert len(launches) == 3
    assert_same(result, reference(nms_padded, *arguments, **options))


@given(st.integers(1, _greedy.MAX_IMAGES), st.integers(1, 3000), st.integers(1, 10**6))
def test_windows_cover_the_candidates_in_bounded_memory(images, tiles, limit):
    windows = list(_greedy._split(images, tiles, limit, Tuning()))
    assert [tile for first, size in windows for tile in range(first, first + size)] == list(range(tiles))
    widest = max(size for _, size in windows)
    assert 4 * images * mask_words(widest) <= 2**28


@pytest.mark.slow
def test_fifty_counts_compile_each_kernel_once(kernel):
    counts = [1, 2, 16, *range(17, 20_000, 430)]
    assert len(counts) == 50
    # Only the launches' arguments matter here, so nothing runs.
    with routes.recorded_launches(run=False), kernel.active() as launches:
        for count in counts:
            boxes, scores = moved((clustered_boxes(count), distinct_scores(count)), kernel.device)
            nms_padded(boxes[None], scores[None], count / 20_000, count // 2 + 1)
    binaries = compiler.compile_for("sm_90", compiler.described(launches))
    # Sorting has one variant that counts and one that gathers.
    assert sorted(binaries.values()) == [1, 1, 1, 1, 2]


@compiled_only
@pytest.mark.parametrize("count", [*around(1024, 5120, 16384), 8819])
def test_real_sizes(kernel, count):
    boxes, scores = clustered_boxes(count, count), labels(count, count // 4).float()
    assert torch.equal(kernel(nms, boxes, scores, 0.75), torchvision.ops.nms(boxes, scores, 0.75))


@compiled_only
def test_long_chain(kernel):
    assert kernel(nms, *chain(5200), 0.5).tolist() == list(range(0, 5200, 2))


@compiled_only
@pytest.mark.parametrize("max_output", [1, 100, 300, 2000])
def test_padded_at_real_sizes(kernel, max_output):
    boxes = torch.stack([clustered_boxes(4819, per_object=crowd) for crowd in (2, 10, 100, 2000)])
    arguments = (boxes, distinct_scores(4 * 4819).view(4, -1), 0.5, max_output)
    options = {"idxs": labels(4 * 4819, 3).view(4, -1), "score_threshold": 0.1}
    assert_same(kernel(nms_padded, *arguments, **options), reference(nms_padded, *arguments, **options))


def half_a_million():
    """Boxes of which the first of every 2,500 is kept, the last of them in the last window."""
    index = torch.arange(500_000)
    corner = (index // 2500 * 20 + index % 2500 / 2500).float()[:, None]
    return torch.cat([corner, 0 * corner, corner + 10, 0 * corner + 10], 1), -index.float()


def test_reference_memory_at_half_a_million_boxes():
    boxes, scores = half_a_million()
    tracemalloc.start()
    try:
        result = reference(nms, boxes, scores, 0.5)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.tolist() == list(range(0, 500_000, 2500))
    assert peak < 100e6


def test_kernel_memory_at_half_a_million_boxes(kernel):
    boxes, scores = moved(half_a_million(), kernel.device)
    with routes.recorded_launches(run=False), kernel.active() as launches:
        nms_padded(boxes[None], scores[None], 0.5, 500_000)
    buffers = {
        arg.data_ptr(): arg.nbytes for launch in launches for arg in tree_leaves(launch.args) if torch.is_tensor(arg)
    }
    assert sum(buffers.values()) < 100e6


@compiled_only
def test_kernel_at_half_a_million_boxes(kernel):
    assert kernel(nms, *half_a_million(), 0.5).tolist() == list(range(0, 500_000, 2500))
