"""What is replaced in Ultralytics."""

from functools import partial
from typing import Any

from tritonops.ops.yolo import non_max_suppression
from tritonops.patches._engine import Part, Rule, Seam, twice_differentiable, within
from tritonops.patches._engine.parts import always
from tritonops.patches._upload import may_upload
from tritonops.patches.ultralytics import (
    _anchors,
    _assigner,
    _box_loss,
    _detection,
    _instances,
    _masks,
    _nms,
    _probes,
    _rt_detr,
    _workers,
)

_TAL, _LOSS, _DETR = "utils.tal", "utils.loss", "models.utils.loss"


def _assigner_part(kind: str, numbers: int) -> Part:
    steps = (
        "_forward get_pos_mask get_box_metrics pair_overlaps iou_calculation select_topk_candidates get_targets "
        "select_candidates_in_gts select_highest_overlaps"
    )
    applies = partial(_assigner.applies, numbers)
    rules: list[Any] = [_assigner.growing_the_smallest, _assigner.growing_none]
    rules += [_assigner.enlarging_the_smallest] * (numbers == 5)
    seam = Seam(
        partial(_probes.assigner, numbers), tuple(Rule(rule, applies) for rule in rules),
        determined=_probes.of_assignment, changing=_probes.changing_assigned, untied=_probes.with_spare_anchors,
        scratch=("bs", "n_max_boxes"),
    )  # fmt: skip
    covers = within(f"{_TAL}.{kind}", steps)
    return Part("assigner", f"{_TAL}.{kind}.forward", _assigner.forward, covers=covers, seam=seam, applies=applies)


def _box_loss_part(kind: str, numbers: int) -> Part:
    applies = partial(_box_loss.applies, numbers)
    earlier = (Rule(partial(_box_loss.forward, unturned=True), applies),) * (numbers == 5)
    return Part(
        "box_loss", f"{_LOSS}.{kind}.forward", _box_loss.forward, covers=(f"{_LOSS}.DFLoss.__call__",),
        seam=Seam(partial(_probes.box_loss, numbers), earlier), applies=applies, takes_original=True,
    )  # fmt: skip


def _masks_part(name: str, *earlier: Any, slower_on_cpu: Any = None) -> Part:
    rules = tuple(Rule(rule, _instances.has_masks) for rule in earlier)
    seam = Seam(_probes.prototypes, rules, strays=1e-5)  # its logits are float32 whatever it is given
    return Part(
        "masks",
        f"utils.ops.{name}",
        getattr(_instances, name),
        seam=seam,
        applies=_instances.has_masks,
        occasional=True,
        slower_on_cpu=slower_on_cpu,
    )


PARTS = (
    _assigner_part("TaskAlignedAssigner", 4),
    _assigner_part("RotatedTaskAlignedAssigner", 5),
    Part("anchors", f"{_TAL}.make_anchors", _anchors.make_anchors, applies=_anchors.applies),
    _box_loss_part("BboxLoss", 4),
    _box_loss_part("RotatedBboxLoss", 5),
    Part(
        "criterion",
        f"{_LOSS}.v8DetectionLoss.get_assigned_targets_and_loss",
        _detection.upright,
        covers=(f"{_LOSS}.v8DetectionLoss.preprocess",),
    ),
    Part(
        "criterion",
        f"{_LOSS}.v8OBBLoss.loss",
        _detection.oriented,
        covers=within(f"{_LOSS}.v8OBBLoss", "preprocess calculate_angle_loss"),
        applies=_detection.has_stock_box_loss,
    ),
    Part(
        "mask_loss",
        f"{_LOSS}.v8SegmentationLoss.calculate_segmentation_loss",
        _masks.loss,
        covers=within(_LOSS, "v8SegmentationLoss.single_mask_loss crop_mask xyxy2xywh"),
    ),
    _masks_part("process_mask", slower_on_cpu=_instances.keeps_their_size),
    _masks_part("process_mask_native", partial(_instances.process_mask_native, refines=False)),
    Part(
        "mask_iou",
        "utils.metrics.mask_iou",
        _instances.mask_iou,
        seam=Seam(_probes.mask_iou),
        applies=_instances.are_plain_floats,
        slower_on_cpu=always,  # the masks are dense already
    ),
    Part(
        "nms",
        "utils.nms.non_max_suppression",
        non_max_suppression,
        covers=within("utils.nms.TorchNMS", "nms fast_nms"),
        seam=Seam(
            _probes.nms,
            (Rule(_nms.in_the_heads_type, _nms.applies), Rule(_nms.in_the_heads_type, _nms.has_only_a_threshold)),
            determined=_probes.of_detections,
            changing=_probes.changing_prediction,
            untied=_probes.without_limits,
        ),
        applies=_nms.applies,
    ),
    Part(
        "assigner",
        "models.utils.ops.HungarianMatcher.forward",
        _rt_detr.on_the_host,
        seam=Seam(_probes.matcher),
        applies=_rt_detr.has_objects,
    ),
    Part(
        "criterion",
        f"{_DETR}.DETRLoss.forward",
        _rt_detr.forward,
        covers=(
            *within(f"{_DETR}.DETRLoss", "_get_loss _get_loss_aux _get_index"),
            *within("models.utils.ops", "HungarianMatcher.forward bbox_iou linear_sum_assignment"),
        ),
        includes=("assigner",),
        applies=_rt_detr.applies,
    ),
    Part(
        "attention",
        "nn.modules.utils.multi_scale_deformable_attn_pytorch",
        twice_differentiable(_rt_detr.attention),
        seam=Seam(_probes.attention),
        applies=may_upload,
        takes_original=True,
    ),
    Part(None, "utils.dist.generate_ddp_file", _workers.write_script, wraps=True, takes_original=True, retries=False),
)
