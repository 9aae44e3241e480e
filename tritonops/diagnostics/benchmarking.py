"""`benchmark`: one call timed on ours, on torchvision and on the user's own functions, after checking their answers."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

import tritonops
from tritonops._core import routing, wrapper
from tritonops._core.checks import checked_int
from tritonops._core.tensors import map_tensors, tensors_in
from tritonops._core.torch_private import keeping_compiled_graphs
from tritonops.compat._engine.patch import is_patched
from tritonops.diagnostics import comparison, comparison_runs, machine, rendering, timing
from tritonops.diagnostics.comparison import Comparison
from tritonops.diagnostics.comparison_runs import Arguments, Function, Run
from tritonops.diagnostics.runner import INTERPRETER, NO_TRITON, find_runner
from tritonops.diagnostics.timing import Cost

PEER = "torchvision"
INTERPRETED = "it ran in Triton's interpreter, which is never timed"


def benchmark(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Benchmark":
    """Times `op(*args, **kwargs)`, forward and backward, beside torchvision if that has the function.

    It runs where the tensors are: on a GPU it times the kernel, and elsewhere the reference. Every answer is first
    compared with the reference's, as in `compare`. Triton's interpreter is never timed.

    Args:
        op: a function or module of tritonops, or any function that calls them.
    """
    with keeping_compiled_graphs():
        op, arguments, reference = comparison.begun(op, args, kwargs)
        task = _Task(op, arguments, reference)
        contenders = {"kernel" if task.on_gpu else "reference": task.ours()}
    if peer := comparison_runs.torchvision_name(op):
        contenders[PEER] = task.peer(peer)
    return Benchmark(task, contenders)


@dataclass(frozen=True)
class _Contender:
    costs: dict[str, Cost]  # by pass
    differences: list[str]
    note: str = ""  # why it wasn't timed, or how it was judged
    checked: bool = True  # False if it gave no answer to compare
    interpreted: bool = False


@dataclass(frozen=True)
class _Task:
    op: Function
    arguments: Arguments
    reference: Run

    @property
    def name(self) -> str:
        return comparison.name_of(self.op)

    @property
    def device(self) -> torch.device:
        devices = [tensor.device for tensor in tensors_in(self.arguments.values)]
        return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))

    @property
    def on_gpu(self) -> bool:
        return self.device.type in routing.GPU_TYPES

    def ours(self) -> _Contender:
        run, differences = self.reference, []
        if self.on_gpu:
            if not (runner := find_runner(self.device)):
                raise RuntimeError(f"the kernel can't be timed: {NO_TRITON}")
            if runner.interprets:
                raise timing.InterpreterError
            run = comparison_runs.on_kernel(self.op, self.arguments, runner)
            if not run.ran:
                return _Contender({}, [run.where], run.where)
            differences = self._judged("kernel", run, comparison.wrong_calls(run)).differences["kernel"]
        note = f"it changes {' and '.join(run.changed)}, so each round is timed on what the last one left"
        return _Contender(self._timed(self.op, run), differences, note if run.changed else "")

    def peer(self, name: str) -> _Contender:
        if is_patched(PEER):
            return _Contender({}, [], "it is patched, so its functions are ours")
        if any("roi" in call.name and not call.is_backward and call.has_odd_rois() for call, _ in self.reference.calls):
            return _Contender({}, [], "a RoI is padding, past the batch or not finite, and that may crash it")
        module = copy.deepcopy(self.op) if isinstance(self.op, nn.Module) else None
        function = comparison_runs.torchvisions(name, module)
        try:
            found = self.other(function)
            # Its own float32 misses our tolerance at real sizes, since it rounds positions.
            if found.differences and not any(module.parameters() if module else ()):
                wide = comparison_runs.as_it_is(functools.partial(_in_float64, function), self.arguments)
                if not self._judged(PEER, wide).differences[PEER]:
                    return replace(found, differences=[], note="it agrees only when run in float64")
        except Exception as error:  # it takes fewer types and arguments than we do
            return _Contender({}, [], _first_line(error))
        return found

    @keeping_compiled_graphs()
    def other(self, function: Function) -> _Contender:
        with tritonops.backend("auto"):
            run = comparison_runs.on_their_function(function, self.arguments)
        judged = self._judged("it", run)
        differences = judged.differences["it"]
        if run.where == INTERPRETER:
            return _Contender({}, differences, judged.doubt("it") or INTERPRETED, interpreted=True)
        if set(run.changed) - set(self.reference.changed):
            return _Contender({}, differences, "it isn't timed, since each round would get other values")
        return _Contender(self._timed(function, run), differences)

    def _judged(self, title: str, run: Run, wrong_calls: Sequence[str] = ()) -> Comparison:
        runs = {"reference": self.reference, title: run}
        return Comparison(self.name, self.arguments, runs, list(wrong_calls))

    @torch.inference_mode(False)
    def _timed(self, function: Function, run: Run) -> dict[str, Cost]:
        with tritonops.backend("auto"), comparison_runs.leaving_no_trace(function), _unverified():
            with torch.no_grad():
                call, _, _ = comparison_runs.prepared(function, self.arguments, tracked=False)
                costs = {"forward": self._cost(call)}
            if run.gradients and self.reference.gradients:
                with torch.enable_grad():
                    call, inputs, _ = comparison_runs.prepared(function, self.arguments)
                    outputs = comparison_runs.tracked_outputs(call())
                costs["backward"] = self._cost(timing.backward_pass(outputs, list(inputs.values())))
        return costs

    def _cost(self, call: timing.Call) -> Cost:
        with timing.refusing_the_interpreter():
            call()  # without a gradient it may compile anew
        return timing.cost(call, self.device, timing.SECONDS)


@contextlib.contextmanager
def _unverified() -> Iterator[None]:
    """Inside `verify()`, the reference would be timed with the kernel."""
    with wrapper.intercepted(wrapper.Operator.on_kernel) if wrapper.interceptors else contextlib.nullcontext():
        yield


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _in_float64(function: Function, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = map_tensors(lambda t: t.double() if t.is_floating_point() else t, (args, kwargs))
    return function(*args, **kwargs)


class Benchmark:
    """What `benchmark` measured. Ours is `"kernel"` on a GPU and `"reference"` elsewhere.

    It is true if ours and every function that `against` added agree with the reference.

    Attributes:
        costs: for each contender, the figures of `"forward"` and of `"backward"`, as far as they were timed.
        differences: for each contender, sentences on how it differs from the reference. Empty if it agrees.
    """

    def __init__(
        self, task: _Task, contenders: dict[str, _Contender], added: tuple[tuple[str, Function], ...] = ()
    ) -> None:
        self._task, self._contenders, self._added = task, contenders, added
        self._ours = next(iter(contenders))
        self.costs: dict[str, dict[str, Cost]] = {name: found.costs for name, found in contenders.items()}
        self.differences: dict[str, list[str]] = {name: found.differences for name, found in contenders.items()}

    def __bool__(self) -> bool:
        judged = (self._contenders[name] for name in (self._ours, *(name for name, _ in self._added)))
        return all(contender.checked and not contender.differences for contender in judged)

    def against(self, function: Callable[..., Any], name: str | None = None) -> "Benchmark":
        """This benchmark with one more contender: `function`, called with the same arguments."""
        name = comparison.new_name(function, name, {"reference", "kernel", *self._contenders})
        contenders = self._contenders | {name: self._task.other(function)}
        return Benchmark(self._task, contenders, (*self._added, (name, function)))

    def ratio(self, name: str, direction: str = "forward") -> float:
        """A contender's median latency over ours: above 1, it is slower. Both must agree with the reference."""
        if name not in self.costs:
            raise ValueError(f"name must be one of {', '.join(self.costs)}; got {name!r}")
        if direction not in ("forward", "backward"):
            raise ValueError(f"direction must be 'forward' or 'backward', got {direction!r}")
        for each in name, self._ours:
            if self.differences[each]:
                raise ValueError(f"{each} differs from the reference: {self.differences[each][0]}")
            if direction not in self.costs[each]:
                raise ValueError(f"{each} has no {direction} timing: {self._contenders[each].note or 'no gradient'}")
        theirs, ours = (self.costs[each][direction]["seconds"]["median"] for each in (name, self._ours))
        return theirs / ours

    def sweep(self, make: Callable[[int], Sequence[Any]], sizes: Iterable[int], unit: str = "size") -> "Sweep":
        """The same contenders at each size. `make(size)` returns a tuple that replaces the first arguments."""
        sizes, task, results = [checked_int("sizes", size, 1) for size in sizes], self._task, {}
        if not sizes:
            raise ValueError("sizes must not be empty")
        for size in sizes:
            if not isinstance(first := make(size), tuple | list):
                raise TypeError(f"make must return a tuple of arguments, got {type(first).__name__}")
            args, kwargs = task.arguments.starting_with(task.op, first)
            results[size] = benchmark(task.op, *args, **kwargs)
            for name, function in self._added:
                results[size] = results[size]._also(function, name, self._contenders[name].interpreted)
        return Sweep(results, unit)

    def _also(self, function: Function, name: str, interpreted: bool) -> "Benchmark":
        try:
            if not interpreted:  # that would only take long
                return self.against(function, name)
            untimed = _Contender({}, [], INTERPRETED, interpreted=True, checked=False)
        except Exception as error:  # such as running out of memory: the other sizes are still of use
            untimed = _Contender({}, [], f"raises {_first_line(error)}", checked=False)
        return Benchmark(self._task, self._contenders | {name: untimed}, (*self._added, (name, function)))

    def plot(self) -> Any:
        """A matplotlib figure of the latencies."""
        passes = {direction: self._costs_of(direction) for direction in self._directions()}
        wrong = [name for name, found in self.differences.items() if found]
        return comparison.drawing("timing_plots").bars(self._headline(), passes, wrong, self._place())

    def __repr__(self) -> str:
        return rendering.as_report(self._headline(), self._table(), self._notes())

    def _repr_html_(self) -> str:
        return rendering.as_html(self._headline(), self._table(), self._notes(), alarm="DIFFERS")

    def _place(self) -> str:
        return "GPU" if self._task.on_gpu else "CPU"

    def _headline(self) -> str:
        task = self._task
        name = machine.device_name(task.device if task.on_gpu else torch.device("cpu"))
        return f"{task.name}: the {'kernel on' if task.on_gpu else 'NumPy reference on a CPU,'} {name}"

    def _directions(self) -> list[str]:
        return ["forward", "backward"] if self._task.reference.gradients else ["forward"]

    def _costs_of(self, direction: str) -> dict[str, Cost]:
        return {name: costs[direction] for name, costs in self.costs.items() if direction in costs}

    def _table(self) -> list[list[str]]:
        columns = rendering.GPU_COLUMNS if self._task.on_gpu else ()
        table = [["", "", "Answer", "Latency, ms", *columns, f"Against the {self._ours}"]]
        for direction in self._directions():
            costs = self._costs_of(direction)
            for name, found in self._contenders.items():
                cost, ours = costs.get(name), costs.get(self._ours)
                answer = "DIFFERS" if found.differences else "" if name == "reference" else "agrees"
                if not cost and not found.differences:
                    answer = "no gradient" if found.costs else "not timed"
                figures = (
                    [rendering.figure(cost["seconds"]["median"], 1e3), *rendering.gpu_figures(cost)] if cost else []
                )
                fair = name != self._ours and not (found.differences or self.differences[self._ours])
                speed = rendering.speed(cost, ours) if cost and ours and fair else ""
                figures = (figures or ["-"] * (1 + len(columns)))[: 1 + len(columns)]
                table.append([direction if name == self._ours else "", name, answer, *figures, speed])
        return table

    def _notes(self) -> list[str]:
        notes = [f"{name}: {text}" for name, found in self._contenders.items() for text in found.differences]
        notes += [f"{name}: {found.note}" for name, found in self._contenders.items() if found.note]
        if not self._task.on_gpu:
            reason = "torch finds no GPU" if machine.best_device().type == "cpu" else "the tensors aren't on the GPU"
            notes.append(f"No kernel was timed, because {reason}.")
        return list(dict.fromkeys(notes))


class Sweep:
    """What `Benchmark.sweep` measured. It is true if the benchmark of every size is.

    Attributes:
        results: the `Benchmark` of each size.
    """

    def __init__(self, results: dict[int, Benchmark], unit: str) -> None:
        self.results, self._unit, self._first = results, unit, next(iter(results.values()))

    def __bool__(self) -> bool:
        return all(self.results.values())

    def plot(self) -> Any:
        """A matplotlib figure of latency over size. A contender is left out where it differs."""
        plots, panels = comparison.drawing("timing_plots"), dict[tuple[str, str], dict[str, list[Any]]]()
        for size, result in self.results.items():
            for direction in result._directions():
                for name, cost in result._costs_of(direction).items():
                    if not result.differences[name]:
                        lines = panels.setdefault((direction, self._unit), {})
                        lines.setdefault(name, []).append((size, *plots.quartiles(cost)))
        if not panels:
            raise ValueError("there is nothing to plot: no contender agrees with the reference")
        return plots.sweeps(self._first._headline(), panels, self._first._place())

    def __repr__(self) -> str:
        return rendering.as_report(self._first._headline(), self._table(), self._notes())

    def _repr_html_(self) -> str:
        return rendering.as_html(self._first._headline(), self._table(), self._notes(), alarm="DIFFERS")

    def _table(self) -> list[list[str]]:
        def cell(result: Benchmark, name: str, direction: str) -> str:
            cost = result._costs_of(direction).get(name)
            return "DIFFERS" if result.differences[name] else rendering.figure(cost and cost["seconds"]["median"], 1e3)

        names = list(self._first.costs)
        return [["", self._unit, *(f"{name}, ms" for name in names)]] + [
            [direction, f"{size:,}", *(cell(result, name, direction) for name in names)]
            for direction in self._first._directions()
            for size, result in self.results.items()
        ]

    def _notes(self) -> list[str]:
        notes = {size: result._notes() for size, result in self.results.items()}
        common = [note for note in self._first._notes() if all(note in some for some in notes.values())]
        own = [(size, note) for size, some in notes.items() for note in some if note not in common]
        return [f"{self._unit} = {size:,}: {note}" for size, note in own] + common
