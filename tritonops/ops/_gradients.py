"""The ways of attaching a backward operator that several families share."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from tritonops._core.outputs import is_channels_last
from tritonops._core.wrapper import Operator


def saving_first(count: int) -> Callable[..., None]:
    """Saves that many arguments as tensors, and the others as `ctx.options`."""

    def save(ctx: Any, inputs: tuple[Any, ...], _output: Any) -> None:
        ctx.save_for_backward(*inputs[:count])
        ctx.options = inputs[count:]

    return save


def differentiate_wanted(forward: Operator[..., Any], backward: Operator[..., Any], places: Sequence[int]) -> None:
    """`backward(grad, *arguments, wanted)` gives a gradient for each of `places`, whose last is the last tensor."""
    count = places[-1] + 1

    def differentiate(ctx: Any, grad: Tensor) -> list[Tensor | None]:
        needed = ctx.needs_input_grad
        gradients = backward(grad, *ctx.saved_tensors, *ctx.options, [needed[place] for place in places])
        results: list[Tensor | None] = [None] * count
        for place, gradient in zip(places, gradients, strict=True):
            if needed[place]:
                results[place] = gradient
        return results

    forward.register_autograd(differentiate, saving_first(count))


def differentiate_maxima(forward: Operator[..., Any], backward: Operator[..., Tensor]) -> None:
    """For `forward(input, rois, bins_y, bins_x, *options)`, which returns each bin's maximum and where that lies."""

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(inputs[1], output[1])
        ctx.options = inputs[0].shape, is_channels_last(inputs[0]), *inputs[4:]
        ctx.set_materialize_grads(False)  # or autograd fills a gradient for the places with zeros

    def differentiate(ctx: Any, grad: Tensor | None, _places_grad: None) -> tuple[Tensor | None]:
        return (None if grad is None else backward(grad, *ctx.saved_tensors, *ctx.options),)

    forward.register_autograd(differentiate, save)
