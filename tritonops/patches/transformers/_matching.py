"""Giving objects to queries. Each function returns `owned`, `[..., B, Q]`: each query's slot, or `targets.none`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritonops._core.torch_private import hidden_from_dynamo
from tritonops.ops.hungarian import hungarian_match
from tritonops.ops.linear_assignment import linear_sum_assignment
from tritonops.patches.transformers._targets import Annotations, Targets, check_corners


def by_boxes(matcher: Any, logits: Tensor, boxes: Tensor, targets: Targets, groups: int = 1, **options: Any) -> Tensor:
    """Each of the `groups` of queries gets all objects. `options` go to `hungarian_match`."""
    scores, places = _in_groups(logits, groups), _in_groups(boxes, groups)
    weights = {"cost_class": matcher.class_cost, "cost_bbox": matcher.bbox_cost, "cost_giou": matcher.giou_cost}
    queries = hungarian_match(scores, places, targets.labels, targets.boxes, targets.counts, **weights, **options)
    slots = torch.arange(targets.none + 1, device=queries.device).expand_as(queries)
    return _owned(queries, slots, logits.shape[-2], targets)


@hidden_from_dynamo  # its shapes change with every batch
def on_the_host(
    class_cost: Callable[[Any], dict[str, Any]], self: Any, outputs: Mapping[str, Any], targets: Annotations
) -> list[tuple[Tensor, Tensor]]:
    """A matcher's own result: each image's queries, rising, and their objects. Only these cross to the host."""
    logits, boxes = outputs["logits"], outputs["pred_boxes"]
    padded = Targets.of(targets, logits.shape[-1])
    check_corners("pred_boxes", boxes)
    owned = by_boxes(self, logits, boxes, padded, **class_cost(self)).cpu()
    pairs = [(queries, image[queries]) for image in owned for queries in (image != padded.none).nonzero().unbind(1)]
    if [len(queries) for queries, _ in pairs] != padded.pair_counts(owned.shape[1], 1):
        raise ValueError("some object has no query of finite cost")
    return pairs


def by_cost(cost: Tensor, targets: Targets, groups: int = 1) -> Tensor:
    """`cost` is `[B, Q, slots]`."""
    queries, slots = linear_sum_assignment(_in_groups(cost, groups), column_counts=targets.counts)
    return _owned(queries, slots, cost.shape[-2], targets)


def by_denoising(meta: Mapping[str, Any], queries: int, targets: Targets) -> Tensor:
    """A denoising query was made from an object. The model lists each image's, copy after copy of its objects."""
    copies, sizes = meta["dn_num_group"], targets.sizes
    if [len(image) for image in meta["dn_positive_idx"]] != [copies * size for size in sizes]:
        raise ValueError("dn_positive_idx must have dn_num_group queries for each object")
    pairs = np.hstack([[np.full(copies * n, image), np.tile(np.arange(n), copies)] for image, n in enumerate(sizes)])
    images, slots = targets.uploaded(pairs)
    owned = slots.new_full((len(sizes), queries), targets.none)
    return owned.index_put_((images, torch.cat(meta["dn_positive_idx"])), slots)


def pairs_by_image(owned: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
    """Each image's matched queries come first, rising, as SciPy lists them; and their slots, or 0. Both `[B, Q]`."""
    unmatched, queries = (owned == targets.none).byte().sort(stable=True)
    return queries, owned.gather(-1, queries).masked_fill_(unmatched.view(torch.bool), 0)


def _in_groups(predicted: Tensor, groups: int) -> Tensor:
    """`[..., B, Q, n]` as `[..., groups, B, Q // groups, n]`. Queries that are left over take no part."""
    size = predicted.shape[-2] // groups
    if not size:
        raise ValueError(f"{predicted.shape[-2]} queries can't make {groups} groups")
    return predicted.detach()[..., : groups * size, :].unflatten(-2, (groups, size)).transpose(-3, -4)


def _owned(queries: Tensor, slots: Tensor, count: int, targets: Targets) -> Tensor:
    """Undoes `_in_groups` for pairs `[..., groups, B, n]`."""
    groups = queries.shape[-3]
    size = count // groups
    owned = queries.new_full((*queries.shape[:-1], size + 1), targets.none)
    owned.scatter_(-1, queries % (size + 1), slots)  # -1, for no pair, lands in the spare column
    owned = owned[..., :size].transpose(-2, -3).flatten(-2)
    return torch.nn.functional.pad(owned, (0, count % groups), value=targets.none) if count % groups else owned
