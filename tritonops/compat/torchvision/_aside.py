"""What works without the patch works with it: where we can't do a job, torchvision's own code gets the call."""

import functools
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx._symbolic_trace import is_fx_symbolic_tracing

Function = Callable[..., Any]


def stand_in(original: Function, replacement: Function, applies: Callable[[Any], bool] | None = None) -> Function:
    """Runs `replacement`, unless `applies` turns its first argument down. To pickle and TorchScript it's `original`."""

    def choose(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _is_transformed() or (applies and not applies(args[0])):
            return original(*args, **kwargs)
        try:
            return replacement(*args, **kwargs)
        except (TypeError, ValueError) as refusal:
            reason = str(refusal)
        result = original(*args, **kwargs)
        warnings.warn(f"tritonops left a call of {original.__qualname__} to torchvision: {reason}", stacklevel=3)
        return result

    def entry(*args: Any, **kwargs: Any) -> Any:
        return choose(args, kwargs)

    # TorchScript reads the source of `__wrapped__`, but looks its names up in the globals of the function itself.
    disguised = types.FunctionType(entry.__code__, original.__globals__, closure=entry.__closure__)
    return functools.update_wrapper(disguised, original)


def _is_transformed() -> bool:
    if torch.compiler.is_compiling():
        return torch.compiler.is_exporting() or torch._C._are_functorch_transforms_active()
    return bool(
        torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or is_fx_symbolic_tracing()
    )


def twice_differentiable(original: Function, replacement: Function) -> Function:
    """For a function of two tensors that torchvision writes in plain torch, and so can differentiate to any order."""
    first_name, second_name = original.__code__.co_varnames[:2]

    def function(*args: Any, **kwargs: Any) -> Tensor:
        result = replacement(*args, **kwargs)
        if not result.requires_grad or torch.compiler.is_compiling():
            return result
        pair = [*args[:2], *(kwargs.pop(name) for name in (first_name, second_name)[len(args) :])]
        return _Regrown.apply(lambda *pair: original(*pair, *args[2:], **kwargs), result, *pair)

    return function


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
