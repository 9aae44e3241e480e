"""The polygon clipper that judges the rotated operators."""

from fractions import Fraction

import numpy as np
import pytest

from tests.support.polygons import area, common_area, corners_of, exact_overlap, hard_pairs

PAIRS = hard_pairs(120)
rational = np.frompyfunc(Fraction, 1, 1)


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        ([[1, -2], [4, 1], [1, 4], [-2, 1]], 9 - Fraction(1, 2)),  # cuts off one corner
        ([[0, 0], [3, 1], [2, 4], [-1, 3]], 9 - Fraction(3, 2) - Fraction(2, 3)),  # and two
        ([[3, 0], [6, 0], [6, 3], [3, 3]], 0),
        ([[1, 1]] * 4, 0),
    ],
)
def test_by_hand(other, expected):
    square, other = rational([[[0, 0], [3, 0], [3, 3], [0, 3]]]), rational([other])
    assert common_area(square, other).item() == common_area(other, square).item() == expected


def test_float64_is_as_good_as_rational_arithmetic():
    first, second = (rational(corners_of(boxes, "radians")) for boxes in PAIRS)
    common = common_area(first, second)
    expected = (common / (area(first) + area(second) - common)).astype(float)
    np.testing.assert_allclose(exact_overlap(*PAIRS, "radians"), expected, rtol=0, atol=1e-11)


def test_shapely_agrees():
    shapely = pytest.importorskip("shapely")
    first, second = (corners_of(boxes, "radians") for boxes in PAIRS)
    first, second = (shapely.polygons(corners - first[:, :1]) for corners in (first, second))
    expected = shapely.area(shapely.intersection(first, second)) / shapely.area(first)
    np.testing.assert_allclose(exact_overlap(*PAIRS, "radians", "iof"), expected, rtol=0, atol=1e-11)
