"""Trains a small Mask R-CNN on drawn shapes, with tritonops swapped in by one line."""

import argparse

import torch
from tqdm import tqdm

import tritonops
from examples import shapes


def train(steps: int, device: str) -> None:
    torch.manual_seed(0)
    model = shapes.mask_rcnn(rpn_post_nms_top_n_train=64, box_batch_size_per_image=32).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    recent = []
    for step in tqdm(range(1, steps + 1), unit="step", leave=False):
        batch = [shapes.draw((64, 64), objects) for objects in (1, 2, 2, 3)]
        targets = [{key: value.to(device) for key, value in target.items()} for _, target in batch]
        losses = model([image.to(device) for image, _ in batch], targets)
        loss = torch.stack(list(losses.values())).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        recent.append(loss.detach())
        if step % 10 == 0 or step == steps:
            tqdm.write(f"step {step:4}: loss {torch.stack(recent).mean():.3f}")
            recent.clear()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    print(tritonops.patch_torchvision())
    train(options.steps, options.device)


if __name__ == "__main__":
    main()
