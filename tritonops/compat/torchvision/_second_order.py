"""Second derivatives of the functions that torchvision writes in plain torch, and so can differentiate to any order."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Tensor]


def twice_differentiable(ours: Function, original: Function, /, *args: Any, **kwargs: Any) -> Tensor:
    """Calls `ours`, a function of two tensors and some options."""
    result = ours(*args, **kwargs)
    if not result.requires_grad or torch.compiler.is_compiling():
        return result
    pair = [*args[:2], *(kwargs.pop(name) for name in original.__code__.co_varnames[len(args) : 2])]
    return _Regrown.apply(lambda *pair: original(*pair, *args[2:], **kwargs), result, *pair)


class _Regrown(torch.autograd.Function):
    """Passes our result on. A backward pass that builds a graph goes through torchvision's code in place of ours."""

    @staticmethod
    def forward(ctx: Any, original: Function, result: Tensor, first: Tensor, second: Tensor) -> Tensor:
        ctx.original = original
        ctx.save_for_backward(first, second)
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return None, grad, None, None
        pair, needed = [tensor.view_as(tensor) for tensor in ctx.saved_tensors], ctx.needs_input_grad[2:]
        result = ctx.original(*pair)
        inputs = [tensor for tensor, wanted in zip(pair, needed, strict=True) if wanted]
        grads = iter(torch.autograd.grad(result, inputs, grad.to(result.dtype), create_graph=True))
        return None, None, *(next(grads) if wanted else None for wanted in needed)
