"""The libraries' modules of deformable attention give the same through `ms_deform_attn_from_offsets`."""

import importlib
import types
from unittest import mock

import pytest
import torch

import tritonops
from tests.support.gradients import second_derivatives
from tests.support.routes import operators_run

SHAPES, CELLS, WIDTH = [(4, 5), (2, 3)], 26, 16
FUSED = {"ms_deform_attn_from_offsets", "ms_deform_attn_from_offsets_backward"}


def levels(device):
    return {
        "spatial_shapes": torch.tensor(SHAPES, device=device),
        "level_start_index": torch.tensor([0, 20], device=device),
    }


def of_mmcv(batch_first):
    pytest.importorskip("mmcv")
    with tritonops.patch_mmcv():
        from mmcv.ops import MultiScaleDeformableAttention
    layer = MultiScaleDeformableAttention(WIDTH, 2, 2, 3, dropout=0.5, batch_first=batch_first)

    def call(query, cells, positions, references, padding):
        query, cells, positions = (t if batch_first else t.transpose(0, 1) for t in (query, cells, positions))
        torch.manual_seed(1)
        return [layer(query, None, cells, 2 * query, positions, padding, references, **levels(query.device))]

    return layer, call


def of_transformers(model):
    pytest.importorskip("transformers")
    module = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    if model == "mask2former":
        layer = module.Mask2FormerPixelDecoderEncoderMultiscaleDeformableAttention(WIDTH, 2, 2, 3)
    else:
        config = types.SimpleNamespace(d_model=WIDTH, num_feature_levels=2, disable_custom_kernels=True)
        layer = module.DeformableDetrMultiscaleDeformableAttention(config, 2, 3)

    def call(query, cells, positions, references, padding):
        options = {} if model == "mask2former" else levels(query.device)
        mask = padding if model == "mask2former" else ~padding
        return layer(query, mask, cells, None, positions, references, spatial_shapes_list=SHAPES, **options)

    return layer, call


MODULES = {
    "mmcv": ("mmcv", of_mmcv, False),
    "mmcv, batch first": ("mmcv", of_mmcv, True),
    "deformable_detr": ("transformers", of_transformers, "deformable_detr"),
    "mask2former": ("transformers", of_transformers, "mask2former"),
}


def built(name, references=(2, 5, 2, 2)):
    library, build, option = MODULES[name]
    torch.manual_seed(0)
    layer, call = build(option)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    tensors = [torch.randn(2, 5, WIDTH), torch.randn(2, CELLS, WIDTH), torch.randn(2, 5, WIDTH), torch.rand(references)]
    return getattr(tritonops, f"patch_{library}"), layer, call, [*tensors, torch.rand(2, CELLS) < 0.2]


@pytest.mark.parametrize("references", [(2, 5, 2, 2), (2, 5, 2, 4), (1, 5, 1, 4)], ids=str)
@pytest.mark.parametrize("name", MODULES)
def test_same_outputs_and_two_derivatives(name, references):
    patch, layer, call, tensors = built(name, references)

    def derivatives():
        leaves = [tensor.clone().requires_grad_() for tensor in tensors[:4]]
        outputs = call(*leaves, tensors[4])
        loss = sum(output.square().sum() for output in outputs)
        first = torch.autograd.grad(loss, [*leaves, *layer.parameters()], retain_graph=True)
        (slope,) = torch.autograd.grad(loss, leaves[1], create_graph=True)
        return outputs, first, slope, second_derivatives([slope], leaves[1])

    expected = derivatives()
    with patch() as made, operators_run() as ran:
        torch.testing.assert_close(derivatives(), expected, rtol=1e-4, atol=1e-4)
    assert (set(ran) >= FUSED, made.stepped_aside) == (True, {})


@pytest.mark.parametrize("name", ["mmcv", "deformable_detr"])
def test_on_the_kernels(name, kernel):
    patch, layer, call, tensors = built(name)
    layer.eval()
    expected = call(*tensors)
    layer.to(kernel.device)
    with patch(), operators_run() as ran:
        torch.testing.assert_close(kernel(call, *tensors), expected, rtol=1e-4, atol=1e-4)
    assert set(ran) == {"ms_deform_attn_from_offsets"}


@pytest.mark.parametrize(("name", "error"), [("mmcv", AssertionError), ("deformable_detr", ValueError)])
def test_cells_that_the_shapes_leave_over_are_refused(name, error):
    patch, _, call, tensors = built(name)
    tensors[1], tensors[4] = tensors[1].repeat(1, 2, 1), tensors[4].repeat(1, 2)
    with patch(), pytest.raises(error):
        call(*tensors)


def test_mmcvs_module_never_reads_a_value_on_the_host():
    patch, _, call, tensors = built("mmcv")
    with patch(), mock.patch.object(torch.Tensor, "__bool__", side_effect=AssertionError("a sync")):
        call(*tensors)
    with (
        mock.patch.object(torch.Tensor, "__bool__", side_effect=AssertionError("a sync")),
        pytest.raises(AssertionError),
    ):
        call(*tensors)


def test_transformers_starts_may_hold_anything(kernel):
    (patch, layer, _, (query, cells, _, references, _)), shapes = built("deformable_detr"), torch.tensor(SHAPES)
    arguments = query, None, cells, None, None, references, shapes, SHAPES, torch.tensor([0, 0])
    expected = layer(*arguments)
    with patch():
        torch.testing.assert_close(kernel(layer.to(kernel.device), *arguments), expected, rtol=1e-4, atol=1e-4)


def test_a_hook_on_deformable_detrs_core_runs():
    (patch, layer, call, tensors), seen = built("deformable_detr"), []
    layer.attn.register_forward_hook(lambda _module, _args, output: seen.append(output.shape))
    with patch(), operators_run() as ran:
        call(*tensors)
    assert (seen, set(ran)) == ([(2, 5, WIDTH)], {"ms_deform_attn"})
