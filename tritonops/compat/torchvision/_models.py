"""Replacements for the detectors' `forward` in training, which check all images' boxes with one sync.

Each takes torchvision's method first, and leaves it to raise the error for a box without area.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritonops.compat.torchvision._matching import Targets

Method = Callable[..., Any]


def trains(self: Any, images: Any, targets: Any = None) -> bool:
    """Targets of a wrong form are left for torchvision to refuse."""
    if not (self.training and isinstance(targets, list | tuple) and targets):
        return False
    return all(isinstance(target["boxes"], Tensor) and target["boxes"].shape[1:] == (4,) for target in targets)


def of_rcnn(original: Method, self: Any, images: Any, targets: Targets) -> Any:
    sizes = [tuple(image.shape[-2:]) for image in images]
    batch, resized = self.transform(images, targets)
    if _lacks_area(resized):
        return original(self, images, targets)
    features = _features(self, batch)
    proposals, rpn_losses = self.rpn(batch, features, resized)
    found, head_losses = self.roi_heads(features, proposals, batch.image_sizes, resized)
    return self.eager_outputs(
        {**head_losses, **rpn_losses}, self.transform.postprocess(found, batch.image_sizes, sizes)
    )


def of_retinanet(original: Method, self: Any, images: Any, targets: Targets) -> Any:
    batch, resized = self.transform(images, targets)
    if _lacks_area(resized):
        return original(self, images, targets)
    maps = list(_features(self, batch).values())
    return self.eager_outputs(self.compute_loss(resized, self.head(maps), self.anchor_generator(batch, maps)), [])


def of_fcos(original: Method, self: Any, images: Any, targets: Targets) -> Any:
    batch, resized = self.transform(images, targets)
    if _lacks_area(resized):
        return original(self, images, targets)
    maps = list(_features(self, batch).values())
    cells = [level.shape[2] * level.shape[3] for level in maps]
    losses = self.compute_loss(resized, self.head(maps), self.anchor_generator(batch, maps), cells)
    return self.eager_outputs(losses, [])


def _lacks_area(targets: Targets) -> bool:
    boxes = torch.cat([target["boxes"] for target in targets])
    return bool((boxes[:, 2:] <= boxes[:, :2]).any())


def _features(self: Any, batch: Any) -> Any:
    features = self.backbone(batch.tensors)
    return OrderedDict({"0": features}) if isinstance(features, Tensor) else features
