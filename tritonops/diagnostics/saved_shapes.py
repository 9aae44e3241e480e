"""The shapes that each operator's tensors must have. Kernels trust them, and a saved call skips the public checks.

Tensor parameters are listed in order. A letter is one size wherever it stands, `_` is any size, a leading `*` is the
same dimensions wherever it stands, and a leading `...` is any dimensions.
"""

from typing import Any

from torch import Tensor

from tritonops._core.tensors import tensors_in
from tritonops._core.wrapper import OPERATORS
from tritonops.diagnostics.calls import Call

_ATTENTION = "B _ H _, L 2, L, B Q H L P 2, B Q H L P"
_CONVOLUTION = "B _ _ _, B _ Y X, O _ _ _, O, B _ Y X"
SHAPES = {
    "active_rotated_filter": "_ _ O Y X, O Y X _",
    "active_rotated_filter_backward": "_ _ Y X, _ Y X _",
    "ball_query": "B _ 3, B _ 3",
    "box_loss": "* 4, * 4",
    "box_loss_backward": "..., * 4, * 4",
    "box_overlap": "... _ 4, ... _ 4",
    "box_overlap_backward": "... N M, ... N 4, ... M 4",
    "carafe": "B _ _ _, B _ _ _",
    "carafe_backward": "B C Y X, B C _ _, B _ Y X",
    "combined_nms": "B N _ 4, B N _",
    "deform_conv2d": _CONVOLUTION,
    "deform_conv2d_backward": f"B O Y X, {_CONVOLUTION}",
    "deform_roi_pool": "_ _ _ _, K 5, K 2 _ _",
    "deform_roi_pool_backward": "K C Y X, _ C _ _, K 5, K 2 Y X",
    "degenerate_boxes": "N 4",
    "dense_box_loss": "B A K, B A K, B A, B A _, A 2",
    "dense_box_loss_backward": "*, *, B A K, B A K, B A, B A _, A 2",
    "dynamic_voxelize": "_ _",
    "focal_loss": "*, *",
    "focal_loss_backward": "..., *, *",
    "hard_voxelize": "_ _",
    "farthest_by_distances": "_ N N",
    "farthest_points": "_ _ 3",
    "gather_points": "B _ _, B M T, B M T",
    "gather_points_backward": "B _ M, B M T, B M T",
    "gather_stacked": "_ _, _ _, B, B",
    "gather_stacked_backward": "M _ S, M S, B, B",
    "hungarian_match": "* Q _, * Q 4, B T, B T 4, B",
    "knn": "B _ 3, B _ 3",
    "linear_sum_assignment": "* _ _, *, *",
    "marching_cubes": "_ _ _ _",
    "marching_cubes_backward": "V 3, B _ _ _, V, B 2",
    "masked_conv2d": "B C _ _, B _ _, O C _ _, O",
    "masks_to_boxes": "_ _ _",
    "match_boxes": "_ 4, _ 4",
    "max_iou_assign": "_ 4, _ 4",
    "ms_deform_attn": _ATTENTION,
    "ms_deform_attn_backward": f"B Q _, {_ATTENTION}",
    "multi_proposal": "B _ Y X, B _ Y X, B 3",
    "nms": "N 4, N, N",
    "nms_groups": "N 4, N",
    "nms_padded": "B N 4, B N, B N",
    "nms_quadri": "N 8, N, N",
    "nms_rotated": "N 5, N, N",
    "paired_probiou": "... 5, ... 5",
    "paired_probiou_backward": "..., ... 5, ... 5",
    "paired_rotated_overlap": "* K, * K",
    "paired_rotated_overlap_backward": "*, * K, * K",
    "paste_masks": "N 1 _ _, N 4",
    "paste_masks_backward": "N 1 _ _, N 4",
    "points_in_solids": "B _ 3, B _ 7",
    "paired_solid_iou": "B N 7, B N 7",
    "paired_solid_iou_backward": "B N, B N 7, B N 7",
    "solid_overlap": "_ 7, _ 7",
    "points_in_polygons": "_ 2, _ 8",
    "probiou": "... _ 5, ... _ 5",
    "probiou_backward": "... N M, ... N 5, ... M 5",
    "ps_roi": "_ _ _ _, K 5, K _ P P",
    "ps_roi_backward": "K _ _ _, K 5, K _ P P",
    "ps_roi_trans_backward": "K _ _ _, _ _ _ _, K 5, K _ P P",
    "pyramid_roi_align": "B C _ _, _ 5",
    "quadrilateral_iou": "_ 8, _ 8",
    "roi_align": "_ _ _ _, _ 5",
    "roi_align_backward": "K _ _ _, K 5, B 0 _ _",
    "roi_align_max": "_ _ _ _, _ 5",
    "roi_align_max_backward": "K C Y X, K 5, K Y X C",
    "roi_align_rotated": "_ _ _ _, _ 6",
    "roi_align_rotated_backward": "K _ _ _, K 6",
    "roi_pool": "_ _ _ _, _ 5",
    "roi_pool_backward": "K C Y X, K 5, K Y X C",
    "rotated_feature_align": "B _ Y X, B Y X 5",
    "rotated_feature_align_backward": "B _ Y X, B Y X 5",
    "rotated_overlap": "... _ K, ... _ K",
    "rotated_overlap_backward": "... N M, ... N K, ... M K",
    "rpn_proposals": "B N, B N 4, N 4, B 2",
    "scatter_points": "N _, N _",
    "scatter_points_backward": "M C, _, M 2, M C",
    "soft_nms": "N 4, N, N",
    "stacked_ball_query": "_ 3, _ 3, B, B",
    "strict_deform_conv2d": _CONVOLUTION,
    "strict_deform_conv2d_backward": f"B O Y X, {_CONVOLUTION}",
    "strict_ms_deform_attn": _ATTENTION,
    "strict_ms_deform_attn_backward": f"B Q _, {_ATTENTION}",
    "task_aligned_assign": "B A _, B A K, A 2, B G 1, B G K, B G 1",
    "three_nn": "B _ 3, B _ 3",
    "unrounded_roi_pool": "_ _ _ _, _ 5",
    "unrounded_roi_pool_backward": "K C Y X, K 5, K Y X C",
    "yolo_detections": "_ _ _, _",
}


def check_shapes(call: Call) -> None:
    """Raises `ValueError`, naming the first tensor that doesn't fit."""
    known: dict[str, Any] = {}
    operator = OPERATORS[call.name]
    names = [name for name, kind in zip(operator.parameters, operator.types, strict=True) if "Tensor" in kind]
    for name, shape in zip(names, SHAPES[call.name].split(", "), strict=True):
        for tensor in tensors_in(call.arguments[name]):
            if not _fits(tensor, shape.split(), known):
                raise ValueError(f"{name} has shape {list(tensor.shape)}, which doesn't fit [{shape}] here")


def _fits(tensor: Tensor, shape: list[str], known: dict[str, Any]) -> bool:
    sizes: list[Any] = list(tensor.shape)
    if shape[0] in ("*", "...") and (leading := len(sizes) - len(shape) + 1) >= 0:
        sizes[:leading] = [sizes[:leading]]
    return len(sizes) == len(shape) and all(
        symbol in ("_", "...") or size == (int(symbol) if symbol.isdigit() else known.setdefault(symbol, size))
        for symbol, size in zip(shape, sizes, strict=True)
    )
