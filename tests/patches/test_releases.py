"""The seams on whichever release is installed, taken for unread code. `make test-releases` runs this on many."""

import copy
import functools

import pytest
import torch
from packaging.version import Version

from tests.support import ultralytics_models as models
from tests.support.routes import operators_run
from tests.support.ultralytics_models import ultralytics
from tests.support.ultralytics_sandbox import sandboxed  # noqa: F401
from tests.support.unread import patched_unread
from tritonops._cases.assignment.task_aligned import dense_head
from tritonops.patches._engine.agreement import agree

STEPS = 3  # the first two are checked, and return the library's own result
SEAMS = {
    "ultralytics": 8,
    "torchvision": 12,
    "transformers": 12,
    "mmcv": 4,
    "rfdetr": 1,
}  # in the oldest releases that we try


@pytest.mark.parametrize("library", SEAMS)
def test_every_seam_passes_its_probes(library):
    pytest.importorskip(library)
    with patched_unread(library) as patch:
        failed = {name.rpartition(".")[2] for name, why in patch.skipped.items() if "probes" in why}
        # Before 8.4.93, Ultralytics cropped masks by rules that we lack.
        is_early = library == "ultralytics" and Version(ultralytics.__version__) < Version("8.4.93")
        assert failed <= ({"process_mask", "process_mask_native"} if is_early else set())
        assert len(patch.by_behaviour) >= SEAMS[library]


def same_steps(library, model, loss, tolerance):
    """Our operators' runs in the last step, which isn't checked, and the patch."""

    def step():
        torch.manual_seed(0)
        losses = loss(model)
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        gradients = torch.autograd.grad(losses.sum(), parameters, allow_unused=True, materialize_grads=True)
        return losses.detach(), torch.cat([gradient.flatten() for gradient in gradients])

    losses, gradients = step()
    with patched_unread(library) as patch:
        for _ in range(STEPS):
            with operators_run() as ran:
                our_losses, our_gradients = step()
            torch.testing.assert_close(our_losses, losses, rtol=1e-4, atol=1e-6)
            assert (our_gradients - gradients).norm() <= tolerance * gradients.norm()
    assert not patch.stepped_aside
    return ran, patch


@functools.cache
def yolo(name):
    """Its boxes are a few cells wide, so that they overlap small objects."""
    model = models.build(name)
    model.model = copy.deepcopy(model.model)
    for parameter_name, parameter in model.model[-1].named_parameters():
        if parameter_name.endswith("bias") and "cv2" in parameter_name and parameter.shape == (64,):
            parameter.data -= torch.arange(16.0).repeat(4)
    return model


@pytest.mark.parametrize("name", ["yolo11n", "yolo11n-obb", "yolo26n", "yolo26n-obb"])
def test_ultralytics_losses(name):
    if name.startswith("yolo26") and ultralytics.__version__.startswith("8.3."):
        pytest.skip("YOLO26 came with 8.4")
    batch = models.batch(name, (9, 0, 6))
    batch["resized_shape"] = [(models.HEIGHT, models.WIDTH)] * 3  # which 8.4.0 reads
    sides = torch.tensor([[5.0, 7], [6.5, 30], [11, 13], [15, 40], [7, 12], [20, 3]])  # around the first two strides
    batch["bboxes"][::2][: len(sides), 2:4] = sides / torch.tensor([models.WIDTH, models.HEIGHT])
    ran, patch = same_steps("ultralytics", yolo(name), lambda model: model.loss(batch)[0], 1e-3)
    heads = 2 if name.startswith("yolo26") else 1
    assert patch.served == {"assigner": STEPS * heads, "box_loss": STEPS * heads}
    assert ran["task_aligned_assign"] >= heads
    assert ran["dense_box_loss_backward"]


@pytest.mark.parametrize("rotated", [False, True])
@pytest.mark.parametrize("options", [{}, {"conf_thres": 0.001, "multi_label": True, "max_det": 40}, {"classes": [1]}])
def test_ultralytics_detections(options, rotated):
    prediction = torch.rand(3, 8, 300, generator=torch.Generator().manual_seed(5))
    prediction[:, :4] = 10 + 50 * prediction[:, :4]

    def detect():
        return ultralytics.utils.nms.non_max_suppression(prediction.clone(), nc=3, rotated=rotated, **options)

    expected = detect()
    with patched_unread("ultralytics", only="nms") as patch:
        for _ in range(STEPS):
            torch.testing.assert_close(detect(), expected)
    assert (patch.served, all(map(len, expected))) == ({"nms": STEPS}, True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_ultralytics_nms_survives_ties_and_its_own_rounding(dtype):
    """Ultralytics shifts 80 classes apart by up to 600,000 pixels, and halves have few scores."""
    prediction = torch.rand(2, 84, 500, generator=torch.Generator().manual_seed(0))
    prediction[:, :4] = 300 * torch.tensor([1, 1, 0, 0])[:, None] + 2 + 3 * prediction[:, :4]
    prediction = prediction.to(dtype)

    def detect():
        return ultralytics.utils.nms.non_max_suppression(prediction.clone(), 0.9, 0.6, multi_label=True, max_det=3000)

    with patched_unread("ultralytics", only="nms") as patch:
        theirs, _, ours = (detect() for _ in range(STEPS))
    assert patch.served == {"nms": STEPS}
    assert not agree(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_ultralytics_assigner_survives_anchors_that_only_fill_up(dtype):
    """In a crowd, those that Ultralytics picks at random for small objects take anchors from others."""
    assigner = ultralytics.utils.tal.TaskAlignedAssigner(10, 3, 0.5)
    differences = []
    for objects in range(40, 60):
        arguments = dense_head(2, 64, objects)
        arguments["pd_bboxes"] += 12
        arguments["anc_points"] = arguments["anc_points"].to(dtype)
        with patched_unread("ultralytics", only="assigner") as patch:
            theirs, _, ours = (assigner(*arguments.values())[2] for _ in range(STEPS))
        assert patch.served == {"assigner": STEPS}
        differences.append(not agree(ours, theirs))
        if any(differences):
            break
    assert any(differences)


def test_ultralytics_nms_at_the_ends_of_its_range():
    """Boxes larger than `max_wh` reach other classes in Ultralytics, and a threshold of 0 has had two meanings."""
    huge = torch.tensor([[[0.0, 0], [0, 0], [9e4, 9e4], [9e4, 9e4], [0.9, 0], [0, 0.8]]])
    apart = (
        torch.rand(1, 7, 50, generator=torch.Generator().manual_seed(0))
        * torch.tensor([5e3, 5e3, 9, 9, 1, 1, 1])[:, None]
    )
    nms = ultralytics.utils.nms
    expected = nms.non_max_suppression(apart.clone(), 0.25, 0.0, nc=2, rotated=True)
    with patched_unread("ultralytics", only="nms") as patch:
        assert [len(nms.non_max_suppression(huge.clone())[0]) for _ in range(STEPS)] == [1, 1, 2]
        for _ in range(STEPS):
            torch.testing.assert_close(nms.non_max_suppression(apart.clone(), 0.25, 0.0, nc=2, rotated=True), expected)
    assert patch.served == {"nms": STEPS}


@pytest.mark.parametrize("diverged", [False, True])
def test_ultralytics_matcher(diverged):
    from ultralytics.models.utils.ops import HungarianMatcher

    draw = functools.partial(torch.rand, generator=torch.Generator().manual_seed(0))
    arguments = draw(3, 9, 4), draw(3, 9, 5), draw(15, 4), torch.arange(15) % 5, [4, 0, 11]
    arguments[0][0, 3, 0] += torch.nan if diverged else 0
    expected = HungarianMatcher()(*arguments)
    with patched_unread("ultralytics", only="assigner") as patch:
        for _ in range(STEPS):
            torch.testing.assert_close(HungarianMatcher()(*arguments), expected)
    assert (patch.stepped_aside if diverged else patch.served) == {"assigner": STEPS}


def test_ultralytics_attention():
    torch.manual_seed(0)
    layer = ultralytics.nn.modules.MSDeformAttn(16, 2, 2, 3)
    inputs = torch.randn(2, 5, 16), torch.rand(2, 5, 1, 4), torch.randn(2, 26, 16), [[4, 5], [2, 3]]
    ran, _ = same_steps("ultralytics", layer, lambda model: model(*inputs).square(), 1e-4)
    assert ran["ms_deform_attn_backward"]


@pytest.mark.parametrize("name", ["DeformableDetr", "RTDetr", "RTDetrV2", "DFine"])
def test_transformers_steps(name):
    hf = pytest.importorskip("transformers")
    torch.manual_seed(0)
    tiny = {"embedding_size": 8, "hidden_sizes": [8, 16, 32, 64], "depths": [1] * 4}
    tiny["out_features"] = ["stage2", "stage3", "stage4"]
    options = {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "num_queries": 20, "num_labels": 5}
    options |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_layers": 1, "decoder_layers": 2}
    options |= {"use_timm_backbone": False, "use_pretrained_backbone": False, "backbone": None}
    if name != "DeformableDetr":
        options |= {"encoder_in_channels": [16, 32, 64], "encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}
    backbone = (hf.ResNetConfig if name == "DeformableDetr" else hf.RTDetrResNetConfig)(**tiny)
    model = getattr(hf, f"{name}ForObjectDetection")(getattr(hf, f"{name}Config")(backbone_config=backbone, **options))
    for parameter in model.parameters():  # an untrained model's queries are all alike, which makes ties
        parameter.data += 0.05 * torch.randn_like(parameter)
    labels = [{"class_labels": torch.randint(5, (n,)), "boxes": 0.2 + 0.4 * torch.rand(n, 4)} for n in (3, 1)]
    images = torch.rand(2, 3, 64, 64)
    ran, patch = same_steps("transformers", model.train(), lambda model: model(images, labels=labels).loss, 5e-3)
    assert set(patch.served) == {"attention", "assigner"}
    assert {"hungarian_match", "ms_deform_attn_backward"} <= set(ran)


def test_torchvision_steps():
    detection = pytest.importorskip("torchvision.models.detection")
    torch.manual_seed(0)
    backbone = torch.nn.Conv2d(3, 8, 8, 8)
    backbone.out_channels = 8
    options = {"rpn_anchor_generator": detection.rpn.AnchorGenerator(((16, 32),), ((1.0,),))}
    model = detection.FasterRCNN(backbone, 4, min_size=64, max_size=64, **options)
    images, boxes = [torch.rand(3, 64, 64)], torch.tensor([[3.0, 5, 30, 41], [20, 22, 61, 50]])
    targets = [{"boxes": boxes, "labels": torch.tensor([1, 3])}]
    ran, patch = same_steps("torchvision", model, lambda model: torch.stack([*model(images, targets).values()]), 1e-3)
    assert set(patch.served) == {"assigner", "nms", "roi"}
    assert ran["match_boxes"] == 2
