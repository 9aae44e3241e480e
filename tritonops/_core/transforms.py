"""What the wrapper does under torch's transforms, where an operator must be right or say that it can't be."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tritonops._core.tensors import map_tensors, tensors_in
from tritonops._core.torch_private import in_forward_mode, in_jit_trace, in_torch_func

if TYPE_CHECKING:
    from tritonops._core.wrapper import Operator


def refuse_tracing(name: str) -> None:
    if not torch.compiler.is_dynamo_compiling() and in_jit_trace():
        raise NotImplementedError(
            f"torch.jit.trace would freeze the sizes and counts in tritonops' {name}. "
            "Use torch.export, torch.compile, or torch.onnx.export without dynamo=False"
        )


def exports_to_onnx() -> bool:
    if torch.compiler.is_dynamo_compiling():
        from tritonops._core import while_compiling

        return while_compiling.exports_to_onnx()
    return torch.onnx.is_in_onnx_export()


def refuse_derivatives(operator: "Operator[..., Any]", args: Sequence[Any]) -> bool:
    """Raises for those that torch would give as zeros. Returns whether a transform wants some of mere decisions."""
    in_func = in_torch_func()
    if not (in_func or in_forward_mode()):
        return False
    if not (operator.differentiable or operator.kind == "backward"):
        return True
    name, tensors = operator.name.removesuffix("_backward"), tensors_in(args)
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise NotImplementedError(f"tritonops has no forward-mode derivative of {name}")
    if in_func and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise NotImplementedError(f"tritonops' {name} has no derivative under torch.func; use torch.autograd")
    return False


def guarded(operator: "Operator[..., Any]", autograd: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps torch's `autograd` kernel, which every transform calls, in exported programs too."""

    def kernel(keys: Any, *args: Any) -> Any:
        if refuse_derivatives(operator, args):
            with torch.no_grad():
                return autograd(keys, *args)
        return autograd(keys, *args)

    return kernel


def one_at_a_time(name: str, overload: Any) -> Callable[..., Any]:
    """A rule for `vmap`."""

    def rule(info: Any, dims: Sequence[Any], *args: Any) -> tuple[Any, Any]:
        def item(arg: Any, dim: Any, index: int) -> Any:
            if isinstance(dim, list):
                return [item(*pair, index) for pair in zip(arg, dim, strict=True)]
            return arg if dim is None else arg.select(dim, index)

        def stacked(*parts: Tensor) -> Tensor:
            if any(part.shape != parts[0].shape for part in parts):
                raise NotImplementedError(f"vmap can't stack the results of tritonops' {name}, whose sizes differ")
            return torch.stack(parts)

        if not info.batch_size:
            raise NotImplementedError(f"tritonops' {name} can't be mapped over an empty dimension")
        calls = ([item(*pair, index) for pair in zip(args, dims, strict=True)] for index in range(info.batch_size))
        results = [overload(*call) for call in calls]
        outputs = map(stacked, *map(tensors_in, results))
        return map_tensors(lambda _: next(outputs), results[0]), map_tensors(lambda _: 0, results[0])

    return rule
