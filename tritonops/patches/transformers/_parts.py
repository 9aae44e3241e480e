"""What is replaced in Transformers."""

import functools
from collections.abc import Callable
from typing import Any

from tritonops._core.torch_private import has_hooks
from tritonops.patches._engine import Part, Seam, is_stock, twice_differentiable, within
from tritonops.patches._probes import attention
from tritonops.patches._upload import may_upload
from tritonops.patches.transformers import (
    _attention,
    _criteria,
    _distributions,
    _instances,
    _mask2former,
    _matching,
    _probes,
    _rf_detr,
    _terms,
)
from tritonops.patches.transformers._criteria import Criterion


def _modeling(model: str) -> str:
    return f"models.{model}.modeling_{model}"


def _core(model: str, name: str, ours: Callable[..., Any], probes: Any, holder: str = "", **options: Any) -> Part:
    module = _modeling(model)
    held_as = (f"{module}.{holder}.ms_deformable_attn_core",) if holder else ()
    return Part(
        "attention", f"{module}.{name}", twice_differentiable(ours), seam=Seam(probes), takes_original=True,
        held_as=held_as, optional=True, **options,
    )  # fmt: skip


_WITH_A_CORE_MODULE = (
    *("deformable_detr", "rt_detr", "lw_detr", "rf_detr", "grounding_dino", "mm_grounding_dino", "omdet_turbo"),
    *("pp_doclayout_v2", "pp_doclayout_v3", "pp_doclayout_v4"),
)
_V2_HOLDERS = {
    "rt_detr_v2": "",
    "d_fine": "DFineMultiscaleDeformableAttention",
    "deimv2": "Deimv2MultiscaleDeformableAttention",
}
CORES = (
    *(
        _core(model, "MultiScaleDeformableAttention.forward", _attention.of_module, _probes.attention_module)
        for model in _WITH_A_CORE_MODULE
    ),
    *(
        _core(
            model,
            "multi_scale_deformable_attention",
            _attention.with_equal_points,
            attention,
            applies=may_upload,
        )
        for model in ("mask2former", "oneformer")
    ),
    *(
        _core(
            model,
            "multi_scale_deformable_attention_v2",
            _attention.with_points_per_level,
            _probes.attention_by_level,
            holder,
            applies=_attention.is_bilinear,
        )
        for model, holder in _V2_HOLDERS.items()
    ),
)


def _has_forward_of(module: Any, kind: str) -> bool:
    """The class is sought among the object's own, since a user may have put a subclass under its name."""
    bases = (base for base in type(module).__mro__ if f"{base.__module__}.{base.__name__}" == f"transformers.{kind}")
    return any(is_stock(module, base, "forward") for base in bases)


def _is_plain(matcher: Any, kind: str) -> bool:
    """We don't call the matcher, so its hooks wouldn't run."""
    return _has_forward_of(matcher, kind) and not has_hooks(matcher)


def _criterion(
    name: str, forward: Callable[..., Any], family: Criterion, matchers: tuple[str, ...],
    covers: tuple[str, ...], also: Callable[[Any, Any], bool] | None = None, masks: bool = False, retries: bool = True,
) -> Part:  # fmt: skip
    """`masks` says whether `forward` has that loss, and `also` what else it asks of the criterion and the outputs."""
    terms = {*family.terms, "masks"} if masks else set(family.terms)

    def applies(self: Any, outputs: Any, targets: Any) -> bool:
        return (
            any(_is_plain(self.matcher, kind) for kind in matchers)
            and terms.issuperset(self.losses)
            and not any(image["boxes"].requires_grad for image in targets)
            and (also is None or also(self, outputs))
        )

    covers = (*within(name, "get_loss loss_boxes _get_source_permutation_idx"), *covers)
    covers += tuple(f"{kind}.forward" for kind in matchers)
    replacement = functools.partial(forward, family)
    return Part(
        "criterion", f"{name}.forward", replacement, covers=covers, includes=("assigner",), applies=applies,
        retries=retries, optional=True,
    )  # fmt: skip


def _matcher(name: str, class_cost: Callable[[Any], dict[str, Any]]) -> Part:
    """For a criterion that we leave to Transformers."""
    seam = Seam(_probes.matcher, changing=_probes.changing_matched)
    return Part("assigner", f"{name}.forward", functools.partial(_matching.on_the_host, class_cost), seam=seam)


_DETR, _DEFORMABLE = "loss.loss_for_object_detection", "loss.loss_deformable_detr"
_RT, _D_FINE, _LW, _RF = "loss.loss_rt_detr", "loss.loss_d_fine", "loss.loss_lw_detr", "loss.loss_rf_detr"
_MASK2FORMER = _modeling("mask2former")
_MASK_LOSS = f"{_MASK2FORMER}.Mask2FormerLoss"
_PIXEL_ATTENTION = "Mask2FormerPixelDecoderEncoderMultiscaleDeformableAttention"
_SOFTMAX_MATCHER, _FOCAL_MATCHER = f"{_DETR}.HungarianMatcher", f"{_DEFORMABLE}.DeformableDetrHungarianMatcher"
_RT_MATCHER, _MASK_MATCHER = f"{_RT}.RTDetrHungarianMatcher", f"{_MASK2FORMER}.Mask2FormerHungarianMatcher"
_OVERLAPS = within(_DETR, "generalized_box_iou box_iou box_area")
_POINT_LOSSES = (
    "sample_point dice_loss sigmoid_cross_entropy_loss pair_wise_dice_loss pair_wise_sigmoid_cross_entropy_loss"
)


def _detr_cost(matcher: Any) -> dict[str, Any]:
    return {"class_cost": "softmax" if _has_forward_of(matcher, _SOFTMAX_MATCHER) else "focal"}


def _rt_detr_cost(matcher: Any) -> dict[str, Any]:
    return {"alpha": matcher.alpha, "gamma": matcher.gamma} if matcher.use_focal_loss else {"class_cost": "softmax"}


def _mask2former_applies(self: Any, *_args: Any, **_kwargs: Any) -> bool:
    """Transformers reaches the other layers through `forward`, which a subclass may have its own of."""
    return _is_plain(self.matcher, _MASK_MATCHER) and _has_forward_of(self, _MASK_LOSS)


_SIGMOID_TERMS = {"boxes": _terms.boxes, "cardinality": _terms.sigmoid_cardinality}
_RT_TERMS = _SIGMOID_TERMS | {"vfl": _terms.varifocal_labels}
_LW_FAMILY = Criterion(_SIGMOID_TERMS | {"labels": _terms.iou_aware_labels}, lambda _matcher: {})
_RT_METHODS = "loss_labels_vfl loss_cardinality get_cdn_matched_indices"
_RT_OVERLAPS = (*_OVERLAPS, *within(_RT, "generalized_box_iou box_iou"))
_LW_OVERLAPS = (*_OVERLAPS, *within(_LW, "generalized_box_iou box_iou"))

CRITERIA = (
    _criterion(
        f"{_DEFORMABLE}.DeformableDetrImageLoss",
        _criteria.detr,
        Criterion(_SIGMOID_TERMS | {"labels": _terms.focal_labels}, _detr_cost),
        (_FOCAL_MATCHER, _SOFTMAX_MATCHER),
        (
            *within(_DEFORMABLE, "DeformableDetrImageLoss.loss_labels DeformableDetrImageLoss.loss_cardinality"),
            *within(_DEFORMABLE, "sigmoid_focal_loss generalized_box_iou"),
            *_OVERLAPS,
        ),
        masks=True,
    ),
    _criterion(
        f"{_DETR}.ImageLoss",
        _criteria.detr,
        Criterion(
            {"labels": _terms.softmax_labels, "boxes": _terms.boxes, "cardinality": _terms.softmax_cardinality},
            _detr_cost,
        ),
        (_SOFTMAX_MATCHER,),
        (*within(f"{_DETR}.ImageLoss", "loss_labels loss_cardinality"), *_OVERLAPS),
        masks=True,
    ),
    _criterion(
        f"{_D_FINE}.DFineLoss",
        _criteria.rt_detr,
        Criterion(_RT_TERMS | {"local": _distributions.local}, _rt_detr_cost),
        (_RT_MATCHER,),
        (
            *within(f"{_D_FINE}.DFineLoss", f"{_RT_METHODS} loss_local unimodal_distribution_focal_loss"),
            *within(_D_FINE, "bbox2distance translate_gt weighting_function box_iou"),
            *_RT_OVERLAPS,
        ),
    ),
    _criterion(
        f"{_RT}.RTDetrLoss",
        _criteria.rt_detr,
        Criterion(_RT_TERMS, _rt_detr_cost),
        (_RT_MATCHER,),
        (*within(f"{_RT}.RTDetrLoss", _RT_METHODS), *_RT_OVERLAPS),
    ),
    _criterion(
        f"{_RF}.RfDetrImageLoss",
        _rf_detr.forward,
        _LW_FAMILY,
        (f"{_RF}.RfDetrHungarianMatcher",),
        (
            *within(f"{_RF}.RfDetrImageLoss", "loss_labels loss_cardinality loss_masks"),
            *within(_RF, f"{_POINT_LOSSES} generalized_box_iou"),
            *_LW_OVERLAPS,
        ),
        also=_rf_detr.applies,
        masks=True,
        retries=False,
    ),
    _criterion(
        f"{_LW}.LwDetrImageLoss",
        _criteria.lw_detr,
        _LW_FAMILY,
        (f"{_LW}.LwDetrHungarianMatcher",),
        (*within(f"{_LW}.LwDetrImageLoss", "loss_labels loss_cardinality"), *_LW_OVERLAPS),
    ),
    Part(
        "criterion",
        f"{_MASK_LOSS}.forward",
        _mask2former.forward,
        covers=(
            f"{_MASK_MATCHER}.forward",
            *within(_MASK_LOSS, "loss_labels loss_masks get_num_masks _pad_images_to_max_in_batch _max_by_axis"),
            *within(_MASK_LOSS, "_get_predictions_permutation_indices _get_targets_permutation_indices"),
            *within(_MASK2FORMER, _POINT_LOSSES),
        ),
        includes=("assigner",),
        applies=_mask2former_applies,
        retries=False,
    ),
)
MATCHERS = (
    _matcher(_SOFTMAX_MATCHER, lambda _matcher: {"class_cost": "softmax"}),
    _matcher(_FOCAL_MATCHER, lambda _matcher: {"class_cost": "focal"}),
    _matcher(_RT_MATCHER, _rt_detr_cost),
)
_DEFORMABLE_DETR = _modeling("deformable_detr")
ATTENTIONS = (
    Part(
        "attention",
        f"{_DEFORMABLE_DETR}.DeformableDetrMultiscaleDeformableAttention.forward",
        _attention.of_deformable_detr,
        covers=(f"{_DEFORMABLE_DETR}.MultiScaleDeformableAttention.forward",),
        applies=_attention.has_stock_core,
    ),
    Part(
        "attention",
        f"{_MASK2FORMER}.{_PIXEL_ATTENTION}.forward",
        _attention.of_mask2former,
        covers=(
            f"{_MASK2FORMER}.{_PIXEL_ATTENTION}.with_pos_embed",
            f"{_MASK2FORMER}.multi_scale_deformable_attention",
        ),
        applies=_attention.may_upload_shapes,
    ),
)
_PROCESSORS = {
    "models.mask2former.image_processing_mask2former": "Mask2FormerImageProcessor",
    "models.mask2former.image_processing_pil_mask2former": "Mask2FormerImageProcessorPil",
}
_INSTANCES = Seam(_probes.instances, determined=_probes.of_instances, changing=_probes.changing_logits)
_RUNS = Seam(_probes.runs, determined=_probes.of_runs)
MASKS = tuple(
    Part("masks", f"{module}.{name}", ours, seam=seam, applies=applies, optional=True)
    for module, processor in _PROCESSORS.items()
    for name, ours, seam, applies in (
        (
            f"{processor}.post_process_instance_segmentation",
            _instances.post_process,
            _INSTANCES,
            _instances.is_usual,
        ),
        ("convert_segmentation_to_rle", _instances.runs_by_value, _RUNS, _instances.has_pixels),
    )
)
PARTS = (*CORES, *ATTENTIONS, *MASKS, *MATCHERS, *CRITERIA)
