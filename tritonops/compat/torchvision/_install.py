"""What is replaced, and the replacing."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torchvision.models.detection

import tritonops
from tritonops.compat.torchvision import _detections, _training
from tritonops.compat.torchvision._aside import Function, stand_in, twice_differentiable
from tritonops.compat.torchvision._fingerprint import fingerprint

PLAIN_TORCH = (
    *("box_iou", "generalized_box_iou", "distance_box_iou", "complete_box_iou"),
    *("sigmoid_focal_loss", "generalized_box_iou_loss", "distance_box_iou_loss", "complete_box_iou_loss"),
)
FUNCTIONS = (
    *("nms", "batched_nms", "roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool", "deform_conv2d", "masks_to_boxes"),
    *PLAIN_TORCH,
)
_DETECTION = "models.detection."
_MATCHER = (f"{_DETECTION}_utils.Matcher.__call__", f"{_DETECTION}_utils.Matcher.set_low_quality_matches_")
_RPN, _HEADS = f"{_DETECTION}rpn.RegionProposalNetwork.", f"{_DETECTION}roi_heads."


class Route(NamedTuple):
    """A function or method that is replaced, if it and the code that it calls have the known `fingerprint`."""

    name: str
    replacement: Function
    fingerprint: str
    calls: tuple[str, ...] = ()
    applies: Callable[[Any], bool] | None = None  # for an instance that it turns down, torchvision's method runs


def _paste_masks(masks: Any, boxes: Any, img_shape: Any, padding: int = 1) -> Any:
    return tritonops.paste_masks(masks, boxes, img_shape, padding)


ROUTES = (
    Route(
        "ops.poolers.MultiScaleRoIAlign.forward",
        tritonops.MultiScaleRoIAlign.forward,
        "bec6af3760d8",
        tuple(
            f"ops.poolers.{name}"
            for name in ("_multiscale_roi_align", "_setup_scales", "_infer_scale", "LevelMapper.__call__")
        ),
        _training.has_standard_levels,
    ),
    Route(
        f"{_RPN}forward",
        _training.rpn_forward,
        "4aba751e6a30",
        (f"{_RPN}filter_proposals", f"{_RPN}_get_top_n_idx", f"{_DETECTION}_utils.BoxCoder.decode_single"),
        _training.is_standard_rpn,
    ),
    Route(
        f"{_RPN}assign_targets_to_anchors", _training.label_anchors, "6b5ecdbc4249", _MATCHER, _training.matches_by_iou
    ),
    Route(
        f"{_HEADS}RoIHeads.assign_targets_to_proposals",
        _training.label_proposals,
        "543eb1bcc4ab",
        _MATCHER,
        _training.matches_by_iou,
    ),
    Route(
        f"{_DETECTION}retinanet.RetinaNet.compute_loss",
        _training.retinanet_loss,
        "7fe6682b49c1",
        _MATCHER,
        _training.matches_by_iou,
    ),
    Route(f"{_HEADS}RoIHeads.postprocess_detections", _detections.of_roi_heads, "1e1e9b81c283"),
    Route(f"{_DETECTION}retinanet.RetinaNet.postprocess_detections", _detections.of_retinanet, "31696c405aab"),
    Route(f"{_DETECTION}fcos.FCOS.postprocess_detections", _detections.of_fcos, "12105e88524a"),
    Route(f"{_DETECTION}ssd.SSD.postprocess_detections", _detections.of_ssd, "48c0aaf7fce9"),
    Route(
        f"{_HEADS}paste_masks_in_image",
        _paste_masks,
        "acf878ef01e8",
        tuple(_HEADS + name for name in ("paste_mask_in_image", "expand_masks", "expand_boxes")),
    ),
)
_undo: list[Callable[[], None]] = []
_objections: dict[str, str | None] = {}


def install() -> tuple[tuple[str, ...], dict[str, str], bool]:
    """The names replaced, those skipped with the reason, and whether that had been done already."""
    was_patched = bool(_objections)
    if not was_patched:
        # Everything is judged before anything is replaced, since one route's code may call another's.
        _objections.update({f"ops.{name}": _objection_to_function(name) for name in FUNCTIONS})
        _objections.update({route.name: _objection_to_route(route) for route in ROUTES})
        _undo.extend(_install_function(name) for name in FUNCTIONS if not _objections[f"ops.{name}"])
        _undo.extend(_install_route(route) for route in ROUTES if not _objections[route.name])
    replaced = tuple(f"torchvision.{name}" for name, objection in _objections.items() if not objection)
    return replaced, {f"torchvision.{name}": why for name, why in _objections.items() if why}, was_patched


def uninstall() -> None:
    _objections.clear()
    while _undo:
        _undo.pop()()


def find(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), torchvision)


def _objection_to_function(name: str) -> str | None:
    original = getattr(torchvision.ops, name, None)
    if original is None:
        return "this version lacks it"
    theirs, ours = (
        [(parameter.name, parameter.default) for parameter in inspect.signature(function).parameters.values()]
        for function in (original, getattr(tritonops, name))
    )
    return None if theirs == ours[: len(theirs)] else "its arguments differ"


def _objection_to_route(route: Route) -> str | None:
    try:
        found = fingerprint(*map(find, (route.name, *route.calls)))
    except (AttributeError, OSError, SyntaxError, TypeError):
        return "its source code can't be found"
    return None if found == route.fingerprint else "its code differs from that of torchvision 0.26 and 0.29"


def _install_function(name: str) -> Callable[[], None]:
    original, ours = getattr(torchvision.ops, name), getattr(tritonops, name)
    either = stand_in(original, twice_differentiable(original, ours) if name in PLAIN_TORCH else ours)
    if name == "box_iou":
        either.__module__ = "torchvision.ops"  # where pickle will find it: `_rebind` spares its home
    return _rebind(original, either)


def _install_route(route: Route) -> Callable[[], None]:
    path, _, attribute = route.name.rpartition(".")
    owner, original = find(path), find(route.name)
    either = stand_in(original, route.replacement, route.applies)
    if not inspect.isclass(owner):
        return _rebind(original, either)
    setattr(owner, attribute, either)
    return functools.partial(setattr, owner, attribute, original)


def _rebind(old: Function, new: Function) -> Callable[[], None]:
    """Follows a function into every module that imported it by name. Undoing covers those imported since, too."""

    def swap(before: Function, after: Function) -> None:
        for module_name, module in list(sys.modules.items()):
            if module_name.startswith(("torchvision.ops", "torchvision.models")):
                for name, value in list(vars(module).items()):
                    # An RPN keeps this one as an attribute, and pickle finds it again by that name.
                    if value is before and (module_name, name) != ("torchvision.ops.boxes", "box_iou"):
                        setattr(module, name, after)

    swap(old, new)
    return functools.partial(swap, new, old)
