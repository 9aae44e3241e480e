"""Trains a small RT-DETR on drawn shapes with Transformers' `Trainer`, and tritonops swapped in by one line.

With `--checkpoint`, it fine-tunes that detector in place of one with random weights.
"""

import argparse
import tempfile
from typing import Any

import torch
import transformers

import tritonops
from examples import shapes

SIDE, BATCH = 64, 8
NAMES = dict(enumerate(shapes.CLASSES[1:]))


def sample(objects: int) -> dict[str, Any]:
    image, target = shapes.draw((SIDE, SIDE), objects)
    boxes = tritonops.box_convert(target["boxes"], "xyxy", "cxcywh") / SIDE
    return {"pixel_values": image, "labels": {"class_labels": target["labels"] - 1, "boxes": boxes}}


def collate(samples: list[dict[str, Any]]) -> dict[str, Any]:
    return {"pixel_values": torch.stack([s["pixel_values"] for s in samples]), "labels": [s["labels"] for s in samples]}


def detector(checkpoint: str | None) -> Any:
    if checkpoint:
        load = transformers.AutoModelForObjectDetection.from_pretrained
        return load(checkpoint, id2label=NAMES, ignore_mismatched_sizes=True)
    backbone = transformers.RTDetrResNetConfig(
        embedding_size=16, hidden_sizes=[16, 32, 32], depths=[1] * 3, layer_type="basic", out_indices=[2, 3]
    )
    config = transformers.RTDetrConfig(
        backbone_config=backbone, freeze_backbone_batch_norms=False, id2label=NAMES, num_queries=10, num_denoising=6,
        encoder_in_channels=[32, 32], feat_strides=[8, 16], encode_proj_layers=[1], encoder_hidden_dim=32,
        encoder_ffn_dim=64, encoder_attention_heads=2, decoder_in_channels=[32, 32], num_feature_levels=2, d_model=32,
        decoder_layers=2, decoder_ffn_dim=64, decoder_attention_heads=2,
    )  # fmt: skip
    return transformers.RTDetrForObjectDetection(config)


def train(steps: int, checkpoint: str | None, folder: str) -> None:
    torch.manual_seed(0)
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=BATCH,
        learning_rate=1e-4 if checkpoint else 3e-3,
        lr_scheduler_type="constant",
        logging_steps=10,
        save_strategy="no",
        report_to="none",
        dataloader_pin_memory=torch.cuda.is_available(),
    )
    data = [sample(1 + index % 3) for index in range(min(BATCH * steps, 2000))]
    trainer = transformers.Trainer(detector(checkpoint), arguments, data_collator=collate, train_dataset=data)
    trainer.train()
    trainer.save_model()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--checkpoint", help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument("--output", help="the folder to save the model in; without one it isn't kept")
    options = parser.parse_args()
    print(tritonops.patch_transformers())
    with tempfile.TemporaryDirectory() as scratch:
        train(options.steps, options.checkpoint, options.output or scratch)


if __name__ == "__main__":
    main()
