"""The wrapper's eager door: when a call may skip `torch.library`, and how it then gets its gradient."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.overrides import has_torch_function_unary

from tritonops._core import routing
from tritonops._core.torch_private import (
    dynamo_watches,
    in_dispatch_mode,
    in_forward_mode,
    in_jit_trace,
    in_torch_func,
    quick_apply,
)

if TYPE_CHECKING:
    from tritonops._core.wrapper import Operator


def nothing_watches() -> bool:
    """Whether no mode, transform or tracer needs to see this thread's operators."""
    return not (
        in_dispatch_mode()
        or in_torch_func()
        or has_torch_function_unary(None)  # under a function mode everything has one
        or in_jit_trace()
        or in_forward_mode()
        or dynamo_watches()
    )


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory holds its values, and its type has no say in operators."""
    if type(tensor) is not Tensor and type(tensor) is not Parameter:
        return False
    try:
        has_memory = tensor.data_ptr() or not (tensor.numel() or tensor.is_meta)
    except RuntimeError:  # the wrapper of a transform
        return False
    return bool(has_memory) and not tensor.is_neg()


def tensor_picker(types: Sequence[str]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """For a schema's argument types: a quick function that picks the tensors out of a call's arguments."""
    places = [place for place, kind in enumerate(types) if "Tensor" in kind]
    if "Tensor[]" in types:
        return lambda args: [t for at in places for t in (args[at] if isinstance(args[at], list) else (args[at],))]
    return itemgetter(*places) if len(places) > 1 else itemgetter(slice(1))


def differentiable_call(
    operator: "Operator[..., Any]", backward: Callable[..., tuple[Any, ...]], setup_context: Callable[..., None]
) -> Callable[..., Any]:
    """`operator.run` under autograd, from the two functions that `torch.library` takes.

    Autograd doesn't look into lists, so the tensors of list arguments follow the arguments once more.
    """
    count, lists, returns_list = len(operator.parameters), operator.list_places, operator.returns_list

    def forward(ctx: Any, *args: Any) -> Any:
        ctx.backend, args = routing.choice.name, args[:count]
        output = operator.run(args, ctx.backend, (args[0][0] if 0 in lists else args[0]).device)
        if isinstance(output, Tensor):
            ctx.set_materialize_grads(False)  # with no gradient for it, there is nothing to do
        setup_context(ctx, args, output)
        return tuple(output) if returns_list else output

    def differentiate(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        results = backward(ctx, list(grads)) if returns_list else backward(ctx, *grads)
        if not lists:
            return results
        if results[lists[0]] is None:
            return (None,) * len(ctx.needs_input_grad)
        outside = (None if place in lists else result for place, result in enumerate(results[:count]))
        return (*outside, *(grad for place in lists for grad in results[place]))

    gradients = differentiate if lists or returns_list else backward
    methods = {"forward": staticmethod(forward), "backward": staticmethod(gradients)}
    apply = quick_apply(type(f"tritonops::{operator.name}", (torch.autograd.Function,), methods))

    def apply_to_lists(*args: Any) -> Any:
        output = apply(*args, *(tensor for place in lists for tensor in args[place]))
        return list(output) if returns_list else output

    return apply_to_lists if lists or returns_list else apply
