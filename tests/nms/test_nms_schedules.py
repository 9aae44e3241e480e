"""Each way of scheduling NMS gives the reference's answer, and takes the launches that the docs promise."""

import pytest
import torch

from tests.support.routes import compiled_only, recorded_launches, reference
from tests.support.table import run
from tritonops import batched_nms, nms_padded
from tritonops._cases.boxes.rotated_inputs import rotated_grid_boxes
from tritonops._cases.inputs import chain, clustered_boxes, distinct_scores, grid_boxes, labels
from tritonops._cases.nms import nms as cases
from tritonops._core.tensors import moved
from tritonops.compat import mmcv
from tritonops.diagnostics.agreement import assert_same
from tritonops.kernels.common.tuning import overridden

WINDOWS = {"nms_one_launch_boxes": 0}
SEGMENTS = WINDOWS | {"nms_segmented_tiles": 1}


def kernels_of(launches):
    return [launch.kernel.name.split(":")[1].strip("_").removesuffix("_kernel") for launch in launches]


@pytest.mark.parametrize(
    ("images", "count", "limit", "labelled", "expected"),
    [
        (1, 256, 256, True, "few"),
        (1, 5120, 5120, False, "sort mask scan"),
        (1, 8819, 8819, False, "sort mask scan mask scan"),
        (16, 4819, 300, True, "keys sort mask scan"),
        (1, 20000, 20000, True, "keys sort regroup segment_mask segment_scan collect"),
    ],
)
def test_launches(kernel, images, count, limit, labelled, expected):
    boxes, scores = moved((torch.zeros(images, count, 4), torch.zeros(images, count)), kernel.device)
    with overridden(nms_counted_pairs=2**28), recorded_launches(run=False), kernel.active() as launches:
        nms_padded(boxes, scores, 0.5, limit, idxs=scores if labelled else None)
    assert kernels_of(launches) == expected.split()


@pytest.mark.parametrize(
    "settings", [WINDOWS, pytest.param(SEGMENTS, marks=compiled_only)], ids=["windows", "segments"]
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("make", [cases.odd_boxes, cases.odd_scores])
def test_small_cases_on_the_schedules_of_large_ones(kernel, settings, dtype, make):
    entry = next(entry for entry in cases.ENTRIES if entry.function is batched_nms)
    arguments = entry.cast(cases.labelled(make), dtype)
    with overridden(**settings):
        result = run(kernel, entry, arguments)
    assert_same(result, run(reference, entry, arguments))


@pytest.mark.parametrize("settings", [{}, WINDOWS, pytest.param(SEGMENTS, marks=compiled_only)])
def test_labels_are_equal_as_numbers(kernel, settings):
    classes = torch.tensor([0.0, -0.0, torch.nan, torch.nan, torch.inf, torch.inf, 0.5, 0.25])
    with overridden(**settings):
        result = kernel(batched_nms, torch.tensor([[0.0, 0, 1, 1]] * 8), -torch.arange(8.0), classes, 0.5)
    assert result.tolist() == [0, 2, 3, 4, 6, 7]


@compiled_only
@pytest.mark.parametrize(
    "classes",
    [
        torch.zeros(7000),
        labels(7000, 80),
        labels(7000, 5) << 40,
        labels(7000, 2).bool(),
        torch.arange(7000),
        (labels(7000, 300) - 100).clamp(min=0) / 3,
    ],
    ids=["one", "many", "far apart", "two", "all distinct", "skewed"],
)
@pytest.mark.parametrize("limit", [1800, 7100])
def test_classes_side_by_side(kernel, classes, limit):
    arguments = (clustered_boxes(7000, per_object=3)[None], labels(7000, 999, seed=1)[None].float(), 0.5, limit)
    options = {"idxs": classes[None], "score_threshold": 20}
    with recorded_launches() as launches:
        result = kernel(nms_padded, *arguments, **options)
    assert "regroup" in kernels_of(launches)
    assert_same(result, reference(nms_padded, *arguments, **options))


@compiled_only
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_rotated_classes_side_by_side(kernel, dtype):
    arguments = (rotated_grid_boxes(1300, cells=40).to(dtype), distinct_scores(1300), 0.2, labels(1300, 4))
    with overridden(**SEGMENTS):
        result = kernel(mmcv.nms_rotated, *arguments)
    assert_same(result, reference(mmcv.nms_rotated, *arguments))


@compiled_only
def test_chains_in_two_classes(kernel):
    boxes, scores = (tensor.repeat_interleave(2, 0) for tensor in chain(2300))
    assert kernel(batched_nms, boxes, scores, torch.arange(4600) % 2, 0.5).tolist() == [
        index for index in range(4600) if index % 4 < 2
    ]


@pytest.mark.parametrize("count", [200, pytest.param(1100, marks=compiled_only)])
def test_a_chain_among_other_boxes(kernel, count):
    """The chain sends its whole tile word by word."""
    links, falling = chain(count // 2)
    boxes = torch.cat([links, grid_boxes(count // 2, cells=20)])
    scores = torch.cat([falling, distinct_scores(count // 2)])
    arguments = (boxes[None], scores[None], 0.5, count)
    assert_same(kernel(nms_padded, *arguments), reference(nms_padded, *arguments))


@compiled_only
@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize("score_threshold", [None, 0.6])
def test_images_that_go_on_behind_the_first_window(kernel, labelled, score_threshold):
    """They reach the limit at once, late or never. NaN scores, which come first, make a run of empty tiles."""
    boxes = torch.stack([clustered_boxes(9000, per_object=crowd) for crowd in (1, 150, 200, 300, 500, 900, 9000)] * 2)
    scores = distinct_scores(14 * 9000).view(14, 9000)
    scores[::4, :5000] = torch.nan
    options = {"idxs": labels(14 * 9000, 2).view(14, 9000) if labelled else None, "score_threshold": score_threshold}
    with recorded_launches() as launches:
        result = kernel(nms_padded, boxes, scores, 0.5, 160, **options)
    assert kernels_of(launches).count("scan") == 1
    assert_same(result, reference(nms_padded, boxes, scores, 0.5, 160, **options))
    assert result[1].min() < 160 == result[1].max()


@pytest.mark.parametrize(
    ("settings", "config", "last_kernel"),
    [
        (SEGMENTS, {}, "collect"),
        ({"nms_window_tiles": 1}, {"max_num": 60}, "scan"),
        ({}, {"type": "soft_nms", "method": "gaussian", "max_num": 5}, "rank"),
    ],
    ids=["segments", "sweep", "soft"],
)
def test_the_schedules_of_large_inputs_at_a_size_that_the_interpreter_can_run(route, settings, config, last_kernel):
    arguments = (clustered_boxes(560, per_object=70), distinct_scores(560), labels(560, 2), config | {"iou_thr": 0.3})
    with overridden(**settings), recorded_launches() as launches:
        result = route(mmcv.batched_nms, *arguments)
    assert kernels_of(launches)[-1:] == [last_kernel] * (route is not reference)
    assert kernels_of(launches).count("scan") <= 1
    assert_same(result, reference(mmcv.batched_nms, *arguments))
