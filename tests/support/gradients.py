"""Runs an operator forward and backward in one call, so that a route covers both."""

import torch

from tritonops._cases.evaluation import seeded_upstream
from tritonops._cases.inputs import generator


def with_gradient(function, features, *args, upstream=None):
    """The output and the gradient of `features`. The default upstream is odd sixteenths: never 0, and exact in sums."""
    leaf = features.detach().requires_grad_()
    out = function(leaf, *args)
    if upstream is None:
        upstream = (2 * torch.randint(-8, 8, out.shape, generator=generator()) + 1) / 16
    return out.detach(), *torch.autograd.grad(out, leaf, upstream.to(out))


def with_gradients(*args, function, wrt, upstream=seeded_upstream):
    """The output, and the gradients of the arguments at the places `wrt`."""
    args = [arg.detach().requires_grad_() if place in wrt else arg for place, arg in enumerate(args)]
    out = function(*args)
    return out.detach(), *torch.autograd.grad(out, [args[place] for place in wrt], upstream(out))


def second_derivatives(slopes, inputs):
    """The gradients of the slopes' squared norm, or None where an older torch can't differentiate grid_sample twice."""
    try:
        return torch.autograd.grad(sum(slope.square().sum() for slope in slopes), inputs)
    except RuntimeError as error:
        if torch.__version__ >= "2.14" or "aten::grid_sampler_2d_backward is not implemented" not in str(error):
            raise
        return None
