"""MMDetection3D's own configs take a training step and predict on mmcv-lite, on synthetic clouds."""

from types import SimpleNamespace

import pytest
import torch

import tritonops
from tests.support import mm_models
from tests.support.routes import compiled_only, operators_run, reference
from tritonops._cases.boxes.solids import points_near
from tritonops._cases.inputs import generator

pytestmark = mm_models.installed

OPERATORS = {
    "pointpillars": {"hard_voxelize", "focal_loss", "nms_rotated"},
    "dynamic_pillars": {"dynamic_voxelize", "scatter_points", "scatter_points_backward", "nms_rotated"},
    "point_rcnn": {"roipoint_pool3d", "three_nn", "points_in_solids", "nms_rotated", "gather_points_backward"},
    "votenet": {"points_in_solids", "farthest_points", "ball_query", "gather_points", "gather_points_backward"},
}
OBJECTS = torch.tensor([[4.0, 1, -1.7, 3.9, 1.6, 1.5, 0.1], [7, -2, -1.7, 3.9, 1.6, 1.5, 1.5]])


def settings_of(name):
    """The pillars cover a smaller field, and the others sample fewer points."""
    settings = mm_models.shipped_config(name)
    model = settings.model
    if name == "votenet":
        model.backbone.update(num_points=(256, 128, 32, 16), num_samples=(16, 8, 8, 8))
        model.bbox_head.vote_aggregation_cfg.num_point = 32
        model.test_cfg.score_thr = 0.0
        return settings
    if name == "point_rcnn":
        model.backbone.update(num_points=(128, 64, 32, 16), num_samples=((4, 8),) * 4)
        model.roi_head.bbox_roi_extractor.roi_layer.num_sampled_points = 32
        model.roi_head.bbox_head.update(num_points=(16, 8, -1), num_samples=(4, 4, 4))
        model.train_cfg.rcnn.sampler.num = model.test_cfg.rpn.nms_cfg.nms_post = 8
        model.test_cfg.rcnn.score_thr = 0.0
        return settings
    field = [0, -5.12, -3, 10.24, 5.12, 1]
    model.data_preprocessor.voxel_layer.point_cloud_range = model.voxel_encoder.point_cloud_range = field
    model.middle_encoder.output_shape = [64, 64]
    anchors = model.bbox_head.anchor_generator
    anchors.ranges = [[*field[:2], own[2], *field[3:5], own[5]] for own in anchors.ranges]
    model.test_cfg.update(score_thr=0.0, nms_pre=40)
    return settings


def clouds(name):
    from mmdet3d.structures import DepthInstance3DBoxes, Det3DDataSample, LiDARInstance3DBoxes, PointData
    from mmengine.structures import InstanceData

    kind, points, samples = DepthInstance3DBoxes if name == "votenet" else LiDARInstance3DBoxes, [], []
    for seed in range(2):
        points.append(torch.cat([points_near(OBJECTS, 600, seed), torch.rand(600, 1, generator=generator(seed))], 1))
        truth = InstanceData(bboxes_3d=kind(OBJECTS), labels_3d=torch.tensor([2, 2]) * (name != "dynamic_pillars"))
        samples.append(Det3DDataSample(gt_instances_3d=truth, gt_pts_seg=PointData(), metainfo={"box_type_3d": kind}))
    return {"inputs": {"points": points}, "data_samples": samples}


def steps(route, name):
    """The loss before and after a step of SGD, and the detections."""
    from mmengine.optim import OptimWrapper

    with tritonops.patch_mmcv(), route.active(), operators_run() as ran, torch.backends.cudnn.flags(enabled=False):
        model = mm_models.build(name, settings_of(name)).to(route.device)
        found = mm_models.predict(model, clouds(name))[0].pred_instances_3d
        # A longer step would move VoteNet's votes into other neighbourhoods, where its loss jumps.
        optimiser = OptimWrapper(torch.optim.SGD(model.parameters(), lr=1e-5), clip_grad={"max_norm": 1})
        losses = [model.train().train_step(clouds(name), optimiser)["loss"].item() for _ in range(2)]
    assert OPERATORS[name] <= ran.keys(), ran
    return losses, found.bboxes_3d.tensor.cpu()


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATORS)
def test_a_step_lowers_the_loss(name):
    (before, after), boxes = steps(reference, name)
    assert after < before
    assert len(boxes) > 0
    assert boxes.isfinite().all()


@compiled_only
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", OPERATORS)
def test_the_kernels_give_the_same(kernel, name):
    expected_losses, expected_boxes = steps(reference, name)
    with mm_models.indices_on(kernel.device):
        losses, boxes = steps(kernel, name)
    torch.testing.assert_close((losses[0], boxes), (expected_losses[0], expected_boxes), rtol=1e-4, atol=1e-4)
    assert losses[1] < losses[0]


def test_dgcnn_finds_neighbours_among_features():
    with tritonops.patch_mmcv(), operators_run() as ran:
        from mmdet3d.models.backbones import DGCNNBackbone

        backbone = DGCNNBackbone(4, num_samples=(3, 3, 3), knn_modes=("D-KNN", "F-KNN", "F-KNN"), fa_channels=(8,))
        features = backbone(torch.rand(2, 9, 4, generator=generator(0)))["fa_points"]
    assert (features.shape, ran["knn"]) == ((2, 9, 200), 3)


def test_sassd_has_its_points_read_as_mmcv_reads_them():
    """Its rows are (cloud, x, y, z), and MMCV takes the first numbers three at a time."""
    source = SimpleNamespace(indices=torch.arange(16).view(4, 4), features=torch.eye(4))
    rows = torch.tensor([[0.0, 3, 2, 1], [4, 7, 6, 5], [8, 11, 10, 9], [12, 15, 14, 13]])
    with tritonops.patch_mmcv():
        from mmdet3d.models.middle_encoders import SparseEncoderSASSD

        features = SparseEncoderSASSD.make_auxiliary_points(None, source, rows[:2], (-0.5,) * 3, (1.0,) * 3)
    torch.testing.assert_close(features, torch.eye(4)[:2])


def test_the_indoor_heads_background_label_is_taken_on_a_cpu():
    with tritonops.patch_mmcv(), operators_run() as ran:
        from mmdet3d.models.dense_heads import ImVoxelHead
        from mmdet3d.structures import DepthInstance3DBoxes

        priors = {"type": "mmdet3d.AlignedAnchor3DRangeGenerator", "ranges": [[0, 0, 0, 4, 4, 4]], "rotations": [0.0]}
        head = ImVoxelHead(2, 1, 2, 7, 1, 2, priors, bbox_loss={"type": "mmdet3d.RotatedIoU3DLoss"})
        predictions = [[level[0] for level in part] for part in head([torch.ones(1, 2, 4, 4, 4)])]
        truth = DepthInstance3DBoxes(torch.tensor([[2, 2, 1, 1.5, 1.5, 1.5, 0]])), torch.tensor([1])
        losses = head._loss_by_feat_single(*predictions, [torch.ones(1, 4, 4, 4).bool()], {}, *truth)
    assert ran["focal_loss"] == 1
    assert all(loss.isfinite() for loss in losses)
