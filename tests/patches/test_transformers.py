"""Transformers' models give the same losses and gradients with the patch."""

import re
import sys

import pytest
import torch

pytest.importorskip("transformers")

import tritonops
from bench.syncs import SyncCounter
from tests.support import transformers_models as models
from tests.support.fresh_process import run_python
from tests.support.routes import compiled_only, kernel
from tests.support.transformers_models import MODELS, QUERIES, assert_same_step, criterion_call, patched, step
from tritonops._core.tensors import map_tensors, tensors_in

DETR, DEFORMABLE, RT_DETR, D_FINE, RF_DETR = (
    f"{name}ForObjectDetection" for name in ("Detr", "DeformableDetr", "RTDetr", "DFine", "RfDetr")
)
RF_MASKS, MASK2FORMER = "RfDetrForInstanceSegmentation", "Mask2FormerForUniversalSegmentation"
CRITERIA = [DETR, DEFORMABLE, RT_DETR, D_FINE, RF_DETR, RF_MASKS, MASK2FORMER]


@pytest.fixture(autouse=True)
def full_precision_convolutions():
    with torch.backends.cudnn.flags(enabled=False):
        yield


def assert_patch_changes_nothing(name, model, inputs):
    expected, before = step(model, inputs), map_tensors(torch.clone, inputs)
    with patched() as ran:
        assert_same_step(step(model, inputs), expected)
    assert set(ran) == MODELS[name][1]
    torch.testing.assert_close(inputs, before, rtol=0, atol=0)


@pytest.mark.parametrize("name", MODELS)
def test_same_losses_gradients_and_random_numbers(name):
    assert_patch_changes_nothing(name, models.build(name), models.batch(name))


@compiled_only
@pytest.mark.parametrize("name", CRITERIA)
def test_the_same_with_kernels(kernel, name):
    with kernel.active():
        assert_patch_changes_nothing(
            name, models.build(name).to(kernel.device), models.batch(name, device=kernel.device)
        )


@pytest.mark.kernel
@pytest.mark.slow
def test_a_step_under_verify():
    model = models.build(RT_DETR, decoder_layers=1).to(kernel.device)
    inputs = models.batch(RT_DETR, (2, 1), kernel.device)
    expected = step(model, inputs)
    with patched() as ran, tritonops.backend("triton"), tritonops.verify() as verification:
        assert_same_step(step(model, inputs), expected)
    assert set(ran) == MODELS[RT_DETR][1]
    assert dict(verification.checked) == dict(ran)


@pytest.mark.parametrize("name", [*CRITERIA, "DetrForSegmentation"])
def test_more_objects_than_queries(name):
    assert_patch_changes_nothing(name, models.build(name), models.batch(name, (QUERIES + 2, 2)))


@pytest.mark.parametrize("name", [name for name in CRITERIA if name != RF_MASKS])
def test_a_batch_without_objects(name):
    assert_patch_changes_nothing(name, models.build(name), models.batch(name, (0, 0)))


def test_an_image_without_objects_may_have_flat_targets():
    inputs = models.batch(RF_MASKS, objects=(3, 0, 1))
    inputs["labels"][1] |= {"boxes": torch.tensor([]), "masks": torch.tensor([])}
    assert_patch_changes_nothing(RF_MASKS, models.build(RF_MASKS), inputs)


def test_rf_detr_has_mask_losses_of_zero_without_objects():
    """Transformers' own are empty tensors, and so is their sum with the others."""
    with patched():
        losses, _, _ = step(models.build(RF_MASKS), models.batch(RF_MASKS, (0, 0)))
    assert losses["loss_mask_ce"] == losses["loss_mask_dice_enc"] == 0 < losses["loss"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (DETR, {"auxiliary_loss": False, "eos_coefficient": 0.4, "class_cost": 9, "giou_cost": 1}),
        (DEFORMABLE, {"focal_alpha": -1.0, "two_stage": True, "with_box_refine": True, "two_stage_num_proposals": 7}),
        (RT_DETR, {"use_focal_loss": False, "matcher_class_cost": 30.0, "num_denoising": 0}),
        (RT_DETR, {"matcher_alpha": 0.9, "matcher_gamma": 0.5, "focal_loss_gamma": 1.5, "weight_loss_vfl": 3.0}),
        (D_FINE, {"max_num_bins": 8, "reg_scale": 1.0, "up": 0.25}),  # edges fall outside the bins
        (D_FINE, {"auxiliary_loss": False}),
        (MASK2FORMER, {"oversample_ratio": 1.5, "importance_sample_ratio": 1.0, "dice_weight": 40.0}),
    ],
)
def test_other_configurations(name, options):
    assert_patch_changes_nothing(name, models.build(name, **options), models.batch(name))


@pytest.mark.parametrize(
    ("name", "options"), [(D_FINE, {}), (RF_DETR, {"num_queries": 7}), (RF_MASKS, {"num_queries": 7})]
)
def test_evaluation(name, options):
    """D-FINE has no denoising queries then, and RF-DETR's don't divide into its groups."""
    assert_patch_changes_nothing(name, models.build(name, **options).eval(), models.batch(name))


def test_masks_of_different_sizes():
    inputs = models.batch(MASK2FORMER, (3, 2))
    inputs["mask_labels"] = [inputs["mask_labels"][0][:, :7], inputs["mask_labels"][1][:, :, :5]]
    assert_patch_changes_nothing(MASK2FORMER, models.build(MASK2FORMER), inputs)


@pytest.mark.parametrize("name", [*CRITERIA, "DetrForSegmentation"])
def test_a_criterion_never_syncs(name):
    criterion, args, kwargs = criterion_call(name)
    with SyncCounter(tensors_in((args, kwargs))) as before:
        criterion(*args, **kwargs)
    with patched(), SyncCounter(tensors_in((args, kwargs))) as after:
        criterion(*args, **kwargs)
    assert after.count == 0
    assert before.count or name == MASK2FORMER  # whose syncs are copies, which this doesn't count


@pytest.mark.parametrize("name", CRITERIA)
def test_autocast(name):
    """Rounding changes the matching, so the criterion is judged on the very predictions that it was given."""
    with patched() as ran, torch.autocast("cpu", torch.bfloat16):
        losses, gradients, _ = step(models.build(name), models.batch(name))
        assert set(ran) == MODELS[name][1]
        criterion, args, kwargs = criterion_call(name)
        torch.manual_seed(3)
        actual = criterion(*args, **kwargs)
    assert all(tensor.isfinite().all() for tensor in tensors_in((losses, gradients)))
    assert any(tensor.dtype == torch.bfloat16 for tensor in tensors_in((args, kwargs)))
    args, kwargs = map_tensors(lambda tensor: tensor.float() if tensor.is_floating_point() else tensor, (args, kwargs))
    torch.manual_seed(3)
    torch.testing.assert_close(actual, criterion(*args, **kwargs), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_processes(tmp_path):
    pytest.importorskip("accelerate")
    # It forks, which a process that has seen a GPU must not do.
    variables = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    done = run_python("-m", "tests.support.distributed_transformers", tmp_path, **variables)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_the_example_learns():
    pytest.importorskip("accelerate")
    done = run_python("-m", "examples.train_detr", "--steps", 50, OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")
    assert done.returncode == 0, done.stderr
    losses = [float(loss) for loss in re.findall(r"'loss': '?([\d.]+)", done.stdout)]
    assert len(losses) == 5
    assert losses[-1] < 0.7 * losses[0]
