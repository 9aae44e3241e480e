"""What works without `patch_transformers` works with it; and every copy of the attention core is replaced."""

import importlib
import inspect
import io
import re
from pathlib import Path
from unittest import mock

import pytest
import torch

pytest.importorskip("transformers")

import transformers
from transformers.loss import loss_for_object_detection, loss_rt_detr

import tritonops
from tests.support import torchscript
from tests.support import transformers_models as models
from tests.support.fresh_process import run_python
from tests.support.gradients import second_derivatives
from tests.support.transformers_models import assert_same_gradients, assert_same_step, patched, step
from tritonops._cases.inputs import generator
from tritonops.patches._engine.recognition import LACKING

DETR, RT_DETR, D_FINE = (f"{name}ForObjectDetection" for name in ("Detr", "RTDetr", "DFine"))
MASK2FORMER = "Mask2FormerForUniversalSegmentation"
CORE = re.compile(r"^(?:class (MultiScaleDeformableAttention)|def (multi_scale_deformable_attention\w*))\(", re.M)
CORES = [
    (path.parent.name, "".join(names))
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    for names in CORE.findall(path.read_text(encoding="utf-8"))
]


def test_every_part_is_known():
    with tritonops.patch_transformers() as patch:
        assert set(patch.skipped.values()) <= {LACKING}
        assert sum("attention" in name.lower() for name in patch.replaced) == len(CORES) + 2 >= 16


def call_core(model, name, value, locations, weights):
    module, shapes = importlib.import_module(f"transformers.models.{model}.modeling_{model}"), [(3, 4), (2, 2)]
    core = getattr(module, name)
    if inspect.isclass(core):
        tensors = (torch.tensor(numbers, device=value.device) for numbers in (shapes, [0, 12]))
        return core()(value, next(tensors), shapes, next(tensors), locations, attention_weights=weights, im2col_step=64)
    if not name.endswith("v2"):
        return core(value, shapes, locations, weights)
    if holder := {"d_fine": "DFine", "deimv2": "Deimv2"}.get(model):
        config = getattr(transformers, f"{holder}Config")(d_model=8, decoder_attention_heads=2)
        core = getattr(module, f"{holder}MultiscaleDeformableAttention")(config).ms_deformable_attn_core
    return core(value, shapes, locations.flatten(3, 4), weights.flatten(3), [4, 2])


def core_inputs(device="cpu"):
    seeded, shapes = generator(), [(1, 16, 2, 4), (1, 3, 2, 2, 3, 2), (1, 3, 2, 2, 3)]
    return [torch.rand(shape, generator=seeded).to(device).requires_grad_() for shape in shapes]


def test_every_core(route):
    inputs = core_inputs(route.device)

    def results(core):
        result = call_core(*core, *inputs)
        return result, torch.autograd.grad(result.square().sum(), inputs)

    expected = [results(core) for core in CORES]
    with patched() as ran, route.active():
        torch.testing.assert_close([results(core) for core in CORES], expected)
    assert ran == dict.fromkeys(models.ATTENTION, len(CORES))


def test_discrete_sampling_is_left_alone():
    name = "RTDetrV2ForObjectDetection"
    model, inputs = models.build(name, decoder_method="discrete"), models.batch(name)
    expected = step(model, inputs)
    with patched() as ran:
        assert_same_step(step(model, inputs), expected)
    assert set(ran) == models.BOXES


@pytest.mark.parametrize(
    "core", [("rt_detr", "MultiScaleDeformableAttention"), ("d_fine", "multi_scale_deformable_attention_v2")]
)
def test_a_backward_pass_that_builds_a_graph(core):
    inputs = core_inputs()

    def derivatives():
        first = torch.autograd.grad(call_core(*core, *inputs).square().sum(), inputs, create_graph=True)
        return first, second_derivatives(first, inputs)

    expected = derivatives()
    with patched() as ran:
        torch.testing.assert_close(derivatives(), expected, rtol=1e-4, atol=1e-4)
    assert ran["ms_deform_attn"] == 1


def saved(thing):
    file = io.BytesIO()
    torch.save(thing, file)
    return file.getvalue()


@pytest.mark.parametrize("name", [RT_DETR, D_FINE, MASK2FORMER])
def test_a_pickle_does_not_name_tritonops(name):
    inputs = models.batch(name)
    expected = step(models.build(name), inputs)
    with patched():
        model = getattr(transformers, name)(models.build(name).config)
        model.load_state_dict(models.build(name).state_dict())
        pickled = saved(model)
    assert b"tritonops" not in pickled
    assert_same_step(step(torch.load(io.BytesIO(pickled), weights_only=False), inputs), expected)


@pytest.mark.slow
def test_what_was_saved_opens_without_tritonops(tmp_path):
    images = models.batch(D_FINE)["pixel_values"]
    with patched() as ran:
        model = models.build(D_FINE).eval()
        model.save_pretrained(tmp_path)
        (tmp_path / "model.pt").write_bytes(saved(model))
        torch.save((images, model(images).logits), tmp_path / "results.pt")
    assert ran
    script = f"""
import sys, torch, transformers
sys.modules["tritonops"] = None
images, logits = torch.load("results.pt")
for model in torch.load("model.pt", weights_only=False), transformers.{D_FINE}.from_pretrained("."):
    torch.testing.assert_close(model(images).logits, logits, rtol=1e-4, atol=1e-4)
"""
    done = run_python("-c", script, cwd=tmp_path, HF_HUB_OFFLINE="1")
    assert done.returncode == 0, done.stderr


class Boxes(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.model = models.build(name, decoder_layers=2).eval()

    def forward(self, images):
        return self.model(images).pred_boxes


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    ("name", "convert"),
    [
        (RT_DETR, lambda model, images: torchscript.trace(model, images, check_trace=False)),
        pytest.param(
            D_FINE, lambda model, images: torch.export.export(model, (images,)).module(), marks=pytest.mark.slow
        ),
    ],
    ids=["trace", "export"],
)
def test_tracing_and_export_get_plain_torch(name, convert):
    model, images = Boxes(name), models.batch(name)["pixel_values"]
    with patched() as ran:
        converted = convert(model, images)
        assert not ran
        images = images.flip(-1)
        torch.testing.assert_close(converted(images), model(images))
    assert ran["ms_deform_attn"] == 2


@pytest.mark.slow
def test_compile():
    torch.compiler.reset()
    model, inputs = models.build(RT_DETR, decoder_layers=1), models.batch(RT_DETR)
    expected = step(model, inputs)
    model.model.decoder.compile(backend="aot_eager")
    with tritonops.patch_transformers():
        model.loss_function = torch.compile(model.loss_function, backend="aot_eager")
        assert_same_step(step(model, inputs), expected)


class Doubled(loss_rt_detr.RTDetrLoss):
    def loss_boxes(self, *args):
        return {name: 2 * loss for name, loss in super().loss_boxes(*args).items()}


class Reversed(loss_for_object_detection.HungarianMatcher):
    def forward(self, *args):
        return [(queries, objects.flip(0)) for queries, objects in super().forward(*args)]


class WithLabels(loss_rt_detr.RTDetrLoss):
    def __init__(self, config):
        super().__init__(config)
        self.losses, self.weight_dict = [*self.losses, "bce"], self.weight_dict | {"loss_bce": 1}


@pytest.mark.parametrize(
    ("name", "module", "attribute", "own"),
    [
        (RT_DETR, loss_rt_detr, "RTDetrLoss", Doubled),
        (RT_DETR, loss_rt_detr, "RTDetrLoss", WithLabels),
        (DETR, loss_for_object_detection, "HungarianMatcher", Reversed),
        (
            DETR,
            loss_for_object_detection,
            "generalized_box_iou",
            lambda a, b: loss_for_object_detection.box_iou(a, b)[0],
        ),
    ],
    ids=["subclass", "term", "matcher", "function"],
)
def test_a_users_own_parts_are_respected(name, module, attribute, own):
    model, inputs = models.build(name), models.batch(name)
    with mock.patch.object(module, attribute, own):
        expected = step(model, inputs)
    with tritonops.patch_transformers() as patch, mock.patch.object(module, attribute, own):
        assert_same_step(step(model, inputs), expected)
    assert "criterion" not in patch.served
    assert ("assigner" in patch.served) == (attribute != "generalized_box_iou")


def test_a_matchers_hook_runs():
    model, seen = models.build(MASK2FORMER), []
    model.criterion.matcher.register_forward_hook(lambda _module, _args, pairs: seen.append(pairs))
    with patched():
        step(model, models.batch(MASK2FORMER))
    assert len(seen) == 3


def test_objects_that_want_a_gradient_get_it():
    model, inputs = models.build(DETR), models.batch(DETR)
    boxes = inputs["labels"][0]["boxes"].requires_grad_()

    def gradient():
        torch.manual_seed(2)
        return {"boxes": torch.autograd.grad(model(**inputs).loss, boxes)[0]}

    expected = gradient()
    with patched():
        assert_same_gradients(gradient(), expected)
