"""`linear_sum_assignment` against SciPy, brute force and values by hand."""

import itertools
from math import inf, isfinite, nan

import numpy as np
import pytest
import scipy.optimize
import torch

from tests.support.routes import compiled_only, reference
from tritonops import linear_sum_assignment
from tritonops._cases.assignment.linear_assignment import contested
from tritonops._cases.inputs import generator

HUGE = torch.finfo(torch.float64).max


def pairs(route, cost, *args, **options):
    rows, columns = route(linear_sum_assignment, cost, *args, **options)
    return list(zip(rows.tolist(), columns.tolist(), strict=True))


def assert_equals_scipy(route, costs, maximize=False):
    rows, columns = route(linear_sum_assignment, costs, maximize)
    expected = [scipy.optimize.linear_sum_assignment(cost, maximize) for cost in costs]
    np.testing.assert_array_equal(torch.stack([rows, columns], 1), expected)


@pytest.mark.parametrize(
    ("cost", "expected"),
    [
        ([[nan], [-3], [-2]], [(1, 0)]),
        ([[inf, 5], [inf, 1]], [(1, 1), (-1, -1)]),
        ([[1, 2], [3, inf]], [(0, 1), (1, 0)]),
        ([[-inf, 2], [3, 9]], [(0, 1), (1, 0)]),
        ([[nan, nan], [nan, nan]], [(-1, -1), (-1, -1)]),
        ([[1, 1], [1, 1]], [(0, 0), (1, 1)]),
        ([[1e30, 1, 2], [1e30, 1, 3]], [(0, 2), (1, 1)]),
        ([[2.0**24, 0.5], [2.0**24, 0.25]], [(0, 0), (1, 1)]),  # in float32 the two totals are equal
    ],
)
def test_by_hand(route, cost, expected):
    assert pairs(route, torch.tensor(cost, dtype=torch.float32)) == expected


def test_the_largest_float64_costs_are_allowed_pairs(route):
    cost = torch.tensor([[-HUGE, HUGE, inf], [-HUGE, inf, inf], [inf, -HUGE, HUGE]], dtype=torch.float64)
    assert pairs(route, cost) == [(0, 1), (1, 0), (2, 2)]


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32])
def test_the_most_hits(route, dtype):
    assert pairs(route, torch.tensor([[1, 1], [1, 0]], dtype=dtype), True) == [(0, 1), (1, 0)]


@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize("shape", [(1, 1), (7, 7), (4, 9), (9, 4)])
def test_equals_scipy(route, shape, maximize):
    assert_equals_scipy(route, contested(2, *shape), maximize)


@compiled_only
@pytest.mark.parametrize("shape", [(900, 100), (33, 129), (257, 256), (40, 2100), (1100, 1025)])
def test_equals_scipy_at_real_sizes(route, shape):
    crowded = min(shape) < 500
    assert_equals_scipy(route, contested(2, *shape) if crowded else torch.rand(1, *shape, generator=generator()))


def best_by_brute_force(cost):
    """The number of pairs, negated, and their total."""
    cost = cost if len(cost) <= len(cost[0]) else list(zip(*cost, strict=True))
    chosen = (
        [row[j] for row, j in zip(cost, order, strict=False)] for order in itertools.permutations(range(len(cost[0])))
    )
    return min((-sum(map(isfinite, costs)), sum(filter(isfinite, costs))) for costs in chosen)


def sparse(count, rows, columns):
    """Whole costs with many ties, of which between none and nearly all are forbidden."""
    rng = generator(rows)
    forbidden = torch.rand(count, rows, columns, generator=rng) < torch.linspace(0.9, 0, count)[:, None, None]
    return (contested(count, rows, columns, levels=4) - 4).masked_fill(forbidden, inf)


@pytest.mark.parametrize("shape", [(5, 5), (4, 5), (5, 3)])
def test_as_many_pairs_as_possible_and_then_the_least_total(shape):
    costs = sparse(300, *shape)
    for cost, rows, columns in zip(costs, *reference(linear_sum_assignment, costs), strict=True):
        rows, columns = rows[rows >= 0], columns[columns >= 0]
        assert len(rows.unique()) == len(columns.unique()) == len(rows)
        assert (-len(rows), cost[rows, columns].sum().item()) == best_by_brute_force(cost.tolist())


@compiled_only
@pytest.mark.parametrize("shape", [(300, 5, 5), (100, 12, 30), (6, 300, 40)])
def test_both_routes_break_ties_alike(kernel, shape):
    costs = sparse(*shape)
    torch.testing.assert_close(kernel(linear_sum_assignment, costs), reference(linear_sum_assignment, costs))


@pytest.mark.parametrize("spelling", [list, np.array, torch.tensor], ids=["list", "array", "tensor"])
def test_counts_cut_each_matrix(route, spelling):
    costs, heights, widths = contested(3, 5, 4), [5, 2, 0], [3, 4, 4]
    rows, columns = route(linear_sum_assignment, costs, row_counts=spelling(heights), column_counts=spelling(widths))
    for cost, height, width, *found in zip(costs, heights, widths, rows, columns, strict=True):
        for got, wanted in zip(found, scipy.optimize.linear_sum_assignment(cost[:height, :width]), strict=True):
            assert got.tolist() == [*wanted, *[-1] * (4 - len(wanted))]


def test_counts_in_a_tensor_are_clamped(route):
    counts = torch.tensor([-2, 2**40])
    assert route(linear_sum_assignment, torch.ones(2, 1, 1), row_counts=counts)[0].tolist() == [[-1], [0]]


def test_one_matrix_takes_one_count(route):
    assert pairs(route, torch.tensor([[2.0, 3, 1], [2, 4, 1]]), column_counts=2) == [(0, 1), (1, 0)]


@pytest.mark.parametrize(
    "spell",
    [lambda cost: cost, np.array, lambda cost: np.array(cost[::-1], ">f4")[::-1], lambda cost: np.array(cost) > 2],
    ids=["list", "array", "reversed and big-endian", "bool"],
)
def test_scipys_spellings(route, spell):
    cost = spell([[4, 1, 3], [2, 3, 5]])
    expected = scipy.optimize.linear_sum_assignment(cost)
    with route.active() if route.device == "cpu" else reference.active():  # an array is on the host
        results = linear_sum_assignment(cost), linear_sum_assignment(cost_matrix=cost, maximize=False)
    for result in results:
        assert [type(side) for side in result] == [np.ndarray] * 2
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(
    "arguments",
    [{}, {"cost": [[1]], "cost_matrix": [[1]]}, {"cost": [[1], [1, 2]]}, {"cost": [[1j]]}, {"cost": [["1"]]}],
)
def test_what_is_no_cost_matrix_is_refused(arguments):
    with pytest.raises(TypeError, match="cost"):
        linear_sum_assignment(**arguments)
