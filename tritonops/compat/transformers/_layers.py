"""The predictions of many layers as one tensor, beside their objects; and the way back to a loss for each layer."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops._core.dtypes import compute_dtype
from tritonops.compat.transformers._targets import Targets

Outputs = Mapping[str, Any]
Losses = dict[str, Tensor]


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(compute_dtype(tensor))


def stacked(layers: Iterable[Outputs], key: str) -> Tensor:
    return widened(torch.stack([layer[key] for layer in layers]))


def one_or_nan(sound: Tensor, *predicted: Tensor) -> Tensor:
    """`[L]`, a factor for each layer's losses. A matcher passes over what isn't finite, which would hide it."""
    for tensor in predicted:
        sound = sound & tensor.detach().flatten(1).sum(1, dtype=compute_dtype(tensor)).isfinite()
    return torch.where(sound, 1.0, torch.nan)


class Stack(NamedTuple):
    """Layers of one shape. `suffixes` end the names of their losses."""

    suffixes: tuple[str, ...]
    layers: tuple[Outputs, ...]
    logits: Tensor
    boxes: Tensor


def stacks(layers: Mapping[str, Outputs]) -> list[Stack]:
    """Usually one. A loss that only some layers have is for the first few: D-FINE's go to the front."""
    by_shape = defaultdict(list)
    for suffix, layer in sorted(layers.items(), key=lambda item: "pred_corners" not in item[1]):
        by_shape[layer["logits"].shape].append((suffix, layer))
    unzipped = (zip(*members, strict=True) for members in by_shape.values())
    return [Stack(names, same, stacked(same, "logits"), stacked(same, "pred_boxes")) for names, same in unzipped]


class Matched:
    """Every query beside its object, all `[L, B, Q, ...]`. One without an object is beside padding.

    Losses are computed for all queries and then masked, so that no shape depends on the matching.
    """

    def __init__(self, stack: Stack, targets: Targets, owned: Tensor, count: Tensor | int) -> None:
        self.suffixes, self.layers, self.logits, self.boxes = stack
        self.targets, self.owned, self.count = targets, owned.expand(self.logits.shape[:3]), count
        self.matched = self.owned != targets.none
        self.health = one_or_nan(targets.sound, self.logits, self.boxes)
        self.true_boxes = targets.boxes.expand(len(self.layers), -1, -1, -1).gather(
            2, self.owned[..., None].expand_as(self.boxes)
        )

    def per_object(self, losses: Tensor) -> Tensor:
        """The sum for each of the first layers, over the number of objects."""
        return losses.flatten(1).sum(1) * self._share[: len(losses)]

    def one_hot(self, background: int) -> Tensor:
        classes = classes_of(self.owned, self.targets, background)
        return classes[..., None] == torch.arange(self.logits.shape[-1], device=classes.device)

    @cached_property
    def overlaps(self) -> tuple[Tensor, Tensor]:
        """The IoU, which has no gradient, and the generalized IoU."""
        (low, high), (true_low, true_high) = corners(self.boxes), corners(self.true_boxes)
        common = _area((high.minimum(true_high) - low.maximum(true_low)).clamp(min=0))
        hull = _area(high.maximum(true_high) - low.minimum(true_low))
        union = _area(high - low) + _area(true_high - true_low) - common
        iou = common / union
        return iou.detach(), iou - (hull - union) / hull

    @cached_property
    def _share(self) -> Tensor:
        return self.health.to(self.logits.dtype) / self.count


def classes_of(owned: Tensor, targets: Targets, background: int) -> Tensor:
    labels = targets.labels.expand(len(owned), -1, -1).gather(2, owned)
    return labels.masked_fill_(owned == targets.none, background)


def corners(boxes: Tensor) -> tuple[Tensor, Tensor]:
    centre, size = boxes.chunk(2, -1)
    return centre.sub(size, alpha=0.5), centre.add(size, alpha=0.5)


def _area(size: Tensor) -> Tensor:
    width, height = size.unbind(-1)  # the backward pass of `prod` syncs
    return width * height


def by_layer(suffixes: Sequence[str], losses: Losses) -> dict[str, Losses]:
    """Splits each `[L]` into scalars. Unlike those of `unbind`, these may be scaled in place, as Mask2Former does."""
    layers: dict[str, Losses] = {suffix: {} for suffix in suffixes}
    for name, values in losses.items():
        for suffix, value in zip(suffixes, values.unsafe_split(1), strict=False):
            layers[suffix][name + suffix] = value.squeeze(0)
    return layers
