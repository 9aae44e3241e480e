"""Costs and losses of masks that are read at random points, for Mask2Former and RF-DETR."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tritonops.patches.transformers._layers import widened
from tritonops.patches.transformers._matching import pairs_by_image
from tritonops.patches.transformers._targets import Targets


class TrueMasks:
    """The objects' masks, padded once for all layers. They are read with `grid_sample`'s `mode`."""

    def __init__(self, masks: Sequence[Tensor], targets: Targets, queries: int, groups: int, mode: str) -> None:
        if [len(image) for image in masks] != targets.sizes:
            raise ValueError("each image must have as many masks as class_labels")
        self.targets, self.mode = targets, mode
        masks = [image[:, None, None] if image.shape == (0,) else image for image in masks]  # as `torch.cat` allows
        height, width = (max(image.shape[axis] for image in masks) for axis in (1, 2))
        self.padded = masks[0].new_zeros(len(masks), max(targets.none, 1), height, width, dtype=torch.float32)
        self.images = []
        for padded, image, size in zip(self.padded, masks, targets.sizes, strict=True):
            self.images.append(padded[None, :, : image.shape[1], : image.shape[2]])
            self.images[-1][0, :size] = image
        # How many pairs each image gets is known beforehand, so listing them takes no sync.
        pairs = targets.pair_counts(queries, groups)
        self.pairs = targets.uploaded(np.hstack([[np.full(n, image), np.arange(n)] for image, n in enumerate(pairs)]))

    def costs(self, logits: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        """The cross-entropy and the Dice loss of all pairs, `[B, Q, slots]`, at each image's `points`."""
        with torch.autocast(logits.device.type, enabled=False):
            logits = _read(widened(logits.detach()), points)
            truth = self._read_each(points).to(logits.dtype).mT
            entropy = functional.softplus(logits).mean(-1, keepdim=True) - logits @ (truth / points.shape[1])
            scores = logits.sigmoid()
            return entropy, _dice(scores @ truth, scores.sum(-1, keepdim=True) + truth.sum(1, keepdim=True))

    def losses(self, logits: Tensor, owned: Tensor, choose_points: Callable[[Tensor], Tensor]) -> Tensor:
        """The sums of the same two over the matched pairs, at points that are chosen for each pair."""
        images, ranks = self.pairs
        queries, slots = (by_image[images, ranks] for by_image in pairs_by_image(owned, self.targets))
        logits = widened(logits[images, queries, None])
        with torch.no_grad():
            points = choose_points(logits)
            truth = _read(self.padded[images, slots, None], points, self.mode).to(logits.dtype)
        logits = _read(logits, points)
        entropy = functional.binary_cross_entropy_with_logits(logits, truth, reduction="none").mean(-1)
        scores = logits.sigmoid()
        return torch.cat([entropy, _dice((scores * truth).sum(-1), (scores + truth).sum(-1))], 1).sum(0)

    def _read_each(self, points: Tensor) -> Tensor:
        """For matching, Transformers spreads the points over an image's own size; for the loss, over the padded one."""
        if all(image.shape[2:] == self.padded.shape[2:] for image in self.images):
            return _read(self.padded, points, self.mode)
        return torch.cat([_read(image, own[None], self.mode) for image, own in zip(self.images, points, strict=True)])


def _read(maps: Tensor, points: Tensor, mode: str = "bilinear") -> Tensor:
    """`[N, C, H, W]` at `[N, P, 2]` in [0, 1] gives `[N, C, P]`."""
    grid = (2 * points - 1).to(maps.dtype)[:, :, None]
    return functional.grid_sample(maps, grid, mode, align_corners=False).squeeze(3)


def _dice(common: Tensor, total: Tensor) -> Tensor:
    return 1 - (2 * common + 1) / (total + 1)
