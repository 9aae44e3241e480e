"""Ultralytics' smallest models, batches and head outputs for them, and a criterion's step."""

import contextlib
import copy
import functools

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import tritonops
from tests.support.routes import operators_run
from tests.support.ultralytics_sandbox import import_ultralytics

ultralytics = import_ultralytics()

CLASSES, HEIGHT, WIDTH = 3, 96, 128
RT_DETR = "yolov8n-rtdetr"
_KINDS = {"obb": "OBBModel", "seg": "SegmentationModel", "pose": "PoseModel", "rtdetr": "RTDETRDetectionModel"}


@functools.cache
def _built(name):
    torch.manual_seed(0)
    kind = getattr(ultralytics.nn.tasks, _KINDS.get(name.partition("-")[2], "DetectionModel"))
    return kind(f"{name}.yaml", nc=CLASSES, verbose=False).train()


def build(name, **settings):
    """Shares its layers with all models of that name, but has its own settings and criterion."""
    model = copy.copy(_built(name))
    model.nc, model.args = CLASSES, ultralytics.cfg.get_cfg(overrides=settings)
    model.criterion = model.init_criterion()
    return model


def batch(name, objects=(3, 0, 2), overlap=True):
    draw = functools.partial(torch.rand, generator=torch.Generator().manual_seed(1))
    total, grid = sum(objects), (HEIGHT // 4, WIDTH // 4)
    boxes = torch.cat([0.3 + 0.4 * draw(total, 2), 0.35 + 0.2 * draw(total, 2), draw(total, int("obb" in name))], 1)
    points = boxes[:, None, :2] + 0.3 * (draw(total, 17, 2) - 0.5)
    return {
        "img": draw(len(objects), 3, HEIGHT, WIDTH),
        "batch_idx": torch.arange(len(objects)).repeat_interleave(torch.tensor(objects)).float(),
        "cls": (CLASSES * draw(total, 1)).floor(),
        "bboxes": boxes,
        "masks": torch.stack([((n + 1) * draw(grid)).floor() for n in objects])
        if overlap
        else draw(total, *grid).round(),
        "sem_masks": (CLASSES * draw(len(objects), *grid)).floor(),
        "keypoints": torch.cat([points, (3 * draw(total, 17, 1)).floor()], 2),
    }


@functools.cache
def outputs(name, images=3):
    """A head's, drawn at random: an untrained one predicts the same everywhere, which makes ties."""
    with torch.no_grad():
        real = _built(name)(torch.zeros(images, 3, HEIGHT, WIDTH))
    generator = torch.Generator().manual_seed(2)
    drawn = tree_map_only(torch.Tensor, lambda t: torch.randn(t.shape, generator=generator), real)
    for head in (drawn["one2many"], drawn["one2one"]) if "one2one" in drawn else (drawn,):
        if head["boxes"].shape[1] == 4:
            head["boxes"] = 2 + 0.3 * head["boxes"]
        else:  # a distribution, around 2 cells
            head["boxes"] -= (torch.arange(16.0) - 2).abs().repeat(4)[:, None]
    return drawn


def step(criterion, predictions, targets):
    """The losses, those for the log, and the gradient of each prediction that has one."""
    predictions = tree_map_only(torch.Tensor, lambda t: t.clone().requires_grad_(), predictions)
    given = tree_map_only(torch.Tensor, torch.clone, targets)
    losses, logged = criterion(predictions, given)
    # Unequal weights, so that no two terms can swap their gradients.
    (losses * torch.arange(1, len(losses) + 1, device=losses.device)).sum().backward()
    torch.testing.assert_close(given, targets, rtol=0, atol=0)
    gradients = {index: leaf.grad for index, leaf in enumerate(tree_leaves(predictions)) if leaf.grad is not None}
    return losses.detach(), logged, gradients


def assert_same_step(actual, expected, tolerance=1e-4):
    assert list(actual[1]) == list(expected[1])
    torch.testing.assert_close(actual[:2], expected[:2], rtol=tolerance, atol=1e-6)
    assert actual[2].keys() == expected[2].keys()
    for key, gradient in expected[2].items():
        assert (actual[2][key].float() - gradient.float()).norm() <= tolerance * gradient.float().norm(), key


@contextlib.contextmanager
def patched():
    """Yields how often each of our operators has run."""
    with tritonops.patch_ultralytics(), operators_run() as ran:
        yield ran
