"""One patched training step in each of two processes; the second has no objects. Each saves its gradients."""

import sys
from pathlib import Path

import torch

import tritonops
from tests.support import detectors

MODELS = ("mask_rcnn", "keypoint_rcnn", "retinanet")


def step(rank, folder):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    tritonops.patch_torchvision()
    for name in MODELS:
        model = torch.nn.parallel.DistributedDataParallel(detectors.build(name))
        for _ in range(2):  # a parameter that got no gradient is reported by the next step
            model.zero_grad()
            inputs = detectors.batch(objects=(0, 0) if rank else (2, 1))
            torch.manual_seed(2)
            sum(model(*inputs).values()).backward()
        torch.save([parameter.grad for parameter in model.parameters()], folder / f"{name}-{rank}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(step, (Path(sys.argv[1]),), nprocs=2, start_method="fork")
