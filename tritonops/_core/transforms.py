"""What the wrapper does under torch's transforms, where an operator must be right or say that it can't be."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map

if TYPE_CHECKING:
    from tritonops._core.wrapper import Operator


def refuse_tracing(name: str) -> None:
    if torch.jit.is_tracing():
        raise NotImplementedError(
            f"torch.jit.trace would freeze the sizes and counts in tritonops' {name}. "
            "Use torch.export, torch.compile, or torch.onnx.export without dynamo=False"
        )


def exports_to_onnx() -> bool:
    return torch.onnx.is_in_onnx_export()


# The exporter tries again through Dynamo, which would say no. This is `assume_constant_result` without its import.
vars(exports_to_onnx)["_dynamo_marked_constant"] = True


def guarded(operator: "Operator[..., Any]", autograd: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps torch's `autograd` kernel, which every transform calls, and which would give zeros in forward mode."""

    def kernel(keys: Any, *args: Any) -> Any:
        in_func = torch._C._are_functorch_transforms_active()
        if in_func or forward_ad._current_level >= 0:
            tensors = [value for value in tree_leaves(args) if isinstance(value, Tensor)]
            if not (operator.differentiable or operator.name.endswith("_backward")):
                with torch.no_grad():  # indices and decisions have no derivative
                    return autograd(keys, *args)
            name = operator.name.removesuffix("_backward")
            if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
                raise NotImplementedError(f"tritonops has no forward-mode derivative of {name}")
            if in_func and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
                raise NotImplementedError(f"tritonops' {name} has no derivative under torch.func; use torch.autograd")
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
        result = tree_map(stacked, *(overload(*call) for call in calls))
        return result, tree_map(lambda _: 0, result)

    return rule
