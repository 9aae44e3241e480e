"""RT-DETR's attention core, and its criterion with all layers matched at once on the device."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import ultralytics
from torch import Tensor

from tritonops._core.checks import check_values
from tritonops._core.torch_private import has_hooks, hidden_from_dynamo
from tritonops.ops.attention import ms_deform_attn
from tritonops.ops.hungarian import hungarian_match
from tritonops.patches._attention import by_level
from tritonops.patches._engine import Refusal, is_stock
from tritonops.patches._upload import upload
from tritonops.patches.ultralytics._assigner import ordinary

Pairs = Sequence[tuple[Tensor, Tensor]]


def attention(
    value: Tensor, value_spatial_shapes: Any, sampling_locations: Tensor, attention_weights: Tensor
) -> Tensor:
    locations, weights = by_level(len(value_spatial_shapes), sampling_locations, attention_weights)
    return ms_deform_attn(value, torch.as_tensor(value_spatial_shapes), None, locations, weights)


@hidden_from_dynamo  # the sizes change with every batch
def forward(
    self: Any, pred_bboxes: Tensor, pred_scores: Tensor, batch: Mapping[str, Any], postfix: str = "",
    match_indices: Pairs | None = None,
) -> dict[str, Tensor]:  # fmt: skip
    self.device = device = pred_bboxes.device  # as the original does, for its subclass
    boxes, logits = (pred_bboxes, pred_scores) if self.aux_loss else (pred_bboxes[-1:], pred_scores[-1:])
    if match_indices is None:
        images, queries, objects = _matched(self.matcher, boxes, logits, batch)
    else:
        images, queries, objects = _given(match_indices, len(boxes), device)
    chosen = torch.arange(len(boxes), device=device)[:, None], images, queries
    found, wanted = boxes[chosen], batch["bboxes"][objects]
    if match_indices is None:
        # To Ultralytics a cost that isn't finite is 0, which is low. So it shows a diverged box that we'd avoid.
        found = found * torch.where(boxes.isfinite().flatten(2).all(2), 1, torch.nan).to(found.dtype)[:, images, None]
    labels = batch["cls"].new_full(logits.shape[:3], self.nc).index_put_(chosen, batch["cls"][objects])
    overlaps = ultralytics.models.utils.loss.bbox_iou(found.detach(), wanted)[..., 0].float()
    qualities = overlaps.new_zeros(logits.shape[:3]).index_put_(chosen, overlaps)

    *earlier, losses = (
        self._get_loss_class(*classes, len(images), postfix) | self._get_loss_bbox(*places, postfix)
        for classes, places in zip(
            zip(logits, labels, qualities, strict=True), zip(found, wanted, strict=True), strict=True
        )
    )
    if self.aux_loss:
        zero = torch.zeros((), device=device)
        for name in ("loss_class", "loss_bbox", "loss_giou"):
            losses[f"{name}_aux{postfix}"] = sum((layer[name + postfix] for layer in earlier), zero)
    return losses


def applies(
    self: Any, pred_bboxes: Tensor, pred_scores: Tensor, batch: Mapping[str, Any], postfix: str = "",
    match_indices: Pairs | None = None,
) -> bool:  # fmt: skip
    """We don't call the matcher, so its hooks wouldn't run."""
    matcher = self.matcher
    return (
        is_stock(matcher, ultralytics.models.utils.loss.HungarianMatcher, "forward")
        and not (has_hooks(matcher) or self.use_uni_match)
        and isinstance(pred_scores, Tensor)
        and any(batch["gt_groups"])
    )


@hidden_from_dynamo
def on_the_host(
    self: Any, pred_bboxes: Tensor, pred_scores: Tensor, gt_bboxes: Tensor, gt_cls: Tensor, gt_groups: Sequence[int]
) -> Pairs:
    """The matcher's own result, for a criterion that we leave to Ultralytics. Only the pairs cross to the host."""
    batch = {"cls": gt_cls, "bboxes": gt_bboxes, "gt_groups": gt_groups}
    _, queries, objects = _matched(self, pred_bboxes[None], pred_scores[None], batch)
    is_sound = ordinary(gt_cls, gt_cls >= 0, pred_scores.shape[2], pred_bboxes, pred_scores, gt_bboxes)
    queries, objects, sound = torch.cat([queries, objects, is_sound.long().expand_as(queries)]).cpu()
    if not sound.all():  # to Ultralytics such a cost is 0
        raise Refusal
    counts = [min(size, pred_scores.shape[1]) for size in gt_groups]
    return [*zip(queries.split(counts), objects.split(counts), strict=True)]


def has_objects(
    self: Any, pred_bboxes: Tensor, pred_scores: Any, gt_bboxes: Tensor, gt_cls: Tensor, gt_groups: Sequence[int]
) -> bool:
    return any(gt_groups) and not getattr(self, "with_mask", False)


def _matched(matcher: Any, boxes: Tensor, logits: Tensor, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
    """The P pairs' images `[P]`, queries `[layers, P]` and rows of the batch's objects `[layers, P]`."""
    sizes, count, device = np.array(batch["gt_groups"])[:, None], logits.shape[2], logits.device
    labels, classes = batch["cls"], logits.shape[3]
    check_values((labels >= 0) & (labels < classes), IndexError, f"cls must be from 0 to {classes - 1}")
    slots = np.arange(sizes.max())
    table = upload(np.hstack([sizes, np.where(slots < sizes, sizes.cumsum(0) - sizes + slots, 0)]), torch.int64, device)
    counts, rows, gains = table[:, 0], table[:, 1:], matcher.cost_gain
    queries = hungarian_match(
        logits, boxes, labels[rows], batch["bboxes"][rows], counts,
        cost_class=gains["class"], cost_bbox=gains["bbox"], cost_giou=gains["giou"],
        class_cost="focal" if matcher.use_fl else "softmax", alpha=matcher.alpha, gamma=matcher.gamma,
    )  # fmt: skip
    # Objects without a query go last. If costs aren't finite some are among the pairs, and take the last query.
    queries, order = (queries % (count + 1)).sort(stable=True)
    images, ranks = upload(np.array(np.nonzero(slots < sizes.clip(max=count))), torch.int64, device)
    return images, queries[:, images, ranks].clamp(max=count - 1), rows[images, order[:, images, ranks]]


def _given(pairs: Pairs, layers: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The denoising queries' pairs come from the host, and are the same in all layers."""
    images = np.repeat(np.arange(len(pairs)), [len(queries) for queries, _ in pairs])
    queries, objects = (
        upload(torch.cat(side), torch.int64, device).expand(layers, -1) for side in zip(*pairs, strict=True)
    )
    return upload(images, torch.int64, device), queries, objects
