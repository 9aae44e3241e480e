"""On odd values, a patched criterion does as Transformers' own: the same losses, an error, or NaN."""

import copy
import functools
from math import inf, nan
from unittest import mock

import pytest
import torch

pytest.importorskip("transformers")

from transformers.loss.loss_for_object_detection import HungarianMatcher, ImageLoss

import tritonops
from tests.support.transformers_models import CLASSES, criterion_call, patched
from tritonops._core import checks
from tritonops._core.tensors import map_tensors, tensors_in

LOWEST = torch.finfo(torch.float32).min
WITH_BOXES = [f"{name}ForObjectDetection" for name in ("Detr", "DeformableDetr", "RTDetr", "DFine", "LwDetr")]
WITH_BOXES += ["DetrForSegmentation", "RfDetrForInstanceSegmentation"]
FAMILIES = [*WITH_BOXES, "Mask2FormerForUniversalSegmentation"]
PREDICTIONS = {"logits", "pred_boxes", "pred_masks", "pred_corners", "masks_queries_logits", "class_queries_logits"}
recorded_call = functools.cache(criterion_call)


def outcome(criterion, args, kwargs):
    """The losses and the gradients, "not finite" or "error"."""
    args, kwargs = map_tensors(torch.clone, (args, kwargs))
    leaves = [t.requires_grad_() for layer in layers_of(args, kwargs) for key, t in layer.items() if key in PREDICTIONS]
    torch.manual_seed(3)
    try:
        losses = criterion(*args, **kwargs)
    except (IndexError, RuntimeError, ValueError):
        return "error"
    total = sum(losses.values())
    return (losses, torch.autograd.grad(total, leaves, materialize_grads=True)) if total.isfinite() else "not finite"


def layers_of(args, kwargs):
    last = args[0] if args else kwargs
    others = ("auxiliary_outputs", "auxiliary_predictions", "dn_auxiliary_outputs")
    return [last, *(last[key][0] for key in others if last.get(key))]


def assert_same_outcome(criterion, args, kwargs, may_be_finite=False):
    expected = outcome(criterion, args, kwargs)
    with patched() as ran:
        actual = outcome(criterion, args, kwargs)
    assert ran or expected == "error"
    if isinstance(expected, str):
        assert actual == expected or (may_be_finite and expected == "not finite" and actual != "error")
    else:
        assert not isinstance(actual, str), actual
        torch.testing.assert_close(actual[0], expected[0], rtol=1e-4, atol=1e-5)
        for ours, theirs in zip(actual[1], expected[1], strict=True):
            torch.testing.assert_close(
                ours.where(theirs.isfinite(), theirs), theirs, rtol=1e-3, atol=1e-4, equal_nan=True
            )
    return expected


@pytest.mark.parametrize(("masked", "width"), [(LOWEST, 0.2), (-inf, 0.2), (0.0, -1e-9)])
def test_a_masked_class_and_a_side_that_rounding_hides(route, masked, width):
    criterion = ImageLoss(HungarianMatcher(), 2, 0.1, ["labels", "boxes", "cardinality"]).to(route.device)
    boxes = torch.tensor([[[0.5, 0.5, 0.3, 0.3], [0.2, 0.2, 0.1, 0.1]]])
    outputs = {"logits": torch.tensor([[[0, masked, 0]] * 2]), "pred_boxes": boxes}
    targets = [{"class_labels": torch.tensor([0]), "boxes": torch.tensor([[0.5, 0.5, width, 0.2]])}]
    expected = copy.deepcopy(criterion).cpu()(outputs, targets)
    assert all(loss.isfinite() for loss in expected.values())
    with tritonops.patch_transformers():
        torch.testing.assert_close(route(criterion, outputs, targets), expected)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("value", [LOWEST, -inf, inf, nan])
def test_an_odd_prediction(name, value):
    """Each is planted in the image without objects, where no matching would choose it."""
    criterion, *arguments = recorded_call(name)
    places = [(index, key) for index, layer in enumerate(layers_of(*arguments)) for key in PREDICTIONS & layer.keys()]
    assert len(places) >= 4
    for index, key in sorted(places):
        args, kwargs = copy.deepcopy(arguments)
        prediction = layers_of(args, kwargs)[index][key]
        prediction[1, -2:, 0] = value
        # The limit of a loss may be finite where Transformers multiplies 0 by infinity.
        assert_same_outcome(criterion, args, kwargs, may_be_finite="logits" in key and value == value)


@pytest.mark.parametrize("name", WITH_BOXES)
@pytest.mark.parametrize("width", [-1e-9, -0.1, nan, inf])
def test_an_odd_target_box(name, width):
    criterion, args, kwargs = copy.deepcopy(recorded_call(name))
    args[1][0]["boxes"][1, 2] = width
    expected = assert_same_outcome(criterion, args, kwargs)
    assert isinstance(expected, str) == (width != -1e-9)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("label", [-99, -1, CLASSES, 99, 0.5])
def test_an_odd_label(name, label):
    criterion, args, kwargs = copy.deepcopy(recorded_call(name))
    holder, key = (args[1][0], "class_labels") if args else (kwargs["class_labels"], 0)
    holder[key] = torch.tensor([0, label, 1])
    assert_same_outcome(criterion, args, kwargs)


def test_the_label_that_cross_entropy_leaves_out():
    criterion, draw = ImageLoss(HungarianMatcher(), 120, 0.1, ["labels", "boxes"]), torch.rand
    torch.manual_seed(0)
    outputs = {"logits": draw(1, 4, 121), "pred_boxes": draw(1, 4, 4)}
    targets = [{"class_labels": torch.tensor([3, -100]), "boxes": draw(2, 4)}]
    assert tensors_in(assert_same_outcome(criterion, (outputs, targets), {}))


def test_a_label_that_is_no_class_is_named(route):
    criterion, args, _ = copy.deepcopy(recorded_call("DeformableDetrForObjectDetection"))
    args[1][0]["class_labels"][1] = CLASSES
    with patched(), route.active(launches=False), pytest.raises(IndexError, match="class_labels must be from 0 to 4"):
        criterion(*args)  # on the CPU, since a failed assertion would end this process's use of a GPU


def test_a_gpu_gets_an_assertion_and_is_not_waited_for():
    holds = mock.NonCallableMock(spec=["all"])
    holds.all.return_value = verdict = mock.NonCallableMock(spec=["device"], device=torch.device("cuda"))
    with mock.patch.object(checks, "assert_later") as assertion:
        checks.check_values(holds, IndexError, "no class")
    assertion.assert_called_once_with(verdict, "no class")


def test_masks_and_labels_that_differ_in_number_are_refused():
    criterion, _, kwargs = copy.deepcopy(recorded_call("Mask2FormerForUniversalSegmentation"))
    kwargs["mask_labels"][0] = kwargs["mask_labels"][0][:1]
    assert assert_same_outcome(criterion, (), kwargs) == "error"
