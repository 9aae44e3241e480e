"""The host time of the wrapper and of the argument checks: `python -m bench.wrapper` prints it as JSON.

Both go by the kernel route with nothing to launch. Without a GPU that route needs `TRITON_INTERPRET=1`.

The wrapper and a `custom_op` with the same body alternate in short batches: without autograd, forward with it, and
backward. The figures are the medians of the quickest tenth of those pairs. `make bench ARGS="-k wrapper"` runs it too.
"""

import contextlib
import functools
import json
import statistics
import sys
import time
import timeit
import types
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import tritonops
from tritonops._cases import TABLE
from tritonops._cases.entry import Entry
from tritonops._core.tensors import map_tensors
from tritonops._core.wrapper import Operator, operator
from tritonops.diagnostics import machine
from tritonops.diagnostics.benchmark.results import Overhead, Wrapper

BOUND_SECONDS = 15e-6
BATCHES, CALLS = 1000, 5  # many short batches, so that some run undisturbed


def idle(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    return boxes.new_empty(1)


def idle_backward(grad: Tensor, scores: Tensor, threshold: float) -> Tensor:
    return grad.new_empty(1)


def empty_custom_op() -> Callable[..., Tensor]:
    for function in idle_backward, idle:
        definition = torch.library.custom_op(f"tritonops_bench::{function.__name__}", function, mutates_args=())
    _attach(definition, torch.ops.tritonops_bench.idle_backward.default)
    return torch.ops.tritonops_bench.idle.default


def empty_operator() -> Callable[..., Tensor]:
    launchers = sys.modules["tritonops.kernels.idle"] = types.ModuleType("tritonops.kernels.idle")
    vars(launchers).update(idle=idle, idle_backward=idle_backward)
    forward = operator("idle", "_, _")(idle)
    _attach(forward, operator("idle", "_, _", kind="backward")(idle_backward))
    return forward


def _attach(forward: Any, backward: Callable[..., Tensor]) -> None:
    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])

    forward.register_autograd(
        lambda ctx, grad: (backward(grad, *ctx.saved_tensors, 0.5), None, None), setup_context=save
    )


def _calls(op: Callable[..., Tensor], device: torch.device) -> dict[str, Callable[[], Any]]:
    plain, tracked = torch.ones(1, device=device), torch.ones(1, device=device, requires_grad=True)
    output = op(tracked, plain, 0.5)
    return {
        "without autograd": functools.partial(op, plain, plain, 0.5),
        "forward with autograd": functools.partial(op, tracked, plain, 0.5),
        "backward": functools.partial(torch.autograd.grad, output, tracked, plain, retain_graph=True),
    }


def _overhead(baseline: Callable[[], Any], wrapped: Callable[[], Any]) -> Overhead:
    batches = [[timeit.timeit(call, number=CALLS) / CALLS for call in (baseline, wrapped)] for _ in range(BATCHES)]
    # Whole pairs, because each side's own best may come from a moment when the machine ran at another speed.
    quickest = sorted(batches, key=sum)[: max(BATCHES // 10, 1)]
    custom_op, wrapper = map(statistics.median, zip(*quickest, strict=True))
    return {"custom_op": custom_op, "wrapper": wrapper}


class _ReachedError(Exception):
    pass


def seconds_before_the_operator(entry: Entry, device: torch.device) -> float:
    """What a public function spends on checking and preparing the arguments of its first sample."""
    arguments, times = map_tensors(lambda tensor: tensor.to(device), entry.samples[0].make()), []

    def stop(*_args: Any, **_kwargs: Any) -> None:
        times.append(time.perf_counter() - start)
        raise _ReachedError

    with mock.patch.object(Operator, "__call__", stop):
        for _ in range(BATCHES):
            with contextlib.suppress(_ReachedError):
                start = time.perf_counter()
                entry.function(**arguments)
    return min(times)


def measure(device: torch.device) -> Wrapper:
    with tritonops.backend("triton"):
        baseline, wrapped = _calls(empty_custom_op(), device), _calls(empty_operator(), device)
        return {
            "bound": BOUND_SECONDS,
            "calls": {name: _overhead(baseline[name], wrapped[name]) for name in baseline},
            "checks": {entry.name: seconds_before_the_operator(entry, device) for entry in TABLE if entry.has_kernel},
        }


def over_the_bound(wrapper: Wrapper) -> dict[str, float]:
    added = {name: call["wrapper"] - call["custom_op"] for name, call in wrapper["calls"].items()}
    return {name: seconds for name, seconds in added.items() if seconds > wrapper["bound"]}


if __name__ == "__main__":
    print(json.dumps(measure(machine.best_device())))
