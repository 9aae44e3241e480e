"""OpenMMLab's detectors, from the configs that their packages ship, made narrow. Use it under `patch_mmcv()`."""

import contextlib
from importlib.resources import files
from importlib.util import find_spec
from unittest import mock

import numpy as np
import pytest
import torch

CONFIGS = {
    "faster_rcnn": "mmdet/faster_rcnn/faster-rcnn_r50_fpn_1x_coco",
    "mask_rcnn": "mmdet/mask_rcnn/mask-rcnn_r50_fpn_1x_coco",
    "cascade_rcnn": "mmdet/cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco",
    "retinanet": "mmdet/retinanet/retinanet_r50_fpn_1x_coco",
    "rtmdet": "mmdet/rtmdet/rtmdet_tiny_8xb32-300e_coco",
    "dcnv2": "mmdet/dcnv2/faster-rcnn_r50-mdconv-c3-c5_fpn_1x_coco",
    "carafe": "mmdet/carafe/mask-rcnn_r50_fpn-carafe_1x_coco",
    "deformable_pooling": "mmdet/dcnv2/faster-rcnn_r50_fpn_mdpool_1x_coco",
    "guided_anchoring": "mmdet/guided_anchoring/ga-faster-rcnn_r50_fpn_1x_coco",
    "dino": "mmdet/dino/dino-4scale_r50_8xb2-12e_coco",
    "mask2former": "mmdet/mask2former/mask2former_r50_8xb2-lsj-50e_coco",
    "oriented_rcnn": "mmrotate/oriented_rcnn/oriented-rcnn-le90_r50_fpn_1x_dota",
    "s2anet": "mmrotate/s2anet/s2anet-le135_r50_fpn_1x_dota",
    "pointpillars": "mmdet3d/pointpillars/pointpillars_hv_secfpn_8xb6-160e_kitti-3d-3class",
    "dynamic_pillars": "mmdet3d/dynamic_voxelization/pointpillars_dv_secfpn_8xb6-160e_kitti-3d-car",
    "point_rcnn": "mmdet3d/point_rcnn/point-rcnn_8xb2_kitti-3d-3class",
    "votenet": "mmdet3d/votenet/votenet_8xb16_sunrgbd-3d",
}
# Settings that only say how much work to do, and the most that each may be.
_MOST = {
    "num": 16, "nms_pre": 60, "nms_post": 60, "max_per_img": 20, "max_per_image": 10, "num_queries": 20,
    "num_dn_queries": 8, "num_layers": 2, "num_points": 64, "fc_out_channels": 32, "deform_fc_channels": 32,
    "feedforward_channels": 32, "stacked_convs": 1, "num_convs": 1, "score_thr": 0.0, "loc_filter_thr": 0.5,
}  # fmt: skip
HEIGHT, WIDTH = 96, 128

# Not `importorskip`: they can be imported only under the patch.
installed = pytest.mark.skipif(
    not all(map(find_spec, ("mmcv", "mmdet", "mmrotate", "mmdet3d"))),
    reason="a GPU machine needn't have OpenMMLab's packages; `make test` installs them",
)


def shipped_config(name):
    from mmengine import Config

    package, _, path = CONFIGS[name].partition("/")
    return Config.fromfile(files(package) / f".mim/configs/{path}.py")


def config(name):
    settings = shipped_config(name)
    _shrink(settings.model, narrow=name not in ("dino", "mask2former"))
    if settings.model.backbone.type.endswith("ResNet"):
        settings.model.backbone.base_channels = 8
        reader = settings.model.get("neck") or settings.model.panoptic_head
        reader.in_channels = [channels // 8 for channels in reader.in_channels]
    return settings


def _shrink(settings, narrow):
    for key, value in list(settings.items() if isinstance(settings, dict) else enumerate(settings)):
        if key in ("init_cfg", "batch_augments"):
            settings[key] = None  # these download weights, and pad to the full size
        elif isinstance(value, dict | list):
            _shrink(value, narrow)
        elif narrow and value == 256 and str(key).endswith("channels"):
            settings[key] = 32
        elif key in _MOST:
            settings[key] = min(value, _MOST[key])


def build(name, settings=None):
    from mmengine.model import revert_sync_batchnorm
    from mmengine.registry import MODELS, init_default_scope

    settings = settings or config(name)
    init_default_scope(settings.default_scope)
    torch.manual_seed(0)
    model = revert_sync_batchnorm(MODELS.build(settings.model))
    model.init_weights()
    for parameter in model.parameters():
        if not parameter.any():  # offsets start at 0, where sampling is at its simplest
            torch.nn.init.normal_(parameter, std=0.01)
    return model


def batch(name, objects=(3, 0)):
    from mmdet.structures import DetDataSample
    from mmdet.structures.mask import BitmapMasks
    from mmengine.structures import InstanceData

    generator, samples = torch.Generator().manual_seed(1), []
    for count in objects:
        corners = torch.rand(count, 2, generator=generator) * 40
        sides = torch.rand(count, 2, generator=generator) * 30 + 24
        boxes, masks = torch.cat([corners, corners + sides], 1), np.zeros((count, HEIGHT, WIDTH), np.uint8)
        for mask, (x1, y1, x2, y2) in zip(masks, boxes.int().tolist(), strict=True):
            mask[y1:y2, x1 : (x1 + x2) // 2] = 1
        if CONFIGS[name].startswith("mmrotate"):
            from mmrotate.structures import RotatedBoxes

            boxes = RotatedBoxes(torch.cat([corners + sides / 2, sides, torch.rand(count, 1, generator=generator)], 1))
        shapes = dict.fromkeys(("img_shape", "ori_shape"), (HEIGHT, WIDTH))
        sample = DetDataSample(metainfo=shapes | {"scale_factor": (1.0, 1.0)})
        sample.gt_instances = InstanceData(bboxes=boxes, labels=torch.arange(count))
        if "mask" in CONFIGS[name]:
            sample.gt_instances.masks = BitmapMasks(masks, HEIGHT, WIDTH)
        samples.append(sample)
    images = torch.randint(256, (len(objects), 3, HEIGHT, WIDTH), generator=generator, dtype=torch.uint8)
    return {"inputs": list(images), "data_samples": samples}


def train_step(model, data):
    """The losses, and the gradient of every parameter that has one."""
    torch.manual_seed(2)
    total, losses = model.parse_losses(model.train()(**model.data_preprocessor(data, True), mode="loss"))
    gradients = torch.autograd.grad(total, [p for p in model.parameters() if p.requires_grad], allow_unused=True)
    return dict(losses), [gradient for gradient in gradients if gradient is not None]


def predict(model, data):
    with torch.no_grad():
        return model.eval().test_step(data)


@contextlib.contextmanager
def unfused(patch):
    """Leaves only the operators of the patch, and gives their callers back their own code."""
    from tritonops.patches._engine.places import locate

    with contextlib.ExitStack() as stack:
        for name in patch.replaced:
            if name.startswith("mmdet.") or name.endswith(("_pytorch", "Attention.forward")):
                place = locate(name)
                stack.enter_context(mock.patch.object(*place, place.get().__wrapped__))
        yield


def indices_on(device):
    """MMEngine's `InstanceData` knows its indices by their types on each device, and ptxsim's isn't among those."""
    if device != "sim":
        return contextlib.nullcontext()

    class IsMask(type):
        def __instancecheck__(cls, value):
            return torch.is_tensor(value) and value.dtype == torch.bool

    from mmengine.structures import instance_data

    widened = {"IndexType": instance_data.IndexType | torch.Tensor, "BoolTypeTensor": IsMask("Mask", (), {}) | None}
    return mock.patch.multiple(instance_data, **widened)
