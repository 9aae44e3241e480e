"""Packing against torch's resizing, and `PackedMasks` against a bool tensor."""

import pickle
from math import inf, nan

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import interpolate

from tests.contract.test_torch import host_reads
from tests.support.routes import compiled_only, reference
from tests.support.table import Calling
from tritonops import pack_masks, unpack_masks
from tritonops._cases.inputs import generator
from tritonops._cases.masks.inputs import extremes, logits, noise
from tritonops.diagnostics.agreement import assert_same


def round_trip(masks, **options):
    packed = pack_masks(masks, **options)
    return unpack_masks(packed), packed.area()


def assert_is_resized(route, masks, size, threshold):
    """Only a pixel within rounding of the threshold may differ from torch's."""
    values = interpolate(masks[:, None], size, mode="bilinear")[:, 0]
    dense, areas = route(round_trip, masks, size=size, threshold=threshold)
    assert not ((dense != (values > threshold)) & ((values - threshold).abs() > 1e-6 * max(masks.shape) + 1e-5)).any()
    assert torch.equal(areas, dense.sum((1, 2)))


@compiled_only
@settings(max_examples=10)
@given(st.integers(1, 40), st.integers(1, 300), st.integers(1, 40), st.integers(1, 300), st.floats(-5, 2))
def test_equals_torch(route, rows, columns, height, width, threshold):
    assert_is_resized(route, logits(1, rows, columns), (height, width), threshold)


@compiled_only
@pytest.mark.parametrize(
    ("cells", "size"), [((200, 333), (800, 1333)), ((256, 256), (2160, 3840)), ((999, 901), (70, 9))]
)
def test_real_sizes(route, cells, size):
    masks = logits(2, *cells)
    assert_is_resized(route, masks, size, 0)
    assert_same(route(pack_masks, masks, size=size), reference(pack_masks, masks, size=size))


@pytest.mark.parametrize("size", [(1, 1), (31, 3), (32, 256), (33, 257)])
def test_a_round_trip_changes_nothing(route, size):
    masks = torch.cat([extremes(*size), noise(1, *size)])
    assert_same(route(round_trip, masks), (masks, masks.sum((1, 2))))


def test_by_hand(route):
    ramp = torch.tensor([[[0.0, 1]]])  # at four pixels: 0, 0.25, 0.75 and 1
    assert route(round_trip, ramp, size=(1, 4), threshold=0.25)[0].tolist() == [[[False, False, True, True]]]
    odd = torch.tensor([[[nan, inf, -inf, -0.0, 1e-40]]])
    assert route(round_trip, odd)[0].tolist() == [[[False, True, False, False, True]]]


@pytest.mark.parametrize("column", [0, 63, 64, 127])
def test_one_cell_reaches_across_tiles_and_bands(route, column):
    masks = torch.full((1, 16, 128), -1.0)
    masks[0, 7, column] = 99
    assert_is_resized(route, masks, (64, 512), 0)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
@pytest.mark.parametrize("threshold", [-inf, -0.5, 0, 1.5, 127, 1e9])
def test_integers_are_compared_as_numbers(route, dtype, threshold):
    masks = torch.tensor([[[-128, -1, 0, 1, 2, 127]]]).to(dtype)
    assert torch.equal(route(round_trip, masks, threshold=threshold)[0], masks.double() > threshold)


def test_a_box_keeps_the_pixels_from_its_first_corner_to_before_its_second(route):
    boxes = torch.tensor([[1, 31, 256, 33], [0.5, 0.5, 2.5, 1.5], [255.5, -9, 999, 99], [5, 9, 9, 5], [0, 0, inf, 9]])
    expected = torch.zeros(5, 34, 258, dtype=torch.bool)
    expected[0, 31:33, 1:256] = expected[1, 1, 1:3] = expected[2, :, 256:] = True
    assert torch.equal(route(round_trip, torch.ones(5, 1, 1), size=(34, 258), boxes=boxes)[0], expected)


def test_logits_that_need_a_gradient_give_none():
    assert pack_masks(torch.ones(1, 2, 2, requires_grad=True)).area().tolist() == [4]


MASKS = noise(5, 35, 6)
CHOICES = [slice(1, 3), slice(None, None, 2), slice(0), [3, 3, 0], np.array([4, 1]), torch.tensor([-1, 2])]


@pytest.mark.parametrize("index", [*CHOICES, torch.arange(5) % 2 == 1, 2, -1, torch.tensor(3)], ids=str)
def test_indexing_chooses_masks(route, index):
    expected = MASKS[index].reshape(-1, 35, 6)
    chosen = route(lambda masks, index: pack_masks(masks)[index], MASKS, index)
    assert (chosen.shape, len(chosen)) == (expected.shape, len(expected))
    assert torch.equal(route(unpack_masks, chosen, launches=len(chosen)), expected)
    assert torch.equal(chosen.area(), expected.sum((1, 2)))


@pytest.mark.parametrize("index", [5, (0, 1), None, True, torch.zeros(2, 2).long(), MASKS[:, 0, :4]], ids=type)
def test_an_index_of_anything_else_is_refused(index):
    with pytest.raises(IndexError):
        pack_masks(MASKS)[index]


def test_areas_and_choices_make_no_sync(kernel):
    masks, order = MASKS.to(kernel.device), torch.randperm(5, generator=generator()).to(kernel.device)
    with kernel.active(), host_reads() as reads:
        packed = pack_masks(masks)
        packed.area(), unpack_masks(packed[order]), packed[order[0]]
    assert not reads


def test_it_moves_iterates_pickles_and_prints():
    packed = pack_masks(MASKS)
    assert repr(packed.to("meta")) == "PackedMasks(shape=[5, 35, 6], device='meta')"
    assert torch.equal(torch.cat([unpack_masks(one) for one in pickle.loads(pickle.dumps(packed))]), MASKS)
    with pytest.raises(TypeError):
        packed.to(torch.float32)


@pytest.mark.slow
def test_an_exported_program_returns_it():
    program = torch.export.export(Calling(pack_masks), ([MASKS],))
    assert torch.equal(unpack_masks(program.module()([~MASKS])), ~MASKS)


@pytest.mark.parametrize("index", [[[0, 1], [2, 3]], [torch.tensor([0, 1]), torch.tensor([2, 3])], [[0, 1]]], ids=str)
def test_a_nested_index_never_reaches_into_the_records(index):
    with pytest.raises((IndexError, TypeError, ValueError)):
        pack_masks(torch.ones(4, 64, 64))[index]


def test_records_of_another_size_are_refused():
    small = pack_masks(torch.ones(1, 4, 4))
    with pytest.raises(ValueError, match="packed"):
        unpack_masks(type(small)(small._words, 64, 64))
