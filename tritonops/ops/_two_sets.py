"""What the operators that measure one set of boxes against another have in common."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritonops._core.dtypes import compute_dtype
from tritonops._core.wrapper import Operator
from tritonops.ops._gradients import saving_first


def empty_matrix(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    batch = torch.broadcast_shapes(boxes1.shape[:-2], boxes2.shape[:-2])
    return boxes1.new_empty(*batch, boxes1.shape[-2], boxes2.shape[-2], dtype=compute_dtype(boxes1, boxes2))


def swapped(measure: str) -> str:
    """The same measure with the sets exchanged. All are symmetric but those that divide by one box's area."""
    return {"first": "second", "second": "first"}.get(measure, measure)


def differentiate_each_set(
    forward: Operator[..., Tensor], backward: Operator[..., Tensor], exchanged: Callable[..., tuple[Any, ...]]
) -> None:
    """Gives `forward(boxes1, boxes2, *options)` its gradients, by one call of `backward` for each set that needs one.

    `backward(grad, boxes, others, *options)` is the gradient of the first set alone, before it is summed over broadcast
    dimensions and rounded to its type. `exchanged(grad, *options)` gives those arguments with the sets exchanged.
    """

    def gradient(boxes: Tensor, others: Tensor, grad: Tensor, *options: Any) -> Tensor:
        return backward(grad, boxes, others, *options).sum_to_size(boxes.shape).to(boxes.dtype)

    def differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        boxes1, boxes2 = ctx.saved_tensors
        return (
            gradient(boxes1, boxes2, grad, *ctx.options) if ctx.needs_input_grad[0] else None,
            gradient(boxes2, boxes1, *exchanged(grad, *ctx.options)) if ctx.needs_input_grad[1] else None,
        )

    forward.register_autograd(differentiate, saving_first(2))
