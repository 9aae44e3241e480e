"""A small result doesn't hold a batch or a workspace, which keeping or pickling it would drag along."""

import pickle

import pytest
import torch

import tritonops
from tests.support.memory import assert_holds_little
from tests.support.routes import reference
from tests.support.table import run, samples
from tritonops.compat import mmcv
from tritonops.compat.ultralytics import non_max_suppression
from tritonops.diagnostics.machine import best_device
from tritonops.kernels.nms._results import SLACK
from tritonops.ops._unpadded import unpadded


@samples(lambda entry, sample: not sample.large)
def test_the_references_results_hold_only_themselves(entry, sample):
    """`test_kernel_equals_reference` asks the like of the kernels, which saves running them twice."""
    assert_holds_little(run(reference, entry, sample.make()))


@pytest.mark.parametrize("end2end", [False, True])
def test_one_images_detection_pickles_alone(route, end2end):
    prediction = torch.zeros(4, 300, 6) if end2end else torch.zeros(4, 6, 300)
    (prediction if end2end else prediction.mT)[1, 7] = torch.tensor([5, 5, 9, 9, 0.9, 0])
    with route.active(launches=not end2end):
        found = non_max_suppression(prediction.to(route.device), return_idxs=True)
    assert [len(image) for image in found[0]] == [0, 1, 0, 0]
    assert_holds_little(found)
    assert len(pickle.dumps(found[0][1])) < 500


def test_a_lone_survivor_leaves_the_candidates_behind(route):
    boxes, scores = torch.tensor([[0.0, 0, 4, 4]]).repeat(3 * SLACK, 1), torch.linspace(0.5, 0.9, 3 * SLACK)
    boxes, scores = boxes.to(route.device), scores.to(route.device)
    with route.active():
        kept, soft = tritonops.nms(boxes, scores, 0.5), mmcv.soft_nms(boxes, scores)
    assert kept.tolist() == soft[1].tolist() == [3 * SLACK - 1]
    assert_holds_little((kept, soft))


@pytest.mark.parametrize("sizes", [[], [2], [3, 0, 1, 1, 3], [0, 0, 0]])
@pytest.mark.parametrize("shape", [(3,), (3, 2), (0, 2)])
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_unpadding(sizes, shape, needs_gradient):
    padded = torch.rand(len(sizes), *shape, device=best_device(), requires_grad=needs_gradient)
    sizes = [min(size, shape[0]) for size in sizes]
    images = unpadded(padded, sizes)
    torch.testing.assert_close(
        images, [image[:size] for image, size in zip(padded, sizes, strict=True)], rtol=0, atol=0
    )
    assert all(image.requires_grad == needs_gradient for image in images)
    assert_holds_little(images)
    if needs_gradient and sizes:
        (gradient,) = torch.autograd.grad(torch.cat(images).sum(), padded)
        assert all(
            image[:size].eq(1).all() and not image[size:].any() for image, size in zip(gradient, sizes, strict=True)
        )
