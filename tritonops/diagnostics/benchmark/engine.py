"""The engine of all benchmarks: contenders get the same arguments, are judged by one rule, and are timed alike."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

import tritonops
from tritonops._core import routing, wrapper
from tritonops._core.tensors import map_tensors, tensors_in
from tritonops._core.torch_private import keeping_compiled_graphs
from tritonops.diagnostics.benchmark import timing
from tritonops.diagnostics.benchmark.timing import Call, Cost, Repeat
from tritonops.diagnostics.compare import runs
from tritonops.diagnostics.compare.runs import Arguments, Function, Run
from tritonops.diagnostics.runner import INTERPRETER

INTERPRETED = "it ran in Triton's interpreter, which is never timed"


@dataclass(frozen=True)
class Outcome:
    """What became of one contender."""

    costs: dict[str, Cost] = field(default_factory=dict)  # by direction
    differences: list[str] = field(default_factory=list)
    note: str = ""  # why it wasn't timed, or how it was judged
    checked: bool = True  # False if it gave no answer to judge
    interpreted: bool = False


@dataclass(frozen=True)
class Engine:
    arguments: Arguments
    standard: Run  # the answer that contenders must give
    judge: Callable[[Run], tuple[list[str], str]]  # how a run differs, and why it may be right all the same
    directions: Sequence[str]
    seconds: float = timing.SECONDS
    times_wrong_answers: bool = True
    no_grad: bool = True  # for the forward pass, in case a user's function has parameters that it would track

    @property
    def device(self) -> torch.device:
        """That of the tensors; or of the results, for a function such as `decode_rle` that takes none."""
        devices = [tensor.device for tensor in tensors_in(self.arguments.values)] or self.standard.devices
        return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))

    @property
    def on_gpu(self) -> bool:
        return self.device.type in routing.GPU_TYPES

    @keeping_compiled_graphs()
    def enter(
        self, function: Function, repeat: Repeat = timing.in_a_loop, unrounded: Function | None = None
    ) -> Outcome:
        """Judges `function` and times it. If it differs, a float64 run of `unrounded` may agree in its place."""
        run = answer_of(function, self.arguments)
        (differences, doubt), note = self.judge(run), ""
        if run.where == INTERPRETER:
            return Outcome({}, differences, doubt or INTERPRETED, interpreted=True)
        if set(run.changed) - set(self.standard.changed):
            return Outcome({}, differences, "it isn't timed, since each round would get other values")
        if differences and unrounded and not self.judge(answer_of(_in_float64(unrounded), self.arguments))[0]:
            differences, note = [], "it agrees only when run in float64"
        timed = self.times_wrong_answers or not differences
        return Outcome(self.costs(function, run, repeat) if timed else {}, differences, note)

    @torch.inference_mode(False)
    @keeping_compiled_graphs()
    def costs(self, function: Function, run: Run, repeat: Repeat = timing.in_a_loop) -> dict[str, Cost]:
        """Of a function that has given `run`, in each direction that it has."""
        costs = {}
        with tritonops.backend("auto"), runs.leaving_no_trace(function), unverified():
            for direction in (one for one in self.directions if one == "forward" or run.gradients):
                call = one_round(function, self.arguments, direction)
                with torch.set_grad_enabled(not self.no_grad):
                    if direction == "forward" and self.no_grad:
                        with timing.refusing_the_interpreter():
                            call()  # in this mode it may compile anew
                    costs[direction] = timing.cost(call, self.device, self.seconds, repeat)
        return costs


def one_round(function: Function, arguments: Arguments, direction: str) -> Call:
    """The forward pass, or the backward pass of a forward pass that is made here."""
    call, inputs, _ = runs.prepared(function, arguments, tracked=direction == "backward")
    if direction == "forward":
        return call
    with torch.enable_grad():
        return timing.backward_pass(runs.tracked_outputs(call()), list(inputs.values()))


def answer_of(function: Function, arguments: Arguments) -> Run:
    """Whatever TRITONOPS_BACKEND says, our operators run their kernels on a GPU, and the reference elsewhere."""
    with tritonops.backend("auto"):
        return runs.on_their_function(function, arguments)


@contextlib.contextmanager
def unverified() -> Iterator[None]:
    """Inside `verify()`, the reference would be timed with the kernel."""
    with wrapper.intercepted(wrapper.Operator.on_kernel) if wrapper.interceptors else contextlib.nullcontext():
        yield


def _in_float64(function: Function) -> Function:
    widened = functools.partial(map_tensors, lambda t: t.double() if t.is_floating_point() else t)

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*widened(args), **widened(kwargs))

    return call
