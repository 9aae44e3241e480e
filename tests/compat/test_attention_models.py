"""The snippet in docs/operators/attention.md leaves the results of Hugging Face's models as they were."""

import copy
import re
from unittest import mock

import pytest
import torch

import tritonops
from tests.support.fresh_process import ROOT
from tritonops._cases.inputs import generator
from tritonops.diagnostics.agreement import assert_same

transformers = pytest.importorskip("transformers")

PAGE = (ROOT / "docs/operators/attention.md").read_text(encoding="utf-8")
SNIPPET = re.search(r"## Hugging Face.*?```python\n(.*?)```", PAGE, re.S)[1]

BACKBONE = {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4, "out_indices": [2, 3, 4]}
TRANSFORMER = {
    "d_model": 32, "num_queries": 5, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16,
    "decoder_ffn_dim": 16, "encoder_attention_heads": 2, "decoder_attention_heads": 2,
}  # fmt: skip


def deformable_detr():
    backbone = transformers.ResNetConfig(**BACKBONE)
    config = transformers.DeformableDetrConfig(backbone_config=backbone, decoder_n_points=3, **TRANSFORMER)
    return transformers.DeformableDetrModel(config)


def rt_detr():
    backbone = transformers.RTDetrResNetConfig(**BACKBONE)
    widths = {"encoder_in_channels": [8] * 3, "encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}
    return transformers.RTDetrModel(transformers.RTDetrConfig(backbone_config=backbone, **widths, **TRANSFORMER))


def step(model, images):
    out = model.to(images.device)(images).last_hidden_state
    out.backward(torch.randn(out.shape, generator=generator()).to(out))
    return out.detach(), {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize(
    ("build", "size", "cores"),
    [pytest.param(deformable_detr, (16, 72), 2, marks=pytest.mark.slow), (rt_detr, (32, 64), 1)],
)
def test_replacing_the_core_changes_nothing(route, build, size, cores):
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        original = build().double().eval()
        for parameter in original.parameters():  # at first the samples sit on kinks, and many gradients are zero
            parameter += 0.1 * torch.randn_like(parameter)
    model, images = copy.deepcopy(original), torch.randn(1, 3, *size, generator=generator()).double()
    exec(SNIPPET, {"model": model})

    with mock.patch.object(tritonops, "ms_deform_attn", wraps=tritonops.ms_deform_attn) as core:
        actual = route(step, model, images)
    expected = route(step, original, images, launches=False)
    assert core.call_count == cores
    assert model.state_dict().keys() == original.state_dict().keys()
    assert_same(actual, expected)
    assert all(grad.any() for name, grad in actual[1].items() if "sampling_offsets" in name)
