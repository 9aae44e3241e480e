"""`rpn_proposals` against torchvision's region proposal network."""

from math import inf, nan

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.models.detection.rpn import RegionProposalNetwork

from tests.support import compiler, routes
from tests.support.routes import compiled_only, reference
from tritonops import rpn_proposals
from tritonops._cases.nms.rpn import pyramid
from tritonops._core.tensors import moved
from tritonops.diagnostics.agreement import assert_same


def by_torchvision(
    objectness, deltas, anchors, image_sizes, anchors_per_level, pre_nms_top_n, post_nms_top_n,
    nms_threshold=0.7, score_threshold=0.0, min_size=1e-3,
):  # fmt: skip
    limits = ({"testing": pre_nms_top_n}, {"testing": post_nms_top_n})
    network = RegionProposalNetwork(None, None, 0.7, 0.3, 256, 0.5, *limits, nms_threshold, score_threshold).eval()
    network.min_size = min_size
    boxes = network.box_coder.decode(deltas.flatten(0, 1), [anchors] * len(deltas)).view_as(deltas)
    return network.filter_proposals(boxes, objectness, image_sizes.long().tolist(), anchors_per_level)


def check_against_torchvision(route, arguments):
    boxes, scores, counts = route(rpn_proposals, **arguments)
    expected = by_torchvision(**arguments)
    assert counts.tolist() == [len(image) for image in expected[0]]
    for padded, unpadded in zip((boxes, scores), expected, strict=True):
        for row, image in zip(padded, unpadded, strict=True):
            assert_same(row[: len(image)], image)
            assert not row[len(image) :].any()


@settings(max_examples=12)
@given(
    st.lists(st.integers(1, 40), min_size=2, max_size=3),
    st.integers(1, 30),
    st.integers(1, 50),
    st.sampled_from([{}, {"score_threshold": 0.6}, {"min_size": 10.0}, {"nms_threshold": 0.3}]),
)
def test_equals_torchvision(route, levels, before, after, options):
    check_against_torchvision(route, pyramid(2, levels, pre_nms_top_n=before, post_nms_top_n=after, **options))


def test_growth_is_capped_as_in_torchvision(route):
    arguments = pyramid(1, [6], nms_threshold=1.0, image_sizes=torch.tensor([[1e5, 1e5]]))
    arguments["deltas"][..., 2:] += 9
    check_against_torchvision(route, arguments)


@pytest.mark.parametrize(
    "levels", [[3000, 700, 90], pytest.param([201600, 50400, 12600, 3150, 819], marks=compiled_only)]
)
def test_many_blocks_equal_torchvision(route, levels):
    limit = 2000 if len(levels) == 5 else 100
    arguments = pyramid(1 + len(levels) // 5, levels, pre_nms_top_n=limit, post_nms_top_n=limit)
    arguments["objectness"] -= 5  # here distinct logits have distinct probabilities
    # In float64, torchvision's own `exp` and shifted coordinates decide no pair differently.
    check_against_torchvision(route, {k: v.double() if torch.is_tensor(v) else v for k, v in arguments.items()})
    torch.testing.assert_close(route(rpn_proposals, **arguments), reference(rpn_proposals, **arguments), rtol=0, atol=0)


def test_ties_go_to_the_lowest_index(route):
    anchors = torch.tensor([[2.0 * i, 0, 2 * i + 1, 1] for i in range(6)])
    boxes, _, counts = route(rpn_proposals, torch.zeros(1, 6), torch.zeros(1, 6, 4), anchors, [(9, 99)], [3, 3], 2, 5)
    assert (boxes[0, :, 0].tolist(), counts.tolist()) == ([0, 2, 6, 8, 0], [4])


@pytest.mark.parametrize("value", [nan, inf, -inf])
def test_a_non_finite_logit_takes_no_place(route, value):
    spoiled, without = pyramid(1, [30, 20]), pyramid(1, [30, 20])
    spoiled["objectness"][0, [3, 40]], without["objectness"][0, [3, 40]] = value, -50
    assert_same(route(rpn_proposals, **spoiled), reference(rpn_proposals, **without))


@pytest.mark.parametrize("value", [nan, inf, -inf])
def test_a_non_finite_delta_suppresses_nothing(route, value):
    anchors, deltas = torch.tensor([[0.0, 0, 8, 8]] * 2), torch.zeros(1, 2, 4)
    deltas[0, 0, 2] = value
    boxes, scores, counts = route(rpn_proposals, torch.tensor([[1.0, 0]]), deltas, anchors, [(8, 8)], [2], 2, 2)
    assert (boxes[0, 0].tolist(), scores.tolist(), counts.tolist()) == ([0, 0, 8, 8], [[0.5, 0]], [1])


@pytest.mark.slow
def test_changing_image_sizes_compile_each_kernel_once(kernel):
    with routes.recorded_launches(run=False), kernel.active() as launches:
        for cells in range(1, 20):
            rpn_proposals(**moved(pyramid(1 + cells % 2, [16 * cells, 4 * cells, cells]), kernel.device))
    assert set(compiler.compile_for("sm_90", compiler.described(launches)).values()) == {1}
