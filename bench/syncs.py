"""Counts the host syncs of a Mask R-CNN step, before and after `patch_torchvision`: `python -m bench.syncs`.

It runs on the CPU, and counts the reads that would wait for a GPU: of a value or a data-dependent size, from a tensor
that derives from the model or its inputs. Copies from the host to the device aren't counted.
"""

from collections.abc import Iterable
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.models.detection import maskrcnn_resnet50_fpn
from torchvision.ops import boxes

import tritonops
from examples import shapes
from tritonops._core.tensors import tensors_in

WAITING = (
    "aten::_local_scalar_dense",
    "aten::nonzero",
    "aten::masked_select",
    "aten::_unique2",
    "torchvision::nms",
    "tritonops::nms",
)


class SyncCounter(TorchDispatchMode):
    def __init__(self, on_device: Iterable[Tensor]) -> None:
        super().__init__()
        # Storages, because views share them and their Python objects last, while a tensor's may be made anew.
        self.storages, self.count = {tensor.untyped_storage() for tensor in on_device}, 0

    def on_device(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self.storages

    def __torch_dispatch__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(map(self.on_device, tensors_in(args))):
            self.storages.update(tensor.untyped_storage() for tensor in tensors_in(result))
            name = func.name().split(".")[0]
            # Indexing by a mask finds its non-zeros, unless it only fills in one number.
            selects = name == "aten::index" or (name == "aten::index_put_" and args[2].numel() > 1)
            self.count += name in WAITING or (selects and any(t.dtype == torch.bool for t in tensors_in(args[1])))
        return result


def count_syncs(model: torch.nn.Module, *inputs: Any) -> int:
    counter, tolist = SyncCounter([*model.parameters(), *tensors_in(inputs)]), Tensor.tolist

    def counted_tolist(tensor: Tensor) -> Any:
        counter.count += counter.on_device(tensor)
        return tolist(tensor)

    # At these sizes torchvision loops over classes only on a CPU.
    as_on_gpu = mock.patch.object(boxes, "_batched_nms_vanilla", boxes._batched_nms_coordinate_trick)
    with (
        counter,
        as_on_gpu,
        mock.patch.object(Tensor, "tolist", counted_tolist),
        torch.set_grad_enabled(model.training),
    ):
        outputs = model(*inputs)
        if model.training:
            torch.stack(list(outputs.values())).sum().backward()
    return counter.count


def main() -> None:
    torch.manual_seed(0)
    model = maskrcnn_resnet50_fpn(weights_backbone=None, num_classes=3, min_size=256, max_size=256)
    images, targets = zip(*(shapes.draw((256, 256), 3) for _ in range(2)), strict=True)
    for name, training, inputs in (
        ("training", True, (list(images), list(targets))),
        ("inference", False, (list(images),)),
    ):
        before = count_syncs(model.train(training), *inputs)
        with tritonops.patch_torchvision():
            print(f"{name}, 2 images: {before} syncs before the patch, {count_syncs(model, *inputs)} after")


if __name__ == "__main__":
    main()
