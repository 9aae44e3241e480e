"""Connected components against SciPy."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from tests.support.routes import compiled_only
from tritonops import connected_components
from tritonops._cases.masks.inputs import extremes, noise, spiral
from tritonops.diagnostics.agreement import assert_same

both = pytest.mark.parametrize("connectivity", [4, 8])


def in_scipy(mask, connectivity):
    numbers, count = ndimage.label(mask, ndimage.generate_binary_structure(2, connectivity // 4))
    labels, areas = np.full(count + 1, mask.size), np.bincount(numbers.ravel())
    np.minimum.at(labels, numbers.ravel(), np.arange(1, mask.size + 1))
    labels[0] = areas[0] = 0
    return labels[numbers], areas[numbers]


def assert_equals_scipy(route, masks, connectivity):
    expected = np.stack([in_scipy(mask, connectivity) for mask in masks.numpy()], 1)
    assert_same(route(connected_components, masks, connectivity), tuple(torch.from_numpy(expected).int()))


@compiled_only
@both
@settings(max_examples=10)
@given(height=st.integers(30, 40), width=st.integers(1, 70), share=st.floats(0.3, 0.7))
def test_equals_scipy(route, connectivity, height, width, share):
    assert_equals_scipy(route, noise(1, height, width, share), connectivity)


@pytest.mark.parametrize("size", [(1, 1), (1, 65), (33, 1), (33, 3)])
def test_empty_full_and_one_pixel(route, size):
    assert_equals_scipy(route, extremes(*size), 4)


@compiled_only
@both
def test_every_pattern_where_four_tiles_meet(route, connectivity):
    masks = torch.zeros(512, 34, 66, dtype=torch.bool)
    masks[:, 30:33, 62:65] = (torch.arange(512)[:, None] >> torch.arange(9) & 1).view(512, 3, 3)
    assert_equals_scipy(route, masks, connectivity)


@compiled_only
@pytest.mark.slow
def test_4k(route, masks_in_4k):
    assert_equals_scipy(route, masks_in_4k[1:3], 8)


@compiled_only
@both
@pytest.mark.parametrize("reverse", ["0", "1"])
def test_long_and_tangled_components(route, connectivity, reverse, monkeypatch):
    monkeypatch.setenv("PTXSIM_REVERSE", reverse)  # the simulator then runs programs last to first
    y, x = torch.arange(199)[:, None], torch.arange(301)
    snake = (x % 2 == 0) | (y == torch.where(x % 4 == 1, 198, 0))
    shapes = spiral(199, 301)[0], snake, snake.flip(0), (x + y) % 2 == 0, (x % 2 == 0) | (y == 198)
    assert_equals_scipy(route, torch.cat([torch.stack(shapes), noise(2, 199, 301, 2.4 / connectivity)]), connectivity)


def test_the_spiral_is_one_line():
    assert ndimage.label(spiral(41, 60)[0])[1] == 1


def test_by_hand(route):
    masks = torch.tensor([[[0, 0, 1], [1, 1, 0]]])
    assert [part.tolist() for part in route(connected_components, masks)] == [[[[0, 0, 3], [3, 3, 0]]]] * 2
    labels, areas = route(connected_components, masks, 4)
    assert (labels.tolist(), areas.tolist()) == ([[[0, 0, 3], [4, 4, 0]]], [[[0, 0, 1], [2, 2, 0]]])
