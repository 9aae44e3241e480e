"""FLOP counters trace a model, which our operators refuse. Like MMCV's, they then enter the graph as one Python call.

A replay of the graph makes that call again, so no size or count is frozen.
"""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.compiler import is_compiling

from tritonops._core.tensors import map_tensors, tensors_in
from tritonops._core.torch_private import in_jit_trace, outside_jit_trace
from tritonops.patches._engine.parts import Function


def is_tracing() -> bool:
    return not is_compiling() and in_jit_trace()


def traceable(function: Function) -> Function:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not is_tracing():
            return function(*args, **kwargs)
        recorded = _Recorded(function, (args, kwargs))
        node: Any = type(function.__name__, (_Node,), {})  # a counter lists what it passed over by this name
        outputs = node.apply(recorded, *tensors_in((args, kwargs)))
        return _refilled(recorded.result, outputs)

    return call


def _refilled(nest: Any, tensors: Sequence[Tensor | None]) -> Any:
    supply = iter(tensors)
    return map_tensors(lambda _: next(supply), nest)


class _Recorded:
    """A call, from the tensors among its arguments to those among its results."""

    def __init__(self, function: Function, arguments: Any) -> None:
        self.function, self.result = function, None
        self.arguments = map_tensors(lambda _: _PLACE, arguments)

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        args, kwargs = _refilled(self.arguments, tensors)
        result = self.function(*args, **kwargs)
        self.result = map_tensors(lambda _: _PLACE, result)
        return tensors_in(result)


_PLACE = torch.empty(0, device="cpu")  # marks where a tensor goes, so that a graph keeps none of its example alive


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recorded: _Recorded, *tensors: Tensor) -> tuple[Tensor, ...]:
        with outside_jit_trace(), torch.enable_grad():
            needed = ctx.needs_input_grad[1:]
            ctx.inputs = [tensor.detach().requires_grad_(n) for tensor, n in zip(tensors, needed, strict=True)]
            ctx.outputs = recorded(ctx.inputs)
            kinds = [(output.shape, output.dtype, output.device) for output in ctx.outputs]
        # The tracer must have seen each result being made.
        results = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype, device in kinds]
        with outside_jit_trace():
            for result, output in zip(results, ctx.outputs, strict=True):
                result.copy_(output)
        ctx.mark_non_differentiable(*(r for r, o in zip(results, ctx.outputs, strict=True) if not o.requires_grad))
        return (*results, torch.empty(0, device="cpu"))  # a node needs an output, which an entry point may lack

    @classmethod
    def symbolic(cls, *_args: Any) -> NoReturn:
        raise NotImplementedError(f"tritonops' {cls.__name__} can't be exported by torch.onnx.export with dynamo=False")

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        pairs = [(output, grad) for output, grad in zip(ctx.outputs, grads, strict=False) if output.requires_grad]
        outputs, upstream = zip(*pairs, strict=True)
        wanted = [tensor for tensor in ctx.inputs if tensor.requires_grad]
        found = iter(torch.autograd.grad(outputs, wanted, upstream, retain_graph=True, allow_unused=True))
        return None, *(next(found) if tensor.requires_grad else None for tensor in ctx.inputs)
