"""torchvision's own float32 CUDA kernels, run in the simulator: the baseline for counted work.

The kernels come from the PTX inside the installed torchvision wheel. The launch shapes and the
torch calls around them follow torchvision's host code.
"""

import functools
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import Tensor

from .driver import cuobjdump
from .kernel import Kernel
from .parse import entry_names


@functools.cache
def _binary() -> tuple[list[str], str]:
    library = str(next(Path(torchvision.__file__).parent.glob("_C*.so")))
    with tempfile.TemporaryDirectory() as folder:
        cuobjdump("-xptx", "all", library, cwd=folder)
        modules = [path.read_text() for path in sorted(Path(folder).iterdir())]
    return modules, cuobjdump("-res-usage", "-arch", "sm_90", library)


@functools.cache
def _kernel(name: str) -> Kernel:
    modules, usage = _binary()
    for ptx in modules:
        for entry in entry_names(ptx):
            if re.search(rf"\d{name}(IfE|IfiE|E)", entry):
                found = re.findall(rf"{entry}:\s+REG:(\d+) STACK:(\d+)", usage)
                registers, spilled = map(int, found[0])
                return Kernel(ptx, entry, f"torchvision.{name}", registers, spilled)
    raise LookupError(f"this torchvision build has no PTX for {name}")


def _launch(name: str, grid: tuple[int, ...], threads: int, *args: Any, **options: int) -> None:
    _kernel(name).launch(grid, threads, [(f"argument {i}", a) for i, a in enumerate(args)], **options)


def _elementwise(name: str, count: int, *args: Any) -> None:
    _launch(name, (min(-(-count // 512), 4096),), 512, count, *args)


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    order = scores.sort(descending=True, stable=True).indices
    n, words = len(order), -(-len(order) // 64)
    mask, keep = torch.empty(n * words, dtype=torch.int64), torch.zeros(n, dtype=torch.bool)
    _launch("nms_kernel_impl", (words, words), 64, n, float(iou_threshold), boxes.index_select(0, order), mask)
    _launch("gather_keep_from_mask", (1,), min(words, 64), keep, mask, n, shared=8 * words)
    return order.masked_select(keep)


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """The coordinate-offset route, which torchvision takes on CUDA up to 25,000 boxes."""
    return nms(boxes + (idxs.to(boxes) * (boxes.max() + 1))[:, None], scores, iou_threshold)


def box_iou_rotated(a: Tensor, b: Tensor) -> Tensor:
    out, grid = torch.empty(len(a), len(b)), (-(-len(a) // 32), -(-len(b) // 16))
    _launch("box_iou_rotated_cuda_kernel", grid, 512, len(a), len(b), a, b, out, row=32)
    return out


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rois: Tensor, op: str, size: int, scale: float, *sampling: int) -> Tensor:
        x, rois = x.contiguous(), rois.contiguous()
        sensitive = op.startswith("ps_")
        out = torch.zeros(len(rois), x.shape[1] // size**2 if sensitive else x.shape[1], size, size)
        index = [] if op == "roi_align" else [torch.zeros_like(out, dtype=torch.int32)]
        depth = [out.shape[1]] if sensitive else []
        geometry = (float(scale), *x.shape[1:], size, size, *sampling)
        _elementwise(f"{op}_forward_kernel_impl", out.numel(), x, *geometry, rois, *depth, out, *index)
        ctx.call = (op, x.shape, rois, geometry, index, depth, len(sampling))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        op, shape, rois, geometry, index, depth, extra = ctx.call
        grad, result = grad.contiguous(), torch.zeros(shape)
        count = [] if op.endswith("align") else [len(rois)]
        strides = () if depth else grad.stride()
        args = (grad, *index, *count, *geometry, *depth, result, rois, *strides, result.numel())
        _elementwise(f"{op}_backward_kernel_impl", grad.numel(), *args)
        return result, *[None] * (4 + extra)


def roi_align(
    x: Tensor, rois: Tensor, size: int, scale: float = 1.0, sampling_ratio: int = -1, aligned: bool = False
) -> Tensor:
    return _Pool.apply(x, rois, "roi_align", size, scale, sampling_ratio, aligned)


def multiscale_roi_align(
    features: list[Tensor],
    rois: Tensor,
    size: int,
    scales: list[float],
    sampling_ratio: int = -1,
    pool: Any = roi_align,
) -> Tensor:
    """A pass and a host sync for each level of a pyramid that starts at stride 4."""
    side = (rois[:, 3:] - rois[:, 1:3]).prod(1).sqrt()
    levels = (2 + 1e-6 + (side / 224).log2()).floor().clamp(0, len(features) - 1)
    out = rois.new_zeros(len(rois), features[0].shape[1], size, size)
    for level, (x, scale) in enumerate(zip(features, scales, strict=False)):
        chosen = torch.where(levels == level)[0]
        out[chosen] = pool(x, rois[chosen], size, scale, sampling_ratio)
    return out


def roi_pool(x: Tensor, rois: Tensor, size: int, scale: float = 1.0) -> Tensor:
    return _Pool.apply(x, rois, "roi_pool", size, scale)


def ps_roi_align(x: Tensor, rois: Tensor, size: int, scale: float = 1.0, sampling_ratio: int = -1) -> Tensor:
    return _Pool.apply(x, rois, "ps_roi_align", size, scale, sampling_ratio)


def ps_roi_pool(x: Tensor, rois: Tensor, size: int, scale: float = 1.0) -> Tensor:
    return _Pool.apply(x, rois, "ps_roi_pool", size, scale)


class _DeformConv(torch.autograd.Function):
    """With one group of weights, and all images at once, as torchvision takes up to 32."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *options: Any
    ) -> Tensor:
        y_step, x_step, y_padding, x_padding, y_gap, x_gap, groups, offset_groups, masked = options
        if groups != 1 or len(x) > 32:
            raise NotImplementedError("the peer of deform_conv2d takes one group and at most 32 images")
        x, weight, offset, mask = (tensor.contiguous() for tensor in (x, weight, offset, mask))
        (images, channels), size = x.shape[:2], offset.shape[2:]
        window = (*x.shape[2:], *weight.shape[2:], y_padding, x_padding, y_step, x_step, y_gap, x_gap, images)
        ctx.call = x, weight, offset, mask, bias, window, (offset_groups, *size, masked)
        out, products = torch.zeros(images, len(weight), *size), torch.zeros(len(weight), images * size.numel())
        patches = torch.zeros(weight[0].numel(), products.shape[1])
        _elementwise(
            "deformable_im2col_kernel", channels * products.shape[1], x, offset, mask, *window, channels, *ctx.call[-1],
            patches,
        )  # fmt: skip
        products.addmm_(weight.flatten(1), patches)
        return out.copy_(products.view(-1, images, *size).transpose(0, 1)) + bias.view(-1, 1, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, offset, mask, bias, window, rest = ctx.call
        grad, channels = grad.contiguous(), x.shape[1]
        x_grad, weight_grad, offset_grad, mask_grad = map(torch.zeros_like, (x, weight, offset, mask))
        patches = torch.empty(weight[0].numel(), grad[:, 0].numel()).zero_()
        patches.addmm_(weight.flatten(1).T, grad.transpose(0, 1).flatten(1))
        _elementwise(
            "deformable_col2im_coord_kernel", offset.numel(), patches, x, offset, mask, channels, *window,
            offset.shape[1], *rest, offset_grad, mask_grad,
        )  # fmt: skip
        _elementwise(
            "deformable_col2im_kernel", patches.numel(), patches, offset, mask, channels, *window, *rest, x_grad
        )
        _elementwise(
            "deformable_im2col_kernel", channels * patches.shape[1], x, offset, mask, *window, channels, *rest, patches
        )
        weight_grad.flatten(1).addmm_(grad.transpose(0, 1).flatten(1), patches.T)
        return x_grad, weight_grad, offset_grad, mask_grad, torch.ones_like(bias) * grad.sum((0, 2, 3)), *[None] * 9


deform_conv2d = _DeformConv.apply  # it stands for `torch.ops.torchvision.deform_conv2d`, and has its arguments
