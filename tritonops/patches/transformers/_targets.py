"""A batch's objects as padded tensors. Their numbers are known on the host, so nothing here waits for the device."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
import transformers
from torch import Tensor

from tritonops._core.checks import check_values, checked_host_values

Annotations = Sequence[Mapping[str, Tensor]]


class Targets:
    """Each image has a slot for each of its objects, then padding. The last slot, `none`, is padding in all.

    Attributes:
        sizes: each image's number of objects; `counts` has them on the device.
        given_labels: `[B, slots]`. Transformers' matchers index by them, so a negative one counts from the end.
        labels: the same, each as one of the `classes`.
        boxes: `[B, slots, 4]`, if they were given.
    """

    def __init__(self, labels: Sequence[Tensor], classes: int, boxes: Sequence[Tensor] = ()) -> None:
        self.sizes, self.device = [len(image) for image in labels], labels[0].device
        self.none, self.total = max(self.sizes), sum(self.sizes)
        sizes, slots = np.array(self.sizes)[:, None], np.arange(self.none + 1)
        sources = np.where(slots < sizes, sizes.cumsum(0) - sizes + slots, self.total)
        table = self.uploaded(np.hstack([sizes, sources]))
        self.counts, self._sources = table[:, 0], table[:, 1:]

        given = self._padded(labels, labels[0].new_zeros(1))
        self.given_labels = given.long().clamp(-classes, classes - 1)
        check_values(self.given_labels == given, IndexError, f"class_labels must be from 0 to {classes - 1}")
        self.labels = self.given_labels % classes
        if boxes:
            if [len(image) for image in boxes] != self.sizes:
                raise ValueError("each image must have as many boxes as class_labels")
            self.boxes = self._padded(boxes, boxes[0].new_ones(1, 4))  # an area, so that no IoU is 0 / 0
            check_corners("a target's boxes", self.boxes)

    @classmethod
    def of(cls, annotations: Annotations, classes: int) -> "Targets":
        return cls([image["class_labels"] for image in annotations], classes, [image["boxes"] for image in annotations])

    def pair_counts(self, queries: int, groups: int) -> list[int]:
        """For each image, how many of the `queries` get an object."""
        return [groups * min(size, queries // groups) for size in self.sizes]

    def uploaded(self, integers: np.ndarray) -> Tensor:
        return checked_host_values("indices", torch.from_numpy(integers.astype(np.int64)), torch.int64, self.device)

    def _padded(self, images: Sequence[Tensor], padding: Tensor) -> Tensor:
        return torch.cat([*images, padding])[self._sources]


def corners(boxes: Tensor) -> tuple[Tensor, Tensor]:
    centre, size = boxes.chunk(2, -1)
    return centre.sub(size, alpha=0.5), centre.add(size, alpha=0.5)


def check_corners(name: str, boxes: Tensor) -> None:
    """As in Transformers, a negative side passes if rounding in the boxes' own type hides it."""
    low, high = corners(boxes.detach())
    check_values(high >= low, ValueError, f"{name} must be (cx, cy, w, h) with no NaN and no negative side")


def count_under_accelerate(objects: int, device: torch.device) -> Tensor | int:
    """What the losses of DETR and Mask2Former divide by: the mean over Accelerate's processes, over their number."""
    if transformers.utils.is_accelerate_available():
        from accelerate import PartialState
        from accelerate.utils import reduce

        if PartialState._shared_state:
            return (reduce(_as_tensor(objects, device)) / PartialState().num_processes).clamp(min=1)[0]
    return max(objects, 1)


def count_under_torch(objects: int, device: torch.device) -> Tensor | int:
    """What those of LW-DETR and RF-DETR divide by: the mean over the default process group."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return max(objects, 1)
    total = _as_tensor(objects, device)
    torch.distributed.all_reduce(total)
    return (total / torch.distributed.get_world_size()).clamp(min=1)[0]


def _as_tensor(objects: int, device: torch.device) -> Tensor:
    return torch.full((1,), objects, dtype=torch.float32, device=device)
