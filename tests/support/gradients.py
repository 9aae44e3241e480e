"""Runs an operator forward and backward in one call, so that a route covers both."""

import torch

from tritonops._cases.inputs import generator


def with_gradient(function, features, *args, upstream=None):
    """The output and the gradient of `features`. The default upstream is odd sixteenths: never 0, and exact in sums."""
    leaf = features.detach().requires_grad_()
    out = function(leaf, *args)
    if upstream is None:
        upstream = (2 * torch.randint(-8, 8, out.shape, generator=generator()) + 1) / 16
    return out.detach(), *torch.autograd.grad(out, leaf, upstream.to(out))
