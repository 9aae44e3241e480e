"""Every spelling that a replaced function takes gives the plain one's result, and absurd sizes are refused."""

import contextlib
import inspect
import time

import numpy as np
import pytest
import torch

import tritonops
from tests.support.routes import kernel, reference
from tests.support.table import entries
from tritonops._cases import TABLE
from tritonops._cases.inputs import chain
from tritonops._core.tensors import map_tensors, tensors_in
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


def with_whole_coordinates(entry):
    """The first sample with int64 for each tensor of coordinates that may have it, and the names of those."""
    arguments, names = entry.samples[0].make(), []
    for name, value in list(arguments.items()):
        is_coordinates = name not in ("scores", "mask") and (entry.name, name) != ("sigmoid_focal_loss", "targets")
        if is_coordinates and any(tensor.is_floating_point() for tensor in tensors_in(value)):
            whole = map_tensors(lambda tensor: tensor.abs().long(), value)
            with contextlib.suppress(TypeError):
                entry.function(**arguments | {name: whole})
                arguments[name] = whole
                names.append(name)
    return arguments, names


@entries(lambda entry: with_whole_coordinates(entry)[1])
@pytest.mark.parametrize(
    ("route", "dtype"),
    [
        pytest.param(reference, torch.uint16, id="reference-uint16"),
        pytest.param(reference, torch.uint32, id="reference-uint32"),
        pytest.param(
            kernel, torch.uint16, id="kernel-uint16",
            marks=[pytest.mark.kernel, pytest.mark.slow, pytest.mark.repeats_a_compilation],
        ),
    ],
)  # fmt: skip
def test_unsigned_boxes_give_what_signed_ones_do(route, dtype, entry):
    arguments, names = with_whole_coordinates(entry)
    unsigned = {name: map_tensors(lambda tensor: tensor.to(dtype), arguments[name]) for name in names}
    actual = route(entry.function, launches=entry.has_kernel, **arguments | unsigned)
    assert_same(map_tensors(lambda t: t.long() if t.dtype == dtype else t, actual), entry.function(**arguments))


@pytest.mark.parametrize("dtype", [torch.uint16, pytest.param(torch.uint32, marks=pytest.mark.repeats_a_compilation)])
def test_unsigned_boxes_past_the_signed_range(route, dtype):
    unit = (torch.iinfo(dtype).max + 1) // 8
    boxes = (torch.tensor([[0, 0, 6, 4], [2, 0, 6, 4], [6, 6, 7, 7]]) * unit).to(dtype)
    assert route(tritonops.box_iou, boxes[:1], boxes)[0].tolist() == pytest.approx([1, 2 / 3, 0])
    assert route(tritonops.nms, boxes, torch.tensor([0.9, 0.8, 0.7]), 0.5).tolist() == [0, 2]
    clipped = route(tritonops.clip_boxes_to_image, boxes[:1], (2**40, 5 * unit), launches=False)
    assert (clipped.dtype, clipped.tolist()) == (dtype, [[0, 0, 5 * unit, 4 * unit]])


def test_names_that_only_the_peers_need():
    boxes, scores = chain(4)
    assert mmcv.nms(boxes, scores, iou_thr=0.5)[1].tolist() == [0, 2]
    assert mmcv.soft_nms(boxes, scores, iou_thr=0.5, method="naive")[1].tolist() == [0, 2]
    assert tritonops.non_max_suppression_with_scores(boxes, scores, 4, 0.5, 0, 0, "nms")[0].tolist() == [0, 2]
    combined = tritonops.combined_non_max_suppression(boxes[None, :, None], scores[None, :, None], 4, 4, name="nms")
    assert combined.valid_detections.tolist() == [2]
