"""torchvision's six detectors at toy sizes, and one step of them."""

import torch
from torchvision.models import detection
from torchvision.models.detection import anchor_utils, fcos, keypoint_rcnn, retinanet, ssd

from examples import shapes

CHANNELS, CLASSES = 8, len(shapes.CLASSES)
SIZES = {"min_size": 48, "max_size": 96}
TWO_STAGE = {"rpn_pre_nms_top_n_train": 40, "rpn_pre_nms_top_n_test": 40, "rpn_post_nms_top_n_train": 12}
TWO_STAGE |= {"rpn_post_nms_top_n_test": 12, "box_batch_size_per_image": 8, "box_detections_per_img": 5}
ONE_STAGE = {"topk_candidates": 30, "detections_per_img": 25, "score_thresh": 0.01}


def build(name):
    torch.manual_seed(0)
    backbone = shapes.Backbone(CHANNELS)
    if name == "faster_rcnn":
        model = detection.FasterRCNN(
            backbone, **SIZES, **TWO_STAGE, **shapes.box_parts(CHANNELS), box_score_thresh=0.34
        )
    elif name == "mask_rcnn":
        model = shapes.mask_rcnn(CHANNELS, 48, **TWO_STAGE)
    elif name == "keypoint_rcnn":
        parts = shapes.box_parts(CHANNELS) | {
            "keypoint_roi_pool": shapes.pooler(4),
            "keypoint_head": keypoint_rcnn.KeypointRCNNHeads(CHANNELS, [CHANNELS]),
            "keypoint_predictor": keypoint_rcnn.KeypointRCNNPredictor(CHANNELS, 1),
        }
        model = detection.KeypointRCNN(backbone, **SIZES, **TWO_STAGE, **parts)
    elif name == "retinanet":
        head = retinanet.RetinaNetHead(CHANNELS, 1, CLASSES)
        head.regression_head._loss_type = "giou"
        model = detection.RetinaNet(
            backbone, CLASSES, **SIZES, **ONE_STAGE, anchor_generator=shapes.anchors(), head=head
        )
    elif name == "fcos":
        anchors = anchor_utils.AnchorGenerator(((4,), (8,)), ((1.0,),) * 2)
        head = fcos.FCOSHead(CHANNELS, 1, CLASSES, num_convs=0)
        model = detection.FCOS(backbone, CLASSES, **SIZES, **ONE_STAGE, anchor_generator=anchors, head=head)
    else:
        anchors, head = anchor_utils.DefaultBoxGenerator([[2], [2]]), ssd.SSDHead([CHANNELS] * 2, [4, 4], CLASSES)
        model = ssd.SSD(backbone, anchors, (48, 48), CLASSES, head=head, **ONE_STAGE)
    # Fresh heads give nearly equal scores, whose order torchvision leaves open.
    for layer_name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Conv2d) and ("head." in layer_name or "rpn." in layer_name):
            torch.nn.init.kaiming_normal_(layer.weight)
            layer.weight.data *= 0.2 if "bbox" in layer_name or "regression" in layer_name else 1
    return model


def batch(device="cpu", objects=(2, 0), sizes=((48, 64), (56, 48))):
    torch.manual_seed(1)
    images, targets = zip(*map(shapes.draw, sizes, objects), strict=True)
    for target in targets:
        centres = (target["boxes"][:, :2] + target["boxes"][:, 2:]) / 2
        target["keypoints"] = torch.nn.functional.pad(centres, (0, 1), value=1)[:, None]
    return [image.to(device) for image in images], [{k: v.to(device) for k, v in t.items()} for t in targets]


def train_step(model, images, targets):
    """The losses, and the gradient of every parameter."""
    torch.manual_seed(2)
    losses = model.train()(images, targets)
    return losses, torch.autograd.grad(sum(losses.values()), list(model.parameters()))


def detect(model, images):
    with torch.no_grad():
        return model.eval()(images)
