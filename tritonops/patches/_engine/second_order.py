"""Second derivatives of the functions that a library writes in plain torch, and so can differentiate to any order."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritonops._core.dtypes import compute_dtype

Function = Callable[..., Tensor]


def twice_differentiable(ours: Function) -> Function:
    """A replacement that takes the original, and runs it only for a backward pass that builds a graph."""

    def replacement(original: Function, /, *args: Any, **kwargs: Any) -> Tensor:
        result = ours(*args, **kwargs)
        if not result.requires_grad or torch.compiler.is_compiling():
            return result
        given = dict(enumerate(args)) | kwargs
        keys = [key for key, value in given.items() if isinstance(value, Tensor) and value.is_floating_point()]
        tensors = [given.pop(key) for key in keys]  # autograd keeps these, so that checkpointing can free them
        return _Regrown.apply(functools.partial(_called, original, len(args), given, keys), result, *tensors)

    return replacement


def _called(function: Function, positional: int, others: dict[Any, Any], keys: list[Any], *tensors: Tensor) -> Tensor:
    dtype = compute_dtype(*tensors)  # autocast has ended, and `grid_sample` takes one type
    given = others | {key: tensor.to(dtype) for key, tensor in zip(keys, tensors, strict=True)}
    args = [given.pop(index) for index in range(positional)]
    return function(*args, **given)


class _Regrown(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, original: Function, result: Tensor, *tensors: Tensor) -> Tensor:
        ctx.original = original
        ctx.save_for_backward(*tensors)
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[2:]
        if not torch.is_grad_enabled():
            return None, grad, *(None for _ in needed)
        tensors = [tensor.view_as(tensor) for tensor in ctx.saved_tensors]
        result = ctx.original(*tensors)
        inputs = [tensor for tensor, wanted in zip(tensors, needed, strict=True) if wanted]
        grads = iter(torch.autograd.grad(result, inputs, grad.to(result.dtype), create_graph=True))
        return None, None, *(next(grads) if wanted else None for wanted in needed)
