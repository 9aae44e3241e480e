"""The libraries that have a patch, and a user's choice among their parts. `run` reads this before torch is loaded."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple

Names = str | Iterable[str] | None


@dataclass(frozen=True)
class Library:
    """What must be known of a patch before its library is imported.

    Attributes:
        name: the library's package.
        kinds: the short names of its parts, for `only` and `skip`.
        sections: the modules that hold its parts. Under `run`, each is patched when the script first imports it.
        importers: a replaced function is followed into the modules under these that took it by name.
        companions: other packages that have parts, and needn't be installed.
        guided: modules that need help to import, in the order of their needs. `load`, in `_imports.py`, gives it.
        unsupported: what a user might expect to be replaced, and why it isn't. That is worth no warning.
        home: the package that has the patch's `_parts.py` and `fingerprints.json`.
    """

    name: str
    kinds: tuple[str, ...]
    sections: tuple[str, ...]
    _: KW_ONLY
    importers: tuple[str, ...] = ()
    companions: tuple[str, ...] = ()
    guided: tuple[str, ...] = ()
    unsupported: Mapping[str, str] = field(default_factory=dict)
    home: str = "tritonops.patches.{name}"

    def full(self, name: str) -> str:
        return name if name.partition(".")[0] in self.companions else f"{self.name}.{name}"

    @property
    def package(self) -> str:
        return self.home.format(name=self.name)


class Selection(NamedTuple):
    only: tuple[str, ...] | None = None
    skip: tuple[str, ...] = ()

    @classmethod
    def checked(cls, kinds: Iterable[str], only: Names, skip: Names, prefix: str = "") -> "Selection":
        kinds = sorted(set(kinds))
        return cls(_checked(f"{prefix}only", only, kinds), _checked(f"{prefix}skip", skip, kinds) or ())

    def has(self, kind: str, includes: Iterable[str] = ()) -> bool:
        """Whether a part is chosen that is of `kind`, and also does the job of what it `includes`."""
        return (self.only is None or kind in self.only) and {kind, *includes}.isdisjoint(self.skip)


def _checked(argument: str, names: Names, kinds: list[str]) -> tuple[str, ...] | None:
    if names is None:
        return None
    listed = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    for name in listed:
        if not isinstance(name, str):
            raise TypeError(f"{argument} must be a name or a list of them, got {type(name).__name__}")
        if name not in kinds:
            raise ValueError(f"{argument} must be among {', '.join(kinds)}; got {name!r}")
    return tuple(sorted(set(listed)))


def _under(package: str, modules: str) -> tuple[str, ...]:
    return tuple(f"{package}.{module}" for module in modules.split())


_DETECTORS = (
    "deformable_detr rt_detr rt_detr_v2 d_fine deimv2 lw_detr rf_detr grounding_dino mm_grounding_dino omdet_turbo "
    "pp_doclayout_v2 pp_doclayout_v3 pp_doclayout_v4 mask2former oneformer"
)
_CRITERIA = "loss_for_object_detection loss_deformable_detr loss_rt_detr loss_d_fine loss_lw_detr loss_rf_detr"
_PROCESSORS = "image_processing_mask2former image_processing_pil_mask2former"
_OPENMMLAB = "mmengine", "mmdet", "mmrotate", "mmdet3d"

LIBRARIES = {
    library.name: library
    for library in (
        Library(
            "mmcv",
            ("assigner", "attention", "convolution", "focal_loss", "iou", "nms", "points", "roi"),
            ("mmengine.utils", "mmengine.runner", "mmcv.ops", "mmdet.models", "mmrotate.evaluation", "mmdet3d.models"),
            importers=("mmcv", *_OPENMMLAB),
            companions=_OPENMMLAB,
            guided=("mmcv", "mmdet", "mmrotate", "mmrotate.models", "mmdet3d"),
        ),
        Library("rfdetr", ("attention",), ("rfdetr.models.ops.functions.ms_deform_attn_func",), importers=("rfdetr",)),
        Library(
            "torchvision",
            (
                *("assigner", "box_loss", "boxes", "convolution", "criterion", "focal_loss", "iou", "masks", "nms"),
                *("proposals", "roi", "transform"),
            ),
            ("torchvision",),
            importers=_under("torchvision", "ops models"),
        ),
        Library(
            "transformers",
            ("assigner", "attention", "criterion", "masks"),
            (
                *(f"transformers.models.{model}.modeling_{model}" for model in _DETECTORS.split()),
                *_under("transformers.models.mask2former", _PROCESSORS),
                *_under("transformers.loss", _CRITERIA),
            ),
        ),
        Library(
            "ultralytics",
            ("anchors", "assigner", "attention", "box_loss", "criterion", "mask_iou", "mask_loss", "masks", "nms"),
            (
                *_under("ultralytics.utils", "metrics ops tal loss nms dist"),
                *_under("ultralytics", "nn.modules.utils models.utils.ops models.utils.loss"),
            ),
            importers=("ultralytics",),
            unsupported={
                "utils.tal.SegTaskAlignedAssigner": "it also measures masks, which task_aligned_assign doesn't",
                "utils.tal.PoseTaskAlignedAssigner": "it measures keypoints, which task_aligned_assign doesn't",
            },
        ),
    )
}

# The compiled modules that `patch_extensions` supplies, each with its file in `compat/extensions`.
SUPPLIED = {
    "MultiScaleDeformableAttention": "attention",
    "groundingdino._C": "attention",
    "detectron2._C": "detectron2",
    "DCNv3": "dcnv3",
    "DCNv4.ext": "dcnv4",
    "_ext": "dcnv2",
    "pointnet2_ops._ext": "pointnet2",
    "sam2._C": "sam2",
    "pcdet.ops.iou3d_nms.iou3d_nms_cuda": "openpcdet.iou3d_nms",
    "pcdet.ops.pointnet2.pointnet2_batch.pointnet2_batch_cuda": "openpcdet.pointnet2_batch",
    "pcdet.ops.pointnet2.pointnet2_stack.pointnet2_stack_cuda": "openpcdet.pointnet2_stack",
    "pcdet.ops.roiaware_pool3d.roiaware_pool3d_cuda": "openpcdet.roiaware_pool3d",
    "pcdet.ops.roipoint_pool3d.roipoint_pool3d_cuda": "openpcdet.roipoint_pool3d",
    "pcdet.ops.ingroup_inds.ingroup_inds_cuda": "openpcdet.ingroup_inds",
    "pcdet.ops.bev_pool.bev_pool_ext": "bev_pool",
    "projects.BEVFusion.bevfusion.ops.bev_pool.bev_pool_ext": "bev_pool",
    "projects.BEVFusion.bevfusion.ops.voxel.voxel_layer": "bevfusion_voxels",
}
# The imports that it looks at: the extension that each belongs to, and what it or its importer must mention.
CLAIMS: dict[str, tuple[str, str | None]] = {name: (name, None) for name in SUPPLIED} | {
    "_ext": ("_ext", "dcn_v2_forward"),
    "pkg_resources": ("DCNv3", "DCNv3"),
    "util.misc": ("MultiScaleDeformableAttention", "import _NewEmptyTensorOp"),
    "detectron2.evaluation.fast_eval_api": ("detectron2._C", None),
    # No part of OpenPCDet runs without this extension, so it stands for them all.
    **dict.fromkeys(
        ("pcdet.version", "pcdet.datasets.argo2.argo2_utils.so3"), ("pcdet.ops.iou3d_nms.iou3d_nms_cuda", None)
    ),
}
EXTENSIONS = Library("extensions", tuple(SUPPLIED), ())
