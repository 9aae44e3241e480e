"""torchvision's detectors give the same losses, gradients and detections with the patch."""

import contextlib
import io
import re
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torchvision.models.detection import _utils, rpn
from torchvision.ops.poolers import LevelMapper

import tritonops
from bench.syncs import count_syncs
from tests.support import detectors, distributed_step
from tests.support.fresh_process import run_python
from tests.support.routes import compiled_only, operators_run, reference
from tritonops._core.tensors import tensors_in

RCNN = {"rpn_proposals", "match_boxes", "pyramid_roi_align", "roi_align_backward", "nms_padded"}
ONE_STAGE = {"focal_loss", "focal_loss_backward", "box_loss", "box_loss_backward", "nms_padded"}
OPERATORS = {
    "faster_rcnn": RCNN,
    "mask_rcnn": RCNN | {"roi_align", "paste_masks"},
    "keypoint_rcnn": RCNN,
    "retinanet": ONE_STAGE | {"match_boxes"},
    "fcos": ONE_STAGE,
    "ssd": {"nms_padded"},
}


@contextlib.contextmanager
def patched():
    """Yields the names of our operators that have run."""
    with tritonops.patch_torchvision(), operators_run() as ran:
        yield ran


def both_steps(model, images, targets):
    return detectors.train_step(model, images, targets), detectors.detect(model, images)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.fixture(autouse=True)
def full_precision_convolutions():
    with torch.backends.cudnn.flags(enabled=False):
        yield


INTERPRETED = {"mask_rcnn": pytest.mark.slow, "retinanet": ()}


@pytest.mark.parametrize("name", [pytest.param(name, marks=INTERPRETED.get(name, compiled_only)) for name in OPERATORS])
def test_same_losses_gradients_and_detections(route, name):
    model, inputs = detectors.build(name).to(route.device), detectors.batch(route.device)
    expected = both_steps(model, *inputs)
    assert all(len(image["boxes"]) > 1 for image in expected[1])
    with patched() as ran, route.active():
        assert_close(both_steps(model, *inputs), expected)
    assert ran.keys() == OPERATORS[name]


@pytest.mark.parametrize("name", OPERATORS)
def test_no_objects_and_no_detections(name):
    model, inputs = detectors.build(name), detectors.batch(objects=(0, 0))
    getattr(model, "roi_heads", model).score_thresh = 1.0
    expected = both_steps(model, *inputs)
    with patched():
        assert_close(both_steps(model, *inputs), expected)


def test_no_proposals():
    model, (images, _) = detectors.build("mask_rcnn"), detectors.batch()
    model.rpn.score_thresh = 1.1
    expected = detectors.detect(model, images)
    with patched():
        assert_close(detectors.detect(model, images), expected)


@compiled_only
@pytest.mark.parametrize("name", ["mask_rcnn", "retinanet"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])
def test_autocast(route, name, dtype):
    model, inputs = detectors.build(name).to(route.device), detectors.batch(route.device)
    exact, _ = detectors.train_step(model, *inputs)
    with patched() as ran, route.active(), torch.autocast(route.device, dtype):
        (losses, gradients), found = both_steps(model, *inputs)
    assert ran.keys() == OPERATORS[name]
    assert all(tensor.isfinite().all() for tensor in tensors_in((gradients, found)))
    assert all(len(image["boxes"]) for image in found)
    # Other proposals may win in half precision, so only the losses over anchors compare.
    for key in losses.keys() & {"loss_objectness", "loss_rpn_box_reg", "classification", "bbox_regression"}:
        assert losses[key].item() == pytest.approx(exact[key].item(), rel=0.05)


@pytest.fixture
def deterministic_mode(route):
    # On a GPU, some of torch's own operators in these models have no deterministic version.
    torch.use_deterministic_algorithms(True, warn_only=route.device != "cpu")
    yield
    torch.use_deterministic_algorithms(False)


@compiled_only
@pytest.mark.usefixtures("deterministic_mode")
def test_deterministic_mode_checkpointing_and_inference_mode(route):
    model, (images, targets) = detectors.build("mask_rcnn").to(route.device), detectors.batch(route.device)
    with patched(), route.active():
        expected = both_steps(model, images, targets)
        with torch.inference_mode():
            assert_identical(model(images), expected[1])
        for part in (model.rpn, model.roi_heads):
            part.forward = lambda *args, run=part.forward: checkpoint(run, *args, use_reentrant=False)
        assert_identical(both_steps(model, images, targets), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mask_rcnn", "retinanet"])
def test_compile_with_changing_shapes(name):
    torch.compiler.reset()
    model, compiled = detectors.build(name), detectors.build(name)
    if name == "mask_rcnn":
        parts = [(compiled.rpn, "forward"), (compiled.roi_heads, "forward")]
    else:
        parts = [(compiled, "compute_loss"), (compiled, "postprocess_detections")]
    backend = "eager" if name == "mask_rcnn" else "aot_eager"  # tracing its backward would take too long
    with tritonops.patch_torchvision(), reference.active():
        # Not the whole model: patched or not, tracing torchvision's image resizing symbolically takes minutes.
        for owner, method in parts:
            setattr(owner, method, torch.compile(getattr(owner, method), dynamic=True, backend=backend))
        for inputs in (detectors.batch(), detectors.batch(objects=(1, 3), sizes=((48, 90), (48, 48)))):
            assert_close(both_steps(compiled, *inputs), both_steps(model, *inputs))


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.slow
def test_distributed_with_a_process_that_has_no_rois(tmp_path):
    # It forks, which a process that has seen a GPU must not do.
    done = run_python(
        "-m", "tests.support.distributed_step", tmp_path, GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES=""
    )
    assert done.returncode == 0, done.stderr
    for name in distributed_step.MODELS:
        model = detectors.build(name)
        alone = [detectors.train_step(model, *detectors.batch(objects=objects))[1] for objects in ((2, 1), (0, 0))]
        mean = [(a + b) / 2 for a, b in zip(*alone, strict=True)]
        for rank in range(2):
            assert_close(torch.load(tmp_path / f"{name}-{rank}.pt"), mean)


def test_models_and_weights_move_between_patched_and_unpatched():
    def copied(thing):
        file = io.BytesIO()
        torch.save(thing, file)
        return torch.load(io.BytesIO(file.getvalue()), weights_only=False)

    before, (images, _) = detectors.build("mask_rcnn"), detectors.batch()
    with patched():
        during = detectors.build("mask_rcnn")
        found = detectors.detect(during, images)
        during.load_state_dict(before.state_dict())
        assert_identical(detectors.detect(copied(before), images), found)
    assert_identical(during.state_dict(), before.state_dict())
    assert_identical(detectors.detect(copied(during), images), detectors.detect(before, images))


class KeepsThree(rpn.RegionProposalNetwork):
    def filter_proposals(self, *args):
        boxes, scores = super().filter_proposals(*args)
        return [image[:3] for image in boxes], scores


class MatchesNothing(_utils.Matcher):
    def __call__(self, matrix):
        return torch.full(matrix.shape[1:], -1)


@pytest.mark.parametrize(
    "customise",
    [
        lambda model: setattr(model.rpn, "__class__", KeepsThree),
        lambda model: setattr(model.rpn.box_coder, "weights", (2.0, 2.0, 1.0, 1.0)),
        lambda model: setattr(model.rpn, "box_similarity", lambda a, b: tritonops.box_iou(a, b).sqrt()),
        lambda model: setattr(model.roi_heads, "proposal_matcher", MatchesNothing(0.5, 0.5)),
        lambda model: vars(model.roi_heads.box_roi_pool).update(scales=[0.25, 0.125], map_levels=LevelMapper(2, 3, 4)),
    ],
    ids=["subclass", "coder", "similarity", "matcher", "levels"],
)
def test_a_users_own_parts_are_respected(customise):
    model, inputs = detectors.build("faster_rcnn"), detectors.batch()
    customise(model)
    expected = both_steps(model, *inputs)
    with patched():
        assert_close(both_steps(model, *inputs), expected)


def test_inference_syncs_twice():
    model, (images, _) = detectors.build("mask_rcnn").eval(), detectors.batch()
    assert count_syncs(model, images) > 100
    with patched():
        assert count_syncs(model, images) == 2


@pytest.mark.slow
def test_the_example_learns():
    done = run_python("-m", "examples.train_shapes", "--steps", 40, OMP_NUM_THREADS="1")
    assert done.returncode == 0, done.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout.split("step", 1)[1])]
    assert len(losses) == 4
    assert losses[-1] < 0.7 * losses[0]
