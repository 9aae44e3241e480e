"""Roboflow's RF-DETR gives the same under its patch."""

import pytest
import torch

import tritonops
from tests.support.routes import operators_run

pytest.importorskip("rfdetr")
from rfdetr.models.ops import functions
from rfdetr.models.ops.modules import MSDeformAttn

SHAPES = [(4, 5), (2, 3)]


def attention(numbers=4):
    torch.manual_seed(0)
    layer = MSDeformAttn(16, 2, 2, 3)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    tensors = torch.randn(2, 5, 16), torch.rand(2, 5, 2, numbers), torch.randn(2, 26, 16)
    return layer, (*tensors, torch.tensor(SHAPES), torch.tensor([0, 20]), torch.rand(2, 26) < 0.2)


def step(layer, *tensors, **options):
    output = layer(*tensors, **options)
    return output, torch.autograd.grad(output.square().sum(), [*layer.parameters()])


@pytest.mark.parametrize("listed", [None, SHAPES])
@pytest.mark.parametrize("numbers", [2, 4])
def test_same_attention(route, numbers, listed):
    layer, tensors = attention(numbers)
    expected = step(layer, *tensors, input_spatial_shapes_hw=listed)
    with tritonops.patch_rfdetr() as patch:
        actual = route(step, layer.to(route.device), *tensors, input_spatial_shapes_hw=listed)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert (patch.served, patch.by_behaviour) == ({"attention": 1}, ())


@tritonops.backend("reference")
def test_the_form_that_it_exports():
    layer, tensors = attention()
    layer.export()
    expected = layer(*tensors, SHAPES)
    with tritonops.patch_rfdetr() as patch:
        torch.testing.assert_close(layer(*tensors, SHAPES), expected, rtol=1e-4, atol=1e-4)
        assert "tritonops" not in str(torch.export.export(layer, (*tensors, SHAPES)).graph)
    assert patch.served == {"attention": 1}


@tritonops.backend("reference")
def test_a_sampler_of_the_users_runs():
    layer, tensors = attention()
    layer.grid_sample = lambda *args, **kwargs: torch.nn.functional.grid_sample(*args, mode="nearest", **kwargs)
    expected = layer(*tensors)
    with tritonops.patch_rfdetr() as patch:
        assert torch.equal(layer(*tensors), expected)
    assert patch.stepped_aside == {"attention": 1}


@tritonops.backend("reference")
def test_cells_that_the_shapes_leave_over_are_refused():
    samples = torch.rand(1, 5, 2, 2, 3, 2), torch.rand(1, 5, 2, 6)
    with tritonops.patch_rfdetr(), pytest.raises(RuntimeError, match="as many cells"):
        functions.ms_deform_attn_core_pytorch(torch.rand(1, 2, 4, 27), torch.tensor(SHAPES), *samples)


@pytest.mark.slow
@tritonops.backend("reference")
def test_a_whole_model_takes_the_same_step():
    from rfdetr import RFDETRNano

    torch.manual_seed(0)
    model = RFDETRNano(pretrain_weights=None, resolution=96, device="cpu", num_queries=20, group_detr=1).model.model
    images, decoder = torch.rand(2, 3, 96, 96), [*model.transformer.decoder.parameters()]
    for parameter in decoder:  # at first, samples lie on the cells' centres, where a slope has two values
        parameter.data += 0.01 * torch.randn_like(parameter)

    def run():
        outputs = model.train()(images)
        loss = outputs["pred_logits"].square().sum() + outputs["pred_boxes"].square().sum()
        slopes = torch.autograd.grad(loss, decoder, allow_unused=True, materialize_grads=True)
        return loss, torch.cat([slope.flatten() for slope in slopes])

    loss, slopes = run()
    with tritonops.patch_rfdetr(), operators_run() as ran:
        our_loss, our_slopes = run()
    assert ran["ms_deform_attn"] == ran["ms_deform_attn_backward"] == 2
    assert our_loss.item() == pytest.approx(loss.item(), rel=1e-5)
    assert (our_slopes - slopes).norm() < 1e-3 * slopes.norm()
