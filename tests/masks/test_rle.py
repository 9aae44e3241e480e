"""RLE against pycocotools, and its parser against damage."""

import json
import time

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tritonops
from tests.support.coco import coco, coco_encode
from tests.support.routes import compiled_only, reference
from tritonops import decode_rle, encode_rle, pack_masks, unpack_masks
from tritonops._cases.masks.inputs import extremes, logits, noise
from tritonops.diagnostics.agreement import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools.mask")


def assert_equals_coco(route, masks):
    rles = coco_encode(masks)
    assert route(encode_rle, masks) == rles
    decoded = route(decode_rle, rles, torch.device("cpu"), launches=masks.shape[1])
    assert_same(decoded, reference(pack_masks, masks))
    assert decoded.shape == masks.shape


@compiled_only
@settings(max_examples=10)
@given(st.integers(1, 70), st.integers(1, 70), st.sampled_from([0.01, 0.5, 0.99]))
def test_equals_pycocotools(route, height, width, share):
    assert_equals_coco(route, torch.cat([noise(1, height, width, share), logits(1, height, width) > 0]))


@pytest.mark.parametrize("size", [(1, 1), (1, 65), (64, 1), (33, 7), (0, 3), (3, 0)])
def test_empty_full_and_one_pixel(route, size):
    assert_equals_coco(route, extremes(*size))


@compiled_only
def test_4k(route, masks_in_4k):
    assert_equals_coco(route, masks_in_4k)


@compiled_only
def test_many_masks_and_many_runs(route):
    assert_equals_coco(route, noise(3000, 9, 11))
    assert_equals_coco(route, noise(2, 427, 640))


@compiled_only
@pytest.mark.parametrize("edge", [2**4, 2**9, 2**14, 2**19])
def test_numbers_at_the_edge_of_a_character(route, edge):
    counts = [edge - 1, edge, 1, 2 * edge, edge, edge, 2 * edge + 1, 1, edge, 2]
    counts[-1] += -sum(counts) % 64
    rle = {"size": [64, sum(counts) // 64], "counts": counts}
    assert_equals_coco(route, torch.from_numpy(coco.decode([coco.frPyObjects(rle, *rle["size"])])).permute(2, 0, 1) > 0)


@pytest.mark.slow
def test_the_largest_mask_has_numbers_of_seven_characters():
    rle = {"size": [2**15, 2**15], "counts": [2**30 - 1, 1]}
    assert encode_rle(decode_rle(rle)) == [coco.frPyObjects(rle, *rle["size"])]


def test_by_hand(route):
    mask = torch.tensor([[[0, 1, 0], [1, 0, 0]]], dtype=torch.bool)
    assert route(encode_rle, mask) == [{"size": [2, 3], "counts": b"123"}]
    spellings = b"123", "123", bytearray(b"123"), [1, 2, 3], (1, 1, 0, 1, 3, 0), np.uint32([1, 2, 3]), "Q023"
    rles = [{"size": np.array([2, 3]), "counts": counts} for counts in (*spellings, torch.tensor([1, 2, 3]))]
    assert torch.equal(unpack_masks(route(decode_rle, rles, torch.device("cpu"))), mask.expand(8, 2, 3))


def test_it_survives_json():
    masks = noise(2, 40, 50, 0.02)
    text = json.dumps([rle | {"counts": rle["counts"].decode()} for rle in encode_rle(masks)])
    assert torch.equal(unpack_masks(decode_rle(json.loads(text))), masks)


def test_no_masks():
    assert (encode_rle(noise(0, 3, 3)), decode_rle([]).shape) == ([], (0, 0, 0))


SOUND = {"size": [2, 3], "counts": "123"}


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        ({"counts": "122"}, ValueError, "add up to 2 x 3 = 6 pixels, got 5"),
        ({"counts": ""}, ValueError, "got 0"),
        ({"counts": "12S"}, ValueError, "cut off"),
        ({"counts": "1 23"}, ValueError, "got ' ' at 1"),
        ({"counts": "12é\ud800"}, ValueError, "got 'é' at 2"),
        ({"counts": "b'123'"}, ValueError, "characters"),
        ({"counts": "4O3"}, ValueError, "run 1 has -1"),
        ({"counts": b"o" * 10**6 + b"0"}, ValueError, "1000001 characters"),
        ({"counts": [2**32 + 1, 2, 3]}, ValueError, "run 0 has 4294967297"),
        ({"counts": [10**30]}, ValueError, "64 bits"),
        ({"counts": [1.5, 4.5]}, TypeError, "holds a float"),
        ({"counts": [[1, 2, 3]]}, TypeError, "holds a list"),
        ({"counts": range(10**12)}, TypeError, "got range"),
        ({"counts": np.array(6)}, TypeError, "single number"),
        ({"size": [3, 2]}, ValueError, r"the size of rles\[0\]"),
        ({"size": [10**6, 10**6], "counts": [10**12]}, ValueError, r"2\*\*30 in all"),
        ({"size": [-2, -3]}, ValueError, "at least 0"),
        ({"size": [2.0, 3]}, TypeError, "integer"),
        ({"size": [1, 2, 3]}, ValueError, "pair"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named_quickly(damage, error, message):
    started = time.process_time()
    with pytest.raises(error, match=rf"rles\[1\].*{message}"):
        decode_rle([SOUND, SOUND | damage])
    assert time.process_time() - started < 1


def test_a_polygon_or_half_an_rle_is_named():
    with pytest.raises(TypeError, match=r"rles\[0\] must be a dict"):
        decode_rle([[0.0, 0, 4, 0, 4, 4]])
    with pytest.raises(ValueError, match=r"rles\[0\] .* lacks 'counts'"):
        decode_rle({"size": [2, 3]})


def assert_read_as_coco_does_or_named(rle):
    try:
        masks = unpack_masks(decode_rle([rle]))
    except (TypeError, ValueError) as error:
        assert "rles[0]" in str(error)  # noqa: PT017 - not raising is right too
        return
    if masks.numel():
        compressed = coco.frPyObjects(rle, *rle["size"]) if isinstance(rle["counts"], list) else rle
        assert np.array_equal(coco.decode(compressed), masks[0])


@settings(max_examples=300)
@given(st.integers(0, 9), st.data())
def test_fuzzed_edits_of_a_sound_text(seed, data):
    (rle,) = coco_encode(noise(1, 9, 20, 0.04, seed))
    start = data.draw(st.integers(0, len(rle["counts"])))
    stop, insertion = start + data.draw(st.integers(0, 3)), data.draw(st.lists(st.integers(44, 115), max_size=3))
    assert_read_as_coco_does_or_named(rle | {"counts": rle["counts"][:start] + bytes(insertion) + rle["counts"][stop:]})


ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.integers(0, 4) | st.floats() | st.text() | st.binary(),
    lambda items: st.lists(items, max_size=4) | st.dictionaries(st.text(max_size=2), items, max_size=2),
    max_leaves=6,
)


@settings(max_examples=200)
@given(st.just([2, 2]) | ANYTHING, st.text("01234OPQ`o", max_size=9) | st.lists(st.integers(-1, 4)) | ANYTHING)
def test_fuzzed_values_of_any_type(size, counts):
    assert_read_as_coco_does_or_named({"size": size, "counts": counts})


@settings(max_examples=100)
@given(st.lists(st.integers(0, 3) | st.integers(0, 3000), min_size=1), st.integers(1, 70))
def test_fuzzed_runs_with_empty_ones_among_them(counts, height):
    counts = [*counts, height - sum(counts) % height]
    size = [height, sum(counts) // height]
    expected = torch.from_numpy(np.repeat(np.arange(len(counts)) % 2 == 1, counts)).view(size[::-1]).T
    rle = {"size": size, "counts": counts}
    assert torch.equal(unpack_masks(decode_rle([rle, coco.frPyObjects(rle, *size)])), expected.expand(2, -1, -1))


@pytest.mark.parametrize("form", [torch.clone, tritonops.pack_masks])
def test_an_image_without_objects_has_no_overlaps(form):
    masks, none = form(torch.ones(3, 5, 4)), decode_rle([])
    assert (tritonops.mask_iou(masks, none).shape, tritonops.mask_iou(none, masks).shape) == ((3, 0), (0, 3))


def test_decoding_in_compiled_code():
    rles = encode_rle(torch.eye(3)[None])
    assert torch.compile(lambda: decode_rle(rles).area(), backend="eager")().tolist() == [3]
