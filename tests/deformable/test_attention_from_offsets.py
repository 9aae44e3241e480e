"""`ms_deform_attn_from_offsets`: values by hand, and the steps in torch that it saves."""

from functools import partial
from math import inf, log, nan

import pytest
import torch

from tests.support.gradients import with_gradients
from tests.support.routes import compiled_only, reference
from tritonops import ms_deform_attn_from_offsets
from tritonops._cases.deformable.attention import locations_and_weights, offset_attention, with_grid_sample
from tritonops._cases.inputs import generator
from tritonops.diagnostics.agreement import assert_same
from tritonops.ops.attention import attend_from_offsets

both_passes = partial(with_gradients, function=ms_deform_attn_from_offsets, wrt=(0, 3, 4, 5))
RAMP = torch.arange(8.0).view(1, 8, 1, 1)  # as a 2 x 4 map, 4y + x


def peer(value, shapes, starts, *others):
    return with_grid_sample(value, shapes.tolist(), *locations_and_weights(shapes, *others))


def widened(args):
    return [arg.double() if arg.is_floating_point() else arg for arg in args]


def on_ramp(route, reference_point, offsets, logits, **options):
    """One query: its output, and the gradients of that."""
    samples = torch.tensor(offsets).view(1, 1, 1, 1, -1, 2), torch.tensor(logits).view(1, 1, 1, 1, -1)
    args = RAMP, [(2, 4)], None, torch.tensor(reference_point).view(1, 1, 1, -1), *samples
    return [result.flatten() for result in route(both_passes, *args, upstream=torch.ones_like, **options)]


@pytest.mark.parametrize(
    ("reference_point", "offsets", "by_reference", "by_offsets"),
    [
        ([0.25, 0.5], [(0.5, 0.25), (1.5, -0.25)], [4, 8], [0.75, 3, 0.25, 1]),
        ([0.25, 0.5, 0.5, 1], [(1, 0.5), (3, -0.5)], [4, 8, 1.5, 0.5], [0.375, 1.5, 0.125, 0.5]),
    ],
    ids=["point", "box"],
)
def test_by_hand(route, reference_point, offsets, by_reference, by_offsets):
    """Samples at (1, 0.75) and (2, 0.25), which read 4 and 3, and weigh 3/4 and 1/4."""
    by_value = [0, 3 / 16, 3 / 16, 0, 0, 9 / 16, 1 / 16, 0]
    expected = [3.75], by_value, by_reference, by_offsets, [3 / 16, -3 / 16]
    actual = on_ramp(route, reference_point, offsets, [100 + log(3), 100])
    assert_same(actual, [torch.tensor(numbers, dtype=torch.float64) for numbers in expected])


SIZES = [{"points": 4, "heads": 1}, {"points": 9, "heads": 1}]
LARGER_SIZES = [{"images": 2, "heads": 8, "queries": 300, "points": 4, "channels": 32}]


@pytest.mark.parametrize("numbers", [2, 4])
@pytest.mark.parametrize(
    "sizes", [*SIZES, *(pytest.param(sizes, marks=compiled_only) for sizes in LARGER_SIZES)], ids=str
)
def test_equals_the_steps_in_torch(route, numbers, sizes):
    *args, offsets, logits = offset_attention([(5, 7), (3, 2)], numbers, **sizes).values()
    args = *args, 2 * torch.randn(offsets.shape, generator=generator()), logits
    assert_same(route(both_passes, *args), both_passes(*widened(args), function=peer))


@pytest.mark.parametrize("place", [0, 3, 4, 5], ids=["value", "references", "offsets", "logits"])
def test_one_gradient_alone(route, place):
    args = offset_attention(numbers=4, heads=1).values()
    assert_same(route(both_passes, *args, wrt=(place,)), reference(both_passes, *widened(args), wrt=(place,)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_rounding_does_not_choose_the_slope(route, dtype):
    """An encoder starts with references on the cells' centres, and offsets that are whole or nearly so."""
    value, shapes, starts, _, _, logits = offset_attention([(4, 21)], queries=84, heads=1, points=4).values()
    centres = torch.cartesian_prod(*((torch.arange(side, dtype=dtype) + 0.5) / side for side in (21, 4)))
    offsets = torch.tensor([[1, 0], [-4e-8, 1], [-2, -1e-20], [1 - 6e-8, 1e-20]]).repeat(1, 84, 1, 1, 1, 1)
    args = value, shapes, starts, centres.view(1, 84, 1, 2), offsets, logits
    assert_same(route(both_passes, *args), reference(both_passes, *widened(args)))


def test_wide_map_keeps_the_fraction(route):
    value, shapes, starts, references, offsets, logits = offset_attention([(1, 100_003)], 4, heads=1, points=3).values()
    args = value, shapes, starts, torch.rand(references.shape, generator=generator()), offsets, logits
    assert_same(route(ms_deform_attn_from_offsets, *args), peer(*widened(args)))


def test_logits_at_minus_infinity_weigh_nothing(route):
    """Also where they fill the first block of logits."""
    out, *_, by_logits = on_ramp(route, [0.25, 0.5], [(0.0, 0.0)] * 16 + [(0.5, 0.25)], [-inf] * 16 + [-300.0])
    assert out.tolist() == [4]
    assert by_logits.tolist() == [0] * 17


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's
@pytest.mark.parametrize("logits", [[-inf, -inf], [inf, 0.0], [0.0, nan]], ids=str)
def test_softmax_is_nan_where_torchs_is(route, logits):
    assert on_ramp(route, [0.25, 0.5], [(0.0, 0.0)] * 2, logits)[0].isnan().all()


@pytest.mark.parametrize(("strict", "expected"), [(False, [nan, 0, 0, 1, 0]), (True, [1, 0, 0, 0, 0])])
def test_mmcvs_rule_skips_what_is_not_finite_or_lies_at_minus_one(route, strict, expected):
    def attend(*args):
        return attend_from_offsets(*args, strict)

    offsets = [(nan, 0.0), (-1.5, 0.5), (-0.5, 0.5), (9.0, 9.0)]
    out, _, _, by_offsets, _ = on_ramp(route, [0.25, 0.5], offsets, [0.0] * 4, function=attend)
    assert_same(torch.cat([out, by_offsets[:4]]), torch.tensor(expected, dtype=torch.float64))
