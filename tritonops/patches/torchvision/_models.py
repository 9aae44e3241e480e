"""Replacements for the detectors' `forward` in training, which check all images' boxes with one sync.

They leave torchvision's method to raise the error for a box without area.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritonops.patches.torchvision._matching import Targets, left_to_torchvision

Method = Callable[..., Any]


def trains(self: Any, images: Any, targets: Any = None) -> bool:
    """Targets of a wrong form are left for torchvision to refuse."""
    if not (self.training and isinstance(targets, list | tuple) and targets):
        return False
    return all(isinstance(target["boxes"], Tensor) and target["boxes"].shape[1:] == (4,) for target in targets)


def forward(rest: Method, original: Method, self: Any, images: Any, targets: Targets) -> Any:
    """`rest` is what the detector does after its transform and its check."""
    batch, resized = self.transform(images, targets)
    low, high = torch.cat([target["boxes"] for target in resized]).chunk(2, 1)
    if ((high > low) & (high - low).isfinite()).all():
        return rest(self, images, batch, resized)
    if (high <= low).any():
        return original(self, images, targets)
    with left_to_torchvision():
        return rest(self, images, batch, resized)


def of_rcnn(self: Any, images: Any, batch: Any, targets: Targets) -> Any:
    sizes = [tuple(image.shape[-2:]) for image in images]
    features = _features(self, batch)
    proposals, rpn_losses = self.rpn(batch, features, targets)
    found, head_losses = self.roi_heads(features, proposals, batch.image_sizes, targets)
    return self.eager_outputs(
        {**head_losses, **rpn_losses}, self.transform.postprocess(found, batch.image_sizes, sizes)
    )


def of_retinanet(self: Any, _images: Any, batch: Any, targets: Targets) -> Any:
    maps = list(_features(self, batch).values())
    return self.eager_outputs(self.compute_loss(targets, self.head(maps), self.anchor_generator(batch, maps)), [])


def of_fcos(self: Any, _images: Any, batch: Any, targets: Targets) -> Any:
    maps = list(_features(self, batch).values())
    cells = [level.shape[2] * level.shape[3] for level in maps]
    losses = self.compute_loss(targets, self.head(maps), self.anchor_generator(batch, maps), cells)
    return self.eager_outputs(losses, [])


def _features(self: Any, batch: Any) -> Any:
    features = self.backbone(batch.tensors)
    return OrderedDict({"0": features}) if isinstance(features, Tensor) else features
