"""Tiny models of Hugging Face Transformers, batches for them, and a seeded training step."""

import contextlib
import copy
import functools

import torch
import transformers as hf

import tritonops
from tests.support.routes import operators_run
from tritonops._core.tensors import map_tensors

CLASSES, QUERIES, SIDE = 5, 6, 64

_RESNET = {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4}
_DETR = {
    "d_model": 32, "num_queries": QUERIES, "encoder_layers": 1, "decoder_layers": 3, "encoder_ffn_dim": 16,
    "decoder_ffn_dim": 16, "encoder_attention_heads": 2, "decoder_attention_heads": 2, "auxiliary_loss": True,
}  # fmt: skip


def _detr(stages=(4,), **options):
    return {"backbone_config": hf.ResNetConfig(**_RESNET, out_indices=list(stages)), **_DETR, **options}


def _segmenting_detr():
    return _detr((1, 2, 3, 4), d_model=128, encoder_attention_heads=8, decoder_attention_heads=8)


def _rt_detr(**options):
    backbone = hf.RTDetrResNetConfig(**_RESNET, out_indices=[2, 3, 4])
    widths = {"encoder_in_channels": [8] * 3, "encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}
    return {"backbone_config": backbone, **widths, **_DETR, "num_denoising": 7, **options}


def _grouped_detr(backbone, **options):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": SIDE, "patch_size": 8}
    return {
        "backbone_config": backbone(**sizes, out_indices=[1, 2]), "d_model": 32, "num_queries": QUERIES,
        "group_detr": 2, "decoder_layers": 2, "decoder_ffn_dim": 16, "decoder_self_attention_heads": 2,
        "decoder_cross_attention_heads": 2, **options,
    }  # fmt: skip


def _rf_detr():
    return _grouped_detr(
        functools.partial(hf.RfDetrDinov2Config, num_windows=2), intermediate_size=16, c2f_num_blocks=1
    )


def _lw_detr():
    backbone = functools.partial(hf.LwDetrViTConfig, num_windows=4, window_block_indices=[0], pretrain_image_size=SIDE)
    return _grouped_detr(backbone, projector_scale_factors=[1.0])


def _mask2former():
    widths = dict.fromkeys(("feature_size", "mask_feature_size", "hidden_dim", "dim_feedforward"), 32)
    return {
        "backbone_config": hf.ResNetConfig(**_RESNET, out_indices=[1, 2, 3, 4]), **widths,
        "encoder_feedforward_dim": 16, "num_attention_heads": 2, "encoder_layers": 1, "decoder_layers": 3,
        "num_queries": QUERIES, "train_num_points": 48,
    }  # fmt: skip


BOXES, MASKS = {"hungarian_match"}, {"linear_sum_assignment"}
ATTENTION = {"ms_deform_attn", "ms_deform_attn_backward"}
FUSED = {"ms_deform_attn_from_offsets", "ms_deform_attn_from_offsets_backward"}
# Each model's configuration, and the operators that a patched step runs.
MODELS = {
    "DetrForObjectDetection": (_detr, BOXES),
    "DetrForSegmentation": (_segmenting_detr, BOXES),
    "ConditionalDetrForObjectDetection": (_detr, BOXES),
    "ConditionalDetrForSegmentation": (lambda: _segmenting_detr() | {"auxiliary_loss": False}, BOXES),
    "TableTransformerForObjectDetection": (_detr, BOXES),
    "DeformableDetrForObjectDetection": (lambda: _detr((2, 3, 4), num_feature_levels=3), BOXES | FUSED),
    "RTDetrForObjectDetection": (_rt_detr, BOXES | ATTENTION),
    "RTDetrV2ForObjectDetection": (_rt_detr, BOXES | ATTENTION),
    "DFineForObjectDetection": (lambda: _rt_detr(decoder_n_points=[3, 6, 3]), BOXES | ATTENTION),
    "LwDetrForObjectDetection": (_lw_detr, BOXES | ATTENTION),
    "RfDetrForObjectDetection": (_rf_detr, BOXES | ATTENTION),
    "RfDetrForInstanceSegmentation": (_rf_detr, MASKS | ATTENTION | {"box_overlap"}),
    "Mask2FormerForUniversalSegmentation": (_mask2former, MASKS | FUSED),
}


def build(name, **options):
    return copy.deepcopy(_built(name, **options))


@functools.cache
def _built(name, **options):
    kind = getattr(hf, name)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = kind(kind.config_class(**MODELS[name][0]() | options, num_labels=CLASSES))
        # At first the queries are alike, so that their costs tie; samples sit on kinks; and many gradients are zero.
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
        for module in model.modules():
            if isinstance(module, torch.nn.Embedding):
                module.weight.normal_(std=0.3 if module.embedding_dim == 4 else 1)
    return model.train()


def batch(name, objects=(3, 0, 1), device="cpu"):
    draw = functools.partial(torch.rand, generator=torch.Generator().manual_seed(1))
    images = draw(len(objects), 3, SIDE, SIDE).to(device)
    labels = [
        {
            "class_labels": (draw(n) * CLASSES).long().to(device),
            "boxes": torch.cat([0.25 + 0.5 * draw(n, 2), 0.05 + 0.4 * draw(n, 2)], 1).to(device),
            "masks": draw(n, 12, 12).round().to(device),
        }
        for n in objects
    ]
    if name.startswith("Mask2Former"):
        masks, classes = ([image[key] for image in labels] for key in ("masks", "class_labels"))
        return {"pixel_values": images, "mask_labels": masks, "class_labels": classes}
    return {"pixel_values": images, "labels": labels}


def step(model, inputs):
    """The losses by name, the gradients, and the next random number."""
    model.zero_grad()
    torch.manual_seed(2)
    outputs = model(**inputs)
    outputs.loss.backward()
    losses = {"loss": outputs.loss, **outputs.get("loss_dict", {})}
    gradients = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
    return {name: loss.detach() for name, loss in losses.items()}, gradients, torch.rand(1, device=outputs.loss.device)


def criterion_call(name):
    """The model's criterion, and copies of the arguments that a step gives it."""
    calls = []

    def note(module, args, kwargs, _result):
        if hasattr(module, "matcher"):
            calls.append((module, *map_tensors(lambda tensor: tensor.detach().clone(), (args, kwargs))))

    with torch.nn.modules.module.register_module_forward_hook(note, with_kwargs=True):
        torch.manual_seed(2)
        build(name)(**batch(name))
    return calls[-1]


def assert_same_step(actual, expected):
    assert list(actual[0]) == list(expected[0])
    torch.testing.assert_close(actual[0], expected[0], rtol=1e-4, atol=1e-5)
    assert_same_gradients(actual[1], expected[1])
    assert actual[2] == expected[2]


def assert_same_gradients(actual, expected):
    """A gradient that is zero but for rounding is judged by the size of the largest."""
    assert actual.keys() == expected.keys()
    largest = max(gradient.norm() for gradient in expected.values())
    for name, gradient in expected.items():
        assert (actual[name] - gradient).norm() <= 1e-3 * gradient.norm() + 1e-5 * largest, name


@contextlib.contextmanager
def patched():
    """Yields how often each of our operators has run."""
    with tritonops.patch_transformers(), operators_run() as ran:
        yield ran
