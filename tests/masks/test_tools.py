"""The diagnostics understand packed masks and RLE, and the whole path stays small."""

import itertools
import tracemalloc

import pytest
import torch

import tritonops
from tests.support.coco import coco_encode
from tests.support.routes import compiled_only
from tritonops._cases.masks.inputs import logits
from tritonops.diagnostics.benchmark.engine import Engine
from tritonops.diagnostics.compare import comparison
from tritonops.diagnostics.compare.comparison import Comparison

LOGITS = logits(2, 20, 14)


def differences(op, theirs):
    _, arguments, reference = comparison.begun(op, (LOGITS,), {})
    return Comparison("", arguments, {"reference": reference}, []).against(theirs, "it").differences["it"]


def test_packed_masks_are_compared_by_their_pixels():
    assert differences(tritonops.pack_masks, lambda masks: masks > 0) == []
    wrong = LOGITS > 0
    wrong[1, 19, 3] ^= True
    assert "first at [1, 19, 3]" in differences(tritonops.pack_masks, lambda _: tritonops.pack_masks(wrong))[0]


def test_an_rle_is_compared_by_its_text():
    assert differences(tritonops.encode_rle, lambda masks: coco_encode(masks > 0)) == []
    assert "output[0]['counts']" in differences(tritonops.encode_rle, lambda masks: coco_encode(masks > 2))[0]


def test_verify_sees_every_step(kernel):
    with tritonops.backend("triton"), tritonops.verify() as seen:
        packed = tritonops.decode_rle(tritonops.encode_rle(LOGITS.to(kernel.device)), kernel.device)
        tritonops.mask_iou(packed, packed), tritonops.mask_nms(packed, packed.area(), 0.5)
        tritonops.connected_components(packed), tritonops.unpack_masks(packed)
    assert (len(seen.checked), seen.checked.total(), seen.mismatches.total()) == (8, 8, 0)


@compiled_only
def test_decoding_is_timed_on_the_device_that_it_names(kernel):
    call = tritonops.decode_rle, ({"size": [2, 3], "counts": "123"}, kernel.device), {}
    _, arguments, reference = comparison.begun(*call)
    assert Engine(arguments, reference, None, ["forward"]).device.type == kernel.device


def peak_of_torch(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as trace:
        function()
    events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def peak_of_numpy(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@compiled_only
@pytest.mark.slow
def test_300_masks_at_1080p_reach_iou_and_rle_in_under_200_mb(route):
    masks = logits(300, 68, 120).to(route.device)

    def validate():
        packed = tritonops.pack_masks(masks, size=(1080, 1920))
        assert tritonops.mask_iou(packed, packed).diagonal().eq(1).all()
        assert len(tritonops.encode_rle(packed)) == 300

    with route.active():
        peak = peak_of_torch(validate) + (peak_of_numpy(validate) if route.backend == "reference" else 0)
    assert 300 * 1080 * 1920 / 8 < peak < 200e6
