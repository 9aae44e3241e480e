"""The case table as pytest parameters."""

import pytest
import torch

from tritonops.testing.cases import TABLE
from tritonops.testing.inputs import generator
from tritonops.testing.table import map_tensors, tensors_in


def entries(where=lambda entry: True):
    return pytest.mark.parametrize("entry", [pytest.param(e, id=e.name) for e in TABLE if where(e)])


def samples(where=lambda entry, sample: True):
    rows = [pytest.param(e, s, id=f"{e.name}-{s.name}") for e in TABLE for s in e.samples if where(e, s)]
    return pytest.mark.parametrize(("entry", "sample"), rows)


def evaluate(entry, arguments, function=None, upstream_layout=lambda tensor: tensor):
    """The outputs, and the gradients of the differentiable arguments for seeded upstream gradients."""

    def leaf(tensor):
        return tensor.detach().requires_grad_(tensor.is_floating_point())

    leaves = {name: map_tensors(leaf, arguments[name]) for name in entry.differentiable if name in arguments}
    outputs = (function or entry.function)(**arguments | leaves)
    inputs = [tensor for tensor in tensors_in(leaves) if tensor.requires_grad]
    tracked = [tensor for tensor in tensors_in(outputs) if tensor.is_floating_point()]
    if not inputs or not tracked:
        return outputs, ()
    # Eighths are exact in every type, so all runs get the same upstream values.
    upstream = [upstream_layout((torch.randint(-8, 9, t.shape, generator=generator()) / 8).to(t)) for t in tracked]
    return outputs, torch.autograd.grad(tracked, inputs, upstream)


def run(route, entry, arguments, launches=True, **options):
    return route(evaluate, entry, arguments, launches=launches and entry.has_kernel, **options)
