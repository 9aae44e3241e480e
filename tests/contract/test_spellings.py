"""Every spelling that a replaced function takes gives the plain one's result, and absurd sizes are refused."""

import inspect
import time

import numpy as np
import pytest
import torch

import tritonops
from tests.support.table import entries
from tritonops._cases import TABLE
from tritonops._cases.inputs import chain
from tritonops.compat import mmcv
from tritonops.diagnostics.agreement import assert_same

ENTRIES = {entry.name: entry for entry in TABLE}


def all_arguments(entry):
    bound = inspect.signature(entry.function).bind(**entry.samples[0].make())
    bound.apply_defaults()
    return dict(bound.arguments)


def is_numbers(value, kinds=(int, float, bool)):
    return all(type(item) in kinds for item in (value if isinstance(value, list | tuple) else [value]))


@entries()
@pytest.mark.parametrize(
    "respell",
    [np.array, lambda value: torch.from_numpy(np.array(value)), lambda value: np.array(value)[()]],
    ids=["array", "tensor", "scalar"],
)
def test_numbers_as_arrays_and_tensors(entry, respell):
    arguments = all_arguments(entry)
    respelled = {name: respell(value) for name, value in arguments.items() if is_numbers(value)}
    assert_same(entry.function(**arguments | respelled), entry.function(**arguments))


@entries()
def test_a_huge_integer_is_harmless_or_refused(entry):
    arguments, started = all_arguments(entry), time.monotonic()
    for name, value in arguments.items():
        if is_numbers(value, (int,)):
            try:
                entry.function(**arguments | {name: 10**30 if type(value) is int else [10**30] * len(value)})
            except ValueError as error:
                assert name in str(error) or " must " in str(error)  # noqa: PT017 - not raising is right too
    assert time.monotonic() - started < 20


@pytest.mark.parametrize(
    ("name", "argument", "value"),
    [
        ("paste_masks", "padding", 10**6),
        ("paste_masks", "image_size", (10**6, 10**6)),
        *((name, "output_size", 10**6) for name in ENTRIES if "output_size" in all_arguments(ENTRIES[name])),
    ],
)
def test_sizes_that_no_memory_holds_are_refused(route, name, argument, value):
    with pytest.raises(ValueError, match=argument):
        route(ENTRIES[name].function, launches=False, **all_arguments(ENTRIES[name]) | {argument: value})


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64])
def test_unsigned_masks_and_labels(route, dtype):
    masks = torch.zeros(1, 5, 6, dtype=torch.int64)
    masks[0, 1:3, 2:5] = 256
    assert route(tritonops.masks_to_boxes, masks.to(dtype)).tolist() == [[2, 1, 4, 2]]
    classes = torch.tensor([0, 256, 256, 256]).to(dtype)
    assert route(tritonops.batched_nms, *chain(4), classes, 0.5).tolist() == [0, 1, 3]


def test_names_that_only_the_peers_need():
    boxes, scores = chain(4)
    assert mmcv.nms(boxes, scores, iou_thr=0.5)[1].tolist() == [0, 2]
    assert mmcv.soft_nms(boxes, scores, iou_thr=0.5, method="naive")[1].tolist() == [0, 2]
    assert tritonops.non_max_suppression_with_scores(boxes, scores, 4, 0.5, 0, 0, "nms")[0].tolist() == [0, 2]
    combined = tritonops.combined_non_max_suppression(boxes[None, :, None], scores[None, :, None], 4, 4, name="nms")
    assert combined.valid_detections.tolist() == [2]
