"""The wrapper's eager door: when a call may skip `torch.library`, and how it then gets its gradient."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._C import _any_requires_grad as any_requires_grad
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.autograd import forward_ad

from tritonops import _backend

if TYPE_CHECKING:
    from tritonops._op import Operator

__all__ = ["any_requires_grad", "are_plain", "differentiable_call", "nothing_watches"]

# Dense memory and nothing else: no subclass's dispatch, wrapper of a transform, lazy negation or missing storage.
_PLAIN_KEYS = {"ADInplaceOrView"} | {
    prefix + device for prefix in ("", "Autograd", "Autocast") for device in ("CPU", "CUDA", "HIP", "XPU")
}
_plain_key_sets: dict[int, bool] = {}


def nothing_watches() -> bool:
    """Whether no mode, transform or tracer needs to see this thread's operators."""
    return not (
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
        or get_eval_frame_callback()  # between two compiled graphs, where Dynamo would trace the launchers
    )


def are_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether they are ordinary tensors, on one device, with no `__torch_function__` of their own or of a mode."""
    if torch.overrides.has_torch_function(tensors):
        return False
    device = tensors[0].device
    for tensor in tensors:
        keys = torch._C._dispatch_keys(tensor)
        plain = _plain_key_sets.get(keys.raw_repr())
        if plain is None:
            names = repr(keys).removeprefix("DispatchKeySet(").removesuffix(")").split(", ")
            plain = _plain_key_sets[keys.raw_repr()] = _PLAIN_KEYS.issuperset(names)
        if not plain or tensor.device != device:
            return False
    return True


def differentiable_call(
    operator: "Operator[..., Any]", backward: Callable[..., tuple[Any, ...]], setup_context: Callable[..., None]
) -> Callable[..., Any]:
    """`operator.run` under autograd, from the two functions that `torch.library` takes.

    Autograd doesn't look into lists, so the tensors of list arguments follow the arguments once more.
    """
    count, lists, returns_list = len(operator.parameters), operator.list_places, operator.returns_list

    def forward(ctx: Any, *args: Any) -> Any:
        ctx.backend, args = _backend.choice.name, args[:count]
        output = operator.run(args, ctx.backend)
        setup_context(ctx, args, output)
        return tuple(output) if returns_list else output

    def differentiate(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        results = backward(ctx, list(grads)) if returns_list else backward(ctx, *grads)
        if not lists:
            return results
        outside = (None if place in lists else result for place, result in enumerate(results[:count]))
        return (*outside, *(grad for place in lists for grad in results[place]))

    methods = {"forward": staticmethod(forward), "backward": staticmethod(differentiate)}
    function: Any = type(f"tritonops::{operator.name}", (torch.autograd.Function,), methods)
    # `Function.apply` itself only looks for what `nothing_watches` has ruled out.
    apply = super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def apply_to_lists(*args: Any) -> Any:
        output = apply(*args, *(tensor for place in lists for tensor in args[place]))
        return list(output) if returns_list else output

    return apply_to_lists if lists or returns_list else apply
