"""`dense_box_loss` by hand and against Ultralytics' two box losses."""

from math import inf, log, nan

import pytest
import torch

from tests.support.routes import compiled_only, reference
from tests.support.ultralytics_utils import ultralytics_utils
from tritonops import dense_box_loss
from tritonops._cases.losses.dense_box import dense_head
from tritonops.diagnostics.agreement import assert_same

both_kinds = pytest.mark.parametrize("rotated", [False, True], ids=["upright", "rotated"])


def both_passes(arguments, function=dense_box_loss, names=("pred_bboxes", "pred_dist")):
    leaves = {name: arguments[name].clone().requires_grad_() for name in names}
    iou_loss, dfl_loss = function(**arguments | leaves)
    return (
        iou_loss.detach(),
        dfl_loss.detach(),
        *torch.autograd.grad(7.5 * iou_loss + 1.5 * dfl_loss, [*leaves.values()]),
    )


def widened(arguments):
    return {name: value.double() if torch.is_tensor(value) else value for name, value in arguments.items()}


def test_by_hand(route):
    """Concentric squares of sides 1.25 and 2.5. Each true distance is 3/4 in bin 1 and 1/4 in bin 2."""
    target = torch.tensor([[[-1.25, -1.25, 1.25, 1.25]]])
    logits, weight = torch.tensor([1.0, 4, 2, 1, 0]).log().repeat(1, 1, 4), torch.tensor([[2.0]])
    losses = route(dense_box_loss, target / 2, target, weight, logits, torch.zeros(1, 2))
    assert [loss.item() for loss in losses] == pytest.approx([2 * 0.75, 2 * (0.75 * log(2) + 0.25 * log(4))])
    assert [loss.item() for loss in route(dense_box_loss, target / 2, target, weight)] == pytest.approx([1.5, 0])


@both_kinds
def test_equals_ultralytics(route, rotated):
    losses = ultralytics_utils("loss")
    criterion = (losses.RotatedBboxLoss if rotated else losses.BboxLoss)(16)

    def theirs(pred_bboxes, target_bboxes, weights, pred_dist, anchor_points, min_variance):
        return criterion(
            pred_dist, pred_bboxes, anchor_points, target_bboxes, weights[..., None], 1, weights > 0, None, None
        )

    arguments = widened(dense_head(2, 45, rotated=rotated, min_variance=0.01))
    torch.testing.assert_close(route(both_passes, arguments), both_passes(arguments, theirs), rtol=1e-11, atol=1e-11)


@both_kinds
@pytest.mark.parametrize("poison", [nan, inf])
def test_anchors_without_weight_may_hold_anything(route, rotated, poison):
    arguments = dense_head(1, 40, rotated=rotated)
    expected, unused = route(both_passes, arguments), arguments["weights"] == 0
    for name in "pred_bboxes", "target_bboxes", "pred_dist":
        arguments[name][unused] = poison
    arguments["anchor_points"][unused[0]] = poison
    result = route(both_passes, arguments)
    torch.testing.assert_close(result, expected, rtol=0, atol=0)
    assert unused.any()
    assert not any(gradient[unused].any() for gradient in result[2:])


@both_kinds
def test_a_nan_target_with_a_weight_shows_in_both_losses(route, rotated):
    arguments = dense_head(1, 3, rotated=rotated, share=1)
    arguments["target_bboxes"][0, 1, 0] = nan
    iou_loss, dfl_loss, *gradients = route(both_passes, arguments)
    assert iou_loss.isnan()
    assert dfl_loss.isnan()
    assert [gradient[0].isnan().any(1).tolist() for gradient in gradients] == [[False, True, False]] * 2


@pytest.mark.parametrize(("name", "place"), [("pred_bboxes", 2), ("pred_dist", 3)])
def test_one_gradient_alone(route, name, place):
    arguments = dense_head(1, 9)
    assert_same(route(both_passes, arguments, names=[name])[2], reference(both_passes, arguments)[place])


def test_each_loss_can_be_scaled_in_place_and_used_alone(route):
    def only_the_second(arguments):
        logits = arguments["pred_dist"].clone().requires_grad_()
        _, loss = dense_box_loss(**arguments | {"pred_dist": logits})
        loss *= 1.5
        return torch.autograd.grad(loss, logits)[0]

    arguments = dense_head(1, 9)
    assert_same(route(only_the_second, arguments), reference(both_passes, arguments)[3])


@compiled_only
@both_kinds
def test_long_sums_agree_with_a_float64_run(route, rotated):
    arguments = dense_head(5, 8400, 2, rotated, share=1)
    assert_same(route(both_passes, arguments), reference(both_passes, widened(arguments)))
