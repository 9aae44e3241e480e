"""`patch_mmcv` on mmcv-lite: what it makes importable, what reaches us, and what raises."""

import importlib
import inspect
import io
import os
import pickle
import re
import sys
import threading
import types
import zipfile
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch

import tritonops
from tests.support import mm_models, torchscript
from tests.support.fresh_process import ROOT
from tests.support.gradients import with_gradient
from tests.support.routes import operators_run
from tritonops._cases.inputs import grid_boxes
from tritonops._cases.roi.inputs import feature_map
from tritonops.compat import mmcv as ours

pytestmark = mm_models.installed

ROIS = torch.tensor([[0, 1.0, 1, 6, 7]])


@pytest.fixture
def patch():
    with tritonops.patch_mmcv() as patch:
        yield patch


@pytest.fixture
def ops(patch):
    return importlib.import_module("mmcv.ops")


def test_the_report(patch):
    assert not patch.skipped
    assert {"mmcv.ops.nms", "mmdet.models.roi_heads.SingleRoIExtractor.forward"} <= set(patch.replaced)
    assert "has no compiled extension" in repr(patch)
    if sys.modules["mmdet"].__version__ == "3.3.0":
        assert 'mmdet 3.3.0 refuses to import ("MMCV==2.2.0 is used but incompatible.")' in repr(patch)
        assert sys.modules["mmcv"].__version__ == "2.2.0"


def test_a_refusal_of_an_untried_version_stands(patch, tmp_path, monkeypatch):
    from tritonops.patches.mmcv._imports import load

    (tmp_path / "picky.py").write_text("import mmcv\nassert mmcv.__version__ < '2.2', 'too new'\n__version__ = '1'")
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch("mmcv.__version__", "3.0.0"), pytest.raises(AssertionError, match="too new"):
        load("picky", lambda: importlib.import_module("picky"))


def test_an_extension_that_loads_is_kept_and_a_broken_one_is_not(patch, monkeypatch):
    from tritonops.patches.mmcv._extension import provide_extension

    compiled = types.ModuleType("mmcv._ext")
    monkeypatch.setitem(sys.modules, "mmcv._ext", compiled)
    monkeypatch.setattr("mmcv._ext", compiled)
    assert provide_extension() is None
    assert sys.modules["mmcv._ext"] is compiled
    with mock.patch("importlib.import_module", side_effect=ImportError("undefined symbol: _ZN2at")):
        assert "undefined symbol" in provide_extension()
    assert sys.modules["mmcv._ext"] is not compiled


@pytest.mark.parametrize("kind", ["DCN", "DCNv2"])
def test_registered_convolutions(ops, kind):
    from mmcv.cnn import build_conv_layer
    from mmengine.optim import build_optim_wrapper

    layer, images = build_conv_layer({"type": kind}, 2, 3, 3, padding=1, bias=False), feature_map(1, 2, 5, 6)
    with operators_run() as ran:
        result = layer(images)
    assert ran == {"strict_deform_conv2d": 1}
    plain = torch.nn.functional.conv2d(images, layer.weight, padding=1)  # offsets start at 0, and masks at a half
    torch.testing.assert_close(result, plain / (2 if kind == "DCNv2" else 1))
    settings = {"optimizer": {"type": "SGD", "lr": 1.0}, "paramwise_cfg": {"dcn_offset_lr_mult": 0.25}}
    assert [group["lr"] for group in build_optim_wrapper(layer, settings).param_groups][:2] == [1, 0.25]


def test_points_with_an_intensity_are_refused(ops):
    points = torch.tensor([[[x, 0.0, 0, 5] for x in (0, 1, 10, 11)]])
    assert ops.knn(2, points[..., :3]).mT.tolist() == [[[0, 1], [1, 0], [2, 3], [3, 2]]]
    with pytest.raises(ValueError, match="xyz must have shape"):
        ops.knn(2, points)
    with pytest.raises(ValueError, match="target must have shape"):
        ops.three_nn(points, points)


def test_an_inverted_roi_is_refused_on_a_cpu_as_mmcv_refuses_it(ops):
    for layer, roi in (ops.RoIAlign, [0, 5.0, 1, 2, 7]), (ops.RoIAlignRotated, [0, 4.0, 4, 2, -2, 0]):
        assert layer(2, 1.0, aligned=False)(torch.ones(1, 1, 8, 8), torch.tensor([roi])).all()
        with pytest.raises(ValueError, match="rois must have no negative width"):
            layer(2, 1.0)(torch.ones(1, 1, 8, 8), torch.tensor([roi]))


@pytest.mark.parametrize("name", ["DeformRoIPoolPack", "ModulatedDeformRoIPoolPack"])
def test_deformable_poolers_take_no_rois(ops, name):
    layer = getattr(ops, name)(2, 3, 4)
    pooled = layer(feature_map(1, 3, 8, 8), ROIS[:0])
    assert pooled.shape == (0, 3, 2, 2)
    assert not any(gradient.any() for gradient in torch.autograd.grad(pooled.sum(), list(layer.parameters())))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_flops_are_counted(ops):
    analysis = pytest.importorskip("mmengine.analysis", reason="it needs torch's tracer", exc_type=ImportError)

    class Detector(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.pool, self.head = torch.nn.Conv2d(3, 2, 1), ops.RoIAlign(2), torch.nn.Linear(8, 5)

        def forward(self, image, rois):
            return self.head(self.pool(self.conv(image), rois).flatten(1))

    inputs = feature_map(1, 3, 8, 8), ROIS.repeat(3, 1)
    assert analysis.get_model_complexity_info(Detector(), inputs=inputs)["flops"] == 504


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_trace_freezes_nothing(ops):
    def detect(features, boxes, scores):
        kept = ops.nms(boxes, scores, 0.25)[0][:, :4]
        overlaps = scores.new_zeros(kept.shape[0])
        sys.modules["mmcv._ext"].bbox_overlaps(kept, kept + 1, overlaps, 0, True, 0)
        return ops.roi_align(features, torch.nn.functional.pad(kept, (1, 0)), 2) * overlaps[:, None, None, None]

    traced = torchscript.trace(detect, (feature_map(1, 2, 8, 8), grid_boxes(3), torch.ones(3)), check_trace=False)
    inputs = feature_map(1, 3, 9, 7), grid_boxes(20, 1), torch.linspace(0, 1, 20)
    expected = with_gradient(detect, *inputs)
    assert expected[1].any()
    torch.testing.assert_close(with_gradient(traced, *inputs), expected)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_the_older_onnx_exporter_is_refused(ops):
    with pytest.raises(NotImplementedError, match="tritonops' roi_align"):
        torch.onnx.export(ops.RoIAlign(2), (feature_map(1, 2, 8, 8), ROIS), io.BytesIO(), dynamo=False)


def attention_call(ops):
    torch.manual_seed(0)
    layer = ops.MultiScaleDeformableAttention(8, 2, 2, 2, dropout=0, batch_first=True)
    levels = {"spatial_shapes": torch.tensor([[3, 4], [2, 2]]), "level_start_index": torch.tensor([0, 12])}
    return layer, torch.randn(1, 16, 8), levels | {"reference_points": torch.rand(1, 16, 2, 2)}


@pytest.mark.parametrize("as_on_cuda", [False, True])
def test_attention_reaches_us_by_either_branch(as_on_cuda):
    with tritonops.patch_mmcv():
        module = sys.modules["mmcv.ops.multi_scale_deform_attn"]
    layer, query, others = attention_call(module)
    expected = layer(query, **others)
    with (
        tritonops.patch_mmcv(),
        mock.patch.object(module, "IS_CUDA_AVAILABLE", as_on_cuda),
        mock.patch.object(torch.Tensor, "is_cuda", as_on_cuda),
        operators_run() as ran,
    ):
        torch.testing.assert_close(layer(query, **others), expected)
        torch.testing.assert_close(type(layer).forward.__wrapped__(layer, query, **others), expected)
        nowhere = others | {"reference_points": others["reference_points"] * torch.nan}
        assert layer(query, **nowhere).isfinite().all() == as_on_cuda  # MMCV's compiled operator skips such samples
    assert ran == {"ms_deform_attn_from_offsets": 2, "strict_ms_deform_attn" if as_on_cuda else "ms_deform_attn": 1}


def test_measurements_have_no_gradient_and_the_boxes_type(ops):
    boxes = grid_boxes(3).half().requires_grad_()
    overlaps = ops.bbox_overlaps(bboxes1=boxes, bboxes2=boxes)
    assert (overlaps.dtype, overlaps.requires_grad) == (torch.float16, False)
    turned = torch.tensor([[0, 0, 4, 2, 0.5]], requires_grad=True)
    assert not ops.box_iou_rotated(turned, turned + 0.1).requires_grad
    assert ops.diff_iou_rotated_2d(turned[None], turned[None] + 0.1).requires_grad


def test_the_derivatives_that_mmcv_has_in_torch_code_are_kept(ops):
    """A box of height h inside one of height 4, on the same footprint, has an IoU of h / 4."""
    box, other = torch.tensor([[0.0, 0, 0, 2, 2, 2, 0]], requires_grad=True), torch.tensor([[0.0, 0, 0, 2, 2, 4, 0]])
    assert torch.autograd.grad(ops.boxes_iou3d(box, other), box)[0][0, 5].item() == pytest.approx(1 / 4)
    outer = torch.tensor([[[0.0, 0, 4, 2, 0]]], requires_grad=True)  # the IoU with a unit square is 1 / (w * h)
    overlap = ops.diff_iou_rotated_2d(outer, torch.tensor([[[0.0, 0, 1, 1, 0]]]))
    (slopes,) = torch.autograd.grad(overlap, outer, create_graph=True)
    assert torch.autograd.grad(slopes[0, 0, 2], outer)[0][0, 0, 2].item() == pytest.approx(2 / (4**3 * 2))


@pytest.mark.parametrize(("kind", "box"), [("rbox", [9, 9, 4, 2, 0.5]), ("qbox", [0, 0, 4, 0, 5, 2, 0, 3])])
def test_mmrotate_judges_detections_with_their_scores(patch, kind, box):
    from mmrotate.evaluation.functional.mean_ap import tpfp_default

    truths = np.float32([box])
    detections = np.block([[truths + 50, np.float32(0.9)], [truths, np.float32(0.8)]])
    assert tpfp_default(detections, truths, truths[:0], box_type=kind)[0].tolist() == [[0, 1]]


@pytest.mark.slow
def test_the_workers_of_mmrotates_evaluation_are_patched(patch):
    from mmrotate.evaluation.functional import mean_ap

    truths = np.float32([[9, 9, 4, 2, 0.5]])
    with mean_ap.get_context("spawn").Pool(1) as pool:  # as `eval_rbbox_map`, which would hang rather than fail
        job = pool.apply_async(mean_ap.tpfp_default, (np.float32([[*truths[0], 0.9]]), truths, truths[:0]))
        assert job.get(timeout=120)[0].tolist() == [[1]]


def test_batched_nms_with_a_function_for_its_type(ops):
    arguments = grid_boxes(40), torch.linspace(0, 1, 40), torch.arange(40) % 2
    expected = ours.batched_nms(*arguments, {"iou_threshold": 0.25})
    for kind in ops.nms, lambda *args, **kwargs: ops.nms(*args, **kwargs):
        torch.testing.assert_close(ops.batched_nms(*arguments, {"type": kind, "iou_threshold": 0.25}), expected)


def test_batched_nms_takes_labels_from_another_device(ops):
    with mock.patch.object(ours, "batched_nms") as called, tritonops.backend("reference"):  # or MMCV gets the call
        ops.batched_nms(torch.ones(3, 4, device="meta"), torch.ones(3, device="meta"), torch.ones(3), None)
    assert called.call_args.args[2].is_meta


def test_bad_input_gets_our_error(ops):
    with pytest.raises(ValueError, match="rois"):
        ops.RoIAlign(2)(feature_map(1, 2, 8, 8), torch.zeros(1, 6))


@pytest.mark.parametrize("how", ["export", "compile"])
def test_transforms_reach_us_since_nothing_else_can_run(ops, how):
    class Both(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.upright, self.turned = ops.RoIAlign(2), ops.RoIAlignRotated(2, 1.0)

        def forward(self, features, rois):
            return self.upright(features, rois[:, :5]) + self.turned(features, rois)

    inputs = feature_map(1, 2, 8, 8).requires_grad_(), torch.tensor([[0, 3.0, 3, 5, 6, 0.5]])
    transformed = {
        "export": lambda: torch.export.export(Both(), inputs).module(),
        "compile": lambda: torch.compile(Both(), backend="eager"),
    }[how]()
    torch.testing.assert_close(transformed(*inputs), Both()(*inputs))


def test_a_subclass_of_an_autograd_function_keeps_its_own_code(ops):
    class Mine(sys.modules["mmcv.ops.roi_align"].RoIAlignFunction):
        @staticmethod
        def forward(ctx, features):
            return features + 1

    assert Mine.apply(torch.ones(1)).item() == 2


def test_pickles_name_only_mmcv(ops):
    stored = pickle.dumps([ops.RoIAlign(2), ops.DeformConv2dPack(2, 2, 3), ops.roi_align, ops.nms])
    assert b"tritonops" not in stored
    assert pickle.loads(stored)[2:] == [ops.roi_align, ops.nms]


def test_what_we_lack_raises_by_name(ops):
    with pytest.raises(NotImplementedError, match="'convex_iou'"):
        ops.convex_iou(torch.zeros(1, 18), torch.zeros(1, 8))


def test_after_undo_nothing_reaches_us():
    with tritonops.patch_mmcv():
        layer = sys.modules["mmcv.ops"].RoIAlign(2)
        assert layer(feature_map(1, 2, 8, 8), ROIS).shape == (1, 2, 2, 2)
    with pytest.raises(NotImplementedError, match="'roi_align_forward'"):
        layer(feature_map(1, 2, 8, 8), ROIS)


def test_the_docs_list_every_name(patch, ops):
    text = (ROOT / "docs/guides/mmcv.md").read_text().partition("## Every name")[2]
    rows = {kind: re.findall(r"`(\w+)`", names) for kind, names in re.findall(r"^\| (.*) \| (`.*) \|$", text, re.M)}
    assert sorted(name for names in rows.values() for name in names) == sorted(set(ops.__all__) - {"line_nms"})
    replaced = {name.removeprefix("mmcv.ops.") for name in patch.replaced} & set(ops.__all__)
    assert replaced <= set(rows["Have"])
    for name in set(rows["Have"]) - replaced:  # MMCV's Python over those
        assert inspect.isclass(getattr(ops, name)) or name.endswith("_bev"), name


@pytest.mark.parametrize("core", [b"_core", b"core"])
def test_checkpoints_with_logs_open(patch, tmp_path, core):
    from mmengine.logging import HistoryBuffer
    from mmengine.runner import CheckpointLoader

    path = tmp_path / "epoch.pth"
    content = {"loss": HistoryBuffer([1.0, 3.0], [1, 1]), "best": np.float32(0.5), "unused": HistoryBuffer()}
    torch.save(content, tmp_path / "saved.pth")
    with zipfile.ZipFile(tmp_path / "saved.pth") as saved, zipfile.ZipFile(path, "w") as rewritten:
        for name in saved.namelist():
            rewritten.writestr(name, re.sub(rb"numpy\._?core", b"numpy." + core, saved.read(name)))
    with torch.serialization.safe_globals([np.dtype]):
        allowed = set(torch.serialization.get_safe_globals())
        loaded = CheckpointLoader.load_checkpoint(str(path))
        assert set(torch.serialization.get_safe_globals()) == allowed
    assert (loaded["loss"].mean(), loaded["best"], loaded["unused"].data[0].size) == (2, 0.5, 0)


def test_a_load_that_outlasts_another_threads_still_opens(patch, tmp_path):
    from mmengine.runner import CheckpointLoader

    torch.save(np.float32(0.5), tmp_path / "best.pth")
    allowed, load = set(torch.serialization.get_safe_globals()), torch.load
    loading, both_loading, first_done = threading.Event(), threading.Event(), threading.Event()

    def in_turn(*args, **kwargs):
        announced, awaited = (both_loading, first_done) if loading.is_set() else (loading, both_loading)
        announced.set()
        assert awaited.wait(60)
        return load(*args, **kwargs)

    with mock.patch("torch.load", in_turn), ThreadPoolExecutor(2) as pool:
        first = pool.submit(CheckpointLoader.load_checkpoint, str(tmp_path / "best.pth"))
        first.add_done_callback(lambda _: first_done.set())
        assert loading.wait(60)
        second = pool.submit(CheckpointLoader.load_checkpoint, str(tmp_path / "best.pth"))
        assert first.result() == second.result() == 0.5
    assert set(torch.serialization.get_safe_globals()) == allowed


SCHEDULES = {
    "OneCycleLR": {"eta_max": 0.1, "total_steps": 4},
    "OneCycleParamScheduler": {"param_name": "lr", "eta_max": 0.1, "total_steps": 4, "anneal_strategy": "linear"},
    "MultiStepLR": {"milestones": [1]},
    "CosineRestartMomentum": {"periods": [4], "restart_weights": [1], "eta_min": 0.5},
    "ReduceOnPlateauLR": {},
}


def test_a_run_resumes_from_its_own_checkpoint(patch, tmp_path):
    from mmengine.config import ConfigDict
    from mmengine.model import BaseModel
    from mmengine.runner import Runner

    class Model(BaseModel):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def forward(self, inputs, mode):
            return {"loss": (self.weight * inputs).sum()}

    class Samples(list):
        metainfo = ConfigDict(classes=np.array(["cat"]), colours={"cat": {"red": 255}})

    def runner(**options):
        return Runner(
            Model(), str(tmp_path), torch.utils.data.DataLoader(Samples([{"inputs": 1.0}] * 2)),
            train_cfg={"by_epoch": True, "max_epochs": 1}, default_scope="mmengine", log_level="ERROR",
            optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.1, "momentum": 0.9}},
            param_scheduler=[{"type": kind, "end": 4, **settings} for kind, settings in SCHEDULES.items()], **options,
        )  # fmt: skip

    first, second = runner(experiment_name="first"), runner(experiment_name="second", resume=True)
    first.train()
    second.train()
    assert (second.iter, second.model.weight) == (2, first.model.weight)
    assert [s.anneal_func for s in second.param_schedulers[:2]] == [s.anneal_func for s in first.param_schedulers[:2]]
    assert second.message_hub.get_info("dataset_meta")["colours"] == {"cat": {"red": 255}}


class Asks:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("content", [Asks(os.getcwd), Asks(getattr, np.ndarray, "tofile"), np.array([1], object)])
def test_checkpoints_with_anything_else_are_still_refused(patch, tmp_path, content):
    from mmengine.runner import CheckpointLoader

    torch.save(content, tmp_path / "other.pth")
    with pytest.raises(pickle.UnpicklingError):
        CheckpointLoader.load_checkpoint(str(tmp_path / "other.pth"))


def test_a_schedule_gives_a_checkpoint_only_its_annealing(patch, tmp_path):
    from mmengine.optim.scheduler import OneCycleParamScheduler
    from mmengine.runner import CheckpointLoader

    torch.save(Asks(getattr, OneCycleParamScheduler, "__init__"), tmp_path / "other.pth")
    with pytest.raises(pickle.UnpicklingError, match="__init__"):
        CheckpointLoader.load_checkpoint(str(tmp_path / "other.pth"))


def test_a_config_inherits_from_an_installed_package(patch, tmp_path):
    from mmengine import Config

    (tmp_path / "mine.py").write_text("_base_ = 'mmdet::_base_/models/retinanet_r50_fpn.py'")
    with mock.patch.dict(sys.modules, pkg_resources=None):
        assert Config.fromfile(tmp_path / "mine.py").model.type == "RetinaNet"
