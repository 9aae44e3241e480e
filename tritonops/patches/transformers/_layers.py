"""The predictions of many layers as one tensor, beside their objects; and the way back to a loss for each layer."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops._core.checks import check_values
from tritonops._core.dtypes import compute_dtype
from tritonops.patches.transformers._targets import Targets, check_corners, corners

Outputs = Mapping[str, Any]
Losses = dict[str, Tensor]


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(compute_dtype(tensor))


def stacked(layers: Iterable[Outputs], key: str) -> Tensor:
    return widened(torch.stack([layer[key] for layer in layers]))


def one_or_nan(owned: Tensor, targets: Targets, groups: int) -> Tensor:
    """`[L]`, a factor for each layer's losses: NaN if an object went without a query since no cost of its is finite.

    Transformers pairs such an object all the same, and so gets a loss that isn't finite.
    """
    pairs = sum(targets.pair_counts(owned.shape[-1], groups))
    return torch.where((owned != targets.none).sum((1, 2)) == pairs, 1.0, torch.nan)


class Stack(NamedTuple):
    """Layers of one shape. `suffixes` end the names of their losses. `boxes` keep their type."""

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
    return [
        Stack(names, same, stacked(same, "logits"), torch.stack([layer["pred_boxes"] for layer in same]))
        for names, same in unzipped
    ]


class Matched:
    """Every query beside its object, all `[L, B, Q, ...]`, so that no shape depends on the matching.

    A query without an object is beside padding, and has the padding's box for its own: whatever it predicts, its box
    losses are 0. `groups` is the matcher's number of groups, or None if no matcher made the pairs.
    """

    def __init__(self, stack: Stack, targets: Targets, owned: Tensor, count: Tensor | int, groups: int | None) -> None:
        self.suffixes, self.layers, self.logits, boxes = stack
        self.targets, self.owned, self.count = targets, owned.expand(self.logits.shape[:3]), count
        self.matched = self.owned != targets.none
        self.true_boxes = targets.boxes.expand(len(self.layers), -1, -1, -1).gather(
            2, self.owned[..., None].expand_as(boxes)
        )
        paired = boxes.where(self.matched[..., None], 1)
        check_corners("pred_boxes", boxes if groups else paired)  # Transformers checks the boxes that it measures
        self.boxes = widened(paired)
        self._health = one_or_nan(self.owned, targets, groups) if groups else self.logits.new_ones(len(self.layers))

    def per_object(self, losses: Tensor) -> Tensor:
        """The sum for each of the first layers, over the number of objects."""
        return losses.flatten(1).sum(1) * self._share[: len(losses)]

    def one_hot(self, background: int, from_the_end: bool = False) -> Tensor:
        classes, count = classes_of(self.owned, self.targets, background, from_the_end), self.logits.shape[-1]
        if not from_the_end:
            check_values(classes >= 0, IndexError, f"class_labels must be from 0 to {count - 1}")
        return classes[..., None] == torch.arange(count, device=classes.device)

    @cached_property
    def overlaps(self) -> tuple[Tensor, Tensor]:
        """The IoU, which has no gradient, and the generalized IoU."""
        (low, high), (true_low, true_high) = corners(self.boxes), corners(self.true_boxes)
        common = _area((high.minimum(true_high) - low.maximum(true_low)).clamp(min=0))
        hull = _area(high.maximum(true_high) - low.minimum(true_low))
        union = _area(high - low) + _area(true_high - true_low) - common
        iou = common / union.where(union != 0, 1)
        return iou.detach(), iou - (hull - union) / hull.where(hull != 0, 1)

    @cached_property
    def _share(self) -> Tensor:
        return self._health.to(self.logits.dtype) / self.count


def classes_of(owned: Tensor, targets: Targets, background: int, from_the_end: bool = False) -> Tensor:
    """A negative label stays negative, unless it is to count `from_the_end`."""
    labels = (targets.labels if from_the_end else targets.given_labels).expand(len(owned), -1, -1).gather(2, owned)
    return labels.masked_fill_(owned == targets.none, background)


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
