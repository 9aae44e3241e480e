"""Runs a function forward and backward, with upstream gradients that are the same in every run."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tritonops._cases.entry import Entry
from tritonops._cases.inputs import generator
from tritonops._core.tensors import map_tensors, tensors_in


def seeded_upstream(output: Tensor) -> Tensor:
    """Eighths from -1 to 1, which are exact in every type."""
    return (torch.randint(-8, 9, output.shape, generator=generator(), device="cpu") / 8).to(output)


def leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.is_floating_point())


def evaluate(
    entry: Entry,
    arguments: dict[str, Any],
    function: Callable[..., Any] | None = None,
    upstream_layout: Callable[[Tensor], Tensor] = lambda tensor: tensor,
) -> tuple[Any, Sequence[Tensor]]:
    """The outputs of `entry`'s function, or of a stand-in, and the gradients of its differentiable arguments."""
    leaves = {name: map_tensors(leaf, arguments[name]) for name in entry.differentiable if name in arguments}
    outputs = (function or entry.function)(**arguments | leaves)
    inputs = [tensor for tensor in tensors_in(leaves) if tensor.requires_grad]
    tracked = [tensor for tensor in tensors_in(outputs) if tensor.is_floating_point()]
    if not inputs or not tracked:
        return outputs, ()
    return outputs, torch.autograd.grad(tracked, inputs, [upstream_layout(seeded_upstream(t)) for t in tracked])
