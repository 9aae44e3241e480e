"""`hungarian_match` against its definition, in float64 and solved by SciPy."""

import pytest
import scipy.optimize
import torch
from torchvision.ops import box_convert, generalized_box_iou

from tests.support.routes import compiled_only, reference
from tritonops import hungarian_match
from tritonops._cases.assignment.hungarian import prediction


def by_definition(logits, boxes, labels, target_boxes, counts, class_cost="focal", alpha=0.25, gamma=2.0, cost_class=2):
    matches = torch.full((*logits.shape[:2], labels.shape[1]), -1)
    for layer, image in torch.cartesian_prod(*map(torch.arange, logits.shape[:2])).tolist():
        label, truth = labels[image, : counts[image]], target_boxes[image, : counts[image]].double()
        scores, box = logits[layer, image].double(), boxes[layer, image].double()
        p = scores.sigmoid()[:, label]
        focal = (1 - alpha) * p**gamma * (1 - p + 1e-8).log() - alpha * (1 - p) ** gamma * (p + 1e-8).log()
        cost = cost_class * (focal if class_cost == "focal" else -scores.softmax(1)[:, label])
        cost += 5 * torch.cdist(box, truth, p=1)
        cost -= 2 * generalized_box_iou(*(box_convert(each, "cxcywh", "xyxy") for each in (box, truth)))
        queries, targets = scipy.optimize.linear_sum_assignment(cost)
        matches[layer, image, targets] = torch.from_numpy(queries)
    return matches


OPTIONS = [{}, {"alpha": 0.7, "gamma": 0.5}, {"gamma": 0}, {"class_cost": "softmax", "cost_class": 8}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(
    ("layers", "queries", "counts", "classes"),
    [(1, 9, (4, 0, 11), 5), pytest.param(6, 300, (40, 7, 0, 1), 92, marks=compiled_only)],
)
def test_equals_the_definition(route, layers, queries, counts, classes, options):
    arguments = prediction((layers,), queries, counts, classes, **options)
    assert torch.equal(route(hungarian_match, **arguments), by_definition(**arguments))


@compiled_only
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("class_cost", ["focal", "softmax"])
def test_routes_agree_where_the_last_bit_decides(kernel, class_cost, dtype):
    """As in a fresh model, all queries are nearly the same."""
    arguments = prediction((3,), 100, (20, 20), 37, class_cost=class_cost)
    for name in "logits", "boxes":
        values = arguments[name].to(dtype)
        arguments[name] = values[:, :, :1] + 8 * torch.finfo(dtype).eps * values
    assert torch.equal(kernel(hungarian_match, **arguments), reference(hungarian_match, **arguments))


@pytest.mark.parametrize(("shift", "expected"), [(0.0, 0), (11.9, 0), (12.1, 1)])
def test_the_focal_cost_of_confident_half_logits_is_finite(route, shift, expected):
    """The two costs are -9 and 3, so a box that is 12 further off makes up for it."""
    logits, truth = torch.tensor([[[12.0], [-12]]]).half(), torch.ones(1, 1, 4)
    boxes = torch.tensor([[[1 + shift, 1, 1, 1], [1, 1, 1, 1]]])
    weights = {"cost_class": 1, "cost_bbox": 1, "cost_giou": 0}
    assert route(hungarian_match, logits, boxes, torch.tensor([[0]]), truth, [1], **weights).item() == expected


@pytest.mark.parametrize("class_cost", ["focal", "softmax"])
def test_what_is_not_finite_takes_no_part(route, class_cost):
    boxes = torch.tensor([[[0.2, 0.2, 0.1, 0.1], [0.5, 0.5, 0.1, 0.1], [0.8, 0.8, 0.1, 0.1]]])
    logits, labels = torch.zeros(1, 3, 2), torch.tensor([[0, 2, 1, 0]])
    truth = torch.cat([boxes, torch.full((1, 1, 4), torch.nan)], 1)
    logits[0, 0, 0] = torch.nan
    assert route(hungarian_match, logits, boxes, labels, truth, [4], class_cost=class_cost).tolist() == [[1, -1, 2, -1]]
