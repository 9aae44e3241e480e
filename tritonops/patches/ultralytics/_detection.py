"""The criteria for upright and oriented boxes, each with one sync. Segmentation and pose build on the first."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import ultralytics
from torch import Tensor
from torch.nn.functional import pad

from tritonops._core.torch_private import hidden_from_dynamo
from tritonops.patches._engine import is_stock
from tritonops.patches._upload import upload
from tritonops.patches.ultralytics._assigner import ordinary, with_verdict
from tritonops.patches.ultralytics._targets import by_image

Tensors = Mapping[str, Any]
MIN_ROTATED_SIDE = 2  # pixels; Ultralytics drops thinner objects
SQUARENESS_WIDTH = 3  # of the bell over an object's log aspect ratio that weighs its angle


class _Head(NamedTuple):
    """A head's outputs as `[B, A, channels]`, and its grid."""

    distances: Tensor
    logits: Tensor
    anchors: Tensor
    strides: Tensor
    image_size: Tensor  # (height, width)

    @classmethod
    def of(cls, criterion: Any, preds: Tensors) -> "_Head":
        maps, logits = preds["feats"], preds["scores"].mT.contiguous()
        image_size = upload(maps[0].shape[2:], logits.dtype, logits.device) * criterion.stride[0]
        anchors, strides = ultralytics.utils.loss.make_anchors(maps, criterion.stride, 0.5)
        return cls(preds["boxes"].mT.contiguous(), logits, anchors, strides, image_size)


class _Judged(NamedTuple):
    terms: list[Tensor]  # box, class and distance, each times its gain
    foreground: Tensor
    objects: Tensor
    targets: Tensor  # in pixels
    scores: Tensor
    total: Tensor


@hidden_from_dynamo  # the sizes change with every batch
def upright(self: Any, preds: Tensors, batch: Tensors, **assign_kwargs: Any) -> tuple[Any, ...]:
    head = _Head.of(self, preds)
    boxes = self.bbox_decode(head.anchors, head.distances)
    labels, centred = _objects(head, boxes, batch, 4)
    judged = _judge(self, head, boxes, head.strides, labels, ultralytics.utils.loss.xywh2xyxy(centred), assign_kwargs)
    assigned = judged.foreground, judged.objects, judged.targets, head.anchors, head.strides
    return assigned, *_reported(self, judged.terms)


@hidden_from_dynamo
def oriented(self: Any, preds: Tensors, batch: Tensors) -> tuple[Tensor, dict[str, Tensor]]:
    head = _Head.of(self, preds)
    boxes = self.bbox_decode(head.anchors, head.distances, preds["angle"].mT.contiguous())
    labels, objects = _objects(head, boxes, batch, 5)
    judged = _judge(self, head, boxes, pad(head.strides.expand(-1, 4), (0, 1), value=1), labels, objects, {})
    losses, named = _reported(self, [*judged.terms, _angle_loss(boxes[..., 4], judged) * self.hyp.angle])
    return losses * len(boxes), named


def has_stock_box_loss(self: Any, preds: Tensors, batch: Tensors) -> bool:
    """Ultralytics doesn't call an oriented box loss without foreground, so a user's may not expect that."""
    return is_stock(self.bbox_loss, ultralytics.utils.loss.RotatedBboxLoss, "forward")


def _objects(head: _Head, predicted: Tensor, batch: Tensors, numbers: int) -> tuple[Tensor, Tensor]:
    """Labels `[B, G, 1]`, and boxes `[B, G, numbers]` by centre and size in pixels."""
    images, _, classes = head.logits.shape
    owners, labels, boxes = (batch[key].to(head.logits.device) for key in ("batch_idx", "cls", "bboxes"))
    count = owners.numel()
    if labels.numel() != count or boxes.numel() != count * numbers:
        raise ValueError(f"each of batch_idx must have one of cls and {numbers} numbers of bboxes")
    boxes = boxes.reshape(count, numbers).float()
    pixels = boxes[:, :4] * head.image_size.flip(0).repeat(2)
    kept = pixels[:, 2:].amin(1) >= MIN_ROTATED_SIDE if numbers == 5 else None
    rows = torch.cat([labels.reshape(count, 1).float(), pixels, boxes[:, 4:]], 1)
    real = pixels[:, :2].sum(1) > 0 if kept is None else kept  # a row whose corners add up to 0 or less is padding
    # Scores that aren't finite need no test here, since they show in the class loss.
    question = ordinary(rows[:, 0], real, classes, predicted, rows)
    padded, is_ordinary = by_image(rows, owners.flatten(), images, kept, question)
    return with_verdict(padded[..., :1], is_ordinary), padded[..., 1:]


def _judge(
    self: Any, head: _Head, boxes: Tensor, to_pixels: Tensor, labels: Tensor, objects: Tensor, extra: Tensors
) -> _Judged:
    """The criterion's members are called as they are, so that a user's own, and those that we lack, keep working."""
    predicted = head.logits.detach().sigmoid(), (boxes.detach() * to_pixels).to(objects.dtype)
    real = (objects.sum(2, keepdim=True) > 0).to(objects.dtype)
    _, targets, scores, foreground, indices = self.assigner(
        *predicted, head.anchors * head.strides, labels, objects, real, **extra
    )
    total = scores.sum().clamp(min=1)
    entropies = self.bce(head.logits, scores.to(head.logits.dtype))
    classes = (entropies if self.class_weights is None else entropies * self.class_weights).sum() / total
    overlap, distance = self.bbox_loss(
        head.distances, boxes, head.anchors, targets / to_pixels, scores, total, foreground, head.image_size,
        head.strides,
    )  # fmt: skip
    terms = [overlap * self.hyp.box, classes.float() * self.hyp.cls, distance * self.hyp.dfl]
    return _Judged(terms, foreground, indices, targets, scores, total)


def _angle_loss(angles: Tensor, judged: _Judged) -> Tensor:
    """ProbIoU can't see a square's angle, so this term weighs the squarest most. Quarter turns are free."""
    widths, heights, wanted = judged.targets[..., 2:].unbind(-1)
    squareness = (((widths + 1e-9) / (heights + 1e-9)).log().square() / -(SQUARENESS_WIDTH**2)).exp()
    errors = (2 * torch.where(judged.foreground, angles - wanted, 0)).sin().square()
    return (errors * squareness * judged.scores.sum(-1)).sum() / judged.total


def _reported(self: Any, terms: list[Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
    """Not `stack`: a user's box loss may give plain numbers."""
    losses = torch.zeros(len(terms), device=self.device)
    for index, term in enumerate(terms):
        losses[index] = term
    return losses, dict(zip(self.loss_names, losses.detach(), strict=False))
