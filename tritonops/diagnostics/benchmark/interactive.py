"""`benchmark`: one call timed on ours, on torchvision and on the user's own functions, after checking their answers."""

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from tritonops._core.checks import checked_int
from tritonops._core.torch_private import keeping_compiled_graphs
from tritonops.diagnostics import machine, rendering
from tritonops.diagnostics.benchmark import tables, timing
from tritonops.diagnostics.benchmark.engine import INTERPRETED, Engine, Outcome
from tritonops.diagnostics.benchmark.timing import Cost
from tritonops.diagnostics.compare import comparison, runs
from tritonops.diagnostics.compare.comparison import Comparison
from tritonops.diagnostics.compare.runs import Arguments, Function, Run
from tritonops.diagnostics.runner import INTERPRETER, NO_TRITON, find_runner
from tritonops.patches._engine.patch import is_patched

PEER = "torchvision"


def benchmark(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Benchmark":
    """Times `op(*args, **kwargs)`, forward and backward, beside torchvision if that has the function.

    It runs where the tensors are: on a GPU it times the kernel, and elsewhere the reference. Every answer is first
    compared with the reference's, as in `compare`. Triton's interpreter is never timed.

    It works on copies of the tensors. The backward pass is timed for the arguments whose gradients `compare` checks.

    torchvision rounds RoI positions to float32, which misses our tolerance on large maps. If its float64 run agrees, it
    counts as agreeing, with a note. It is left out while it is patched, and for RoIs that may crash it.

    Args:
        op: a function or module of tritonops, any function that calls them, or a reference of your own for an operator
            that tritonops lacks. That is timed on any device, and `against` adds your kernel.
    """
    with keeping_compiled_graphs():
        op, arguments, reference = comparison.begun(op, args, kwargs)
        directions = ["forward", "backward"] if reference.gradients else ["forward"]
        judge = functools.partial(_judged, arguments, reference)
        engine = Engine(arguments, reference, judge, directions, timing.SECONDS)
        runs_our_kernel = engine.on_gpu and not reference.is_the_users
        contenders = {"kernel" if runs_our_kernel else "reference": _ours(op, engine)}
    if name := runs.torchvision_name(op):
        contenders[PEER] = _peer(op, name, engine)
    return Benchmark(op, engine, contenders)


def _judged(arguments: Arguments, reference: Run, run: Run) -> tuple[list[str], str]:
    compared = Comparison("", arguments, {"reference": reference, "it": run}, [])
    return compared.differences["it"], compared.doubt("it")


def _ours(op: Function, engine: Engine) -> Outcome:
    run, differences = engine.standard, []
    if run.where == INTERPRETER:
        return Outcome(note=INTERPRETED, interpreted=True)
    if engine.on_gpu and not run.is_the_users:
        if not (runner := find_runner(engine.device)):
            raise RuntimeError(f"the kernel can't be timed: {NO_TRITON}")
        if runner.interprets:
            raise timing.InterpreterError
        run = runs.on_kernel(op, engine.arguments, runner)
        if not run.ran:
            return Outcome({}, [run.where], run.where)
        both = {"reference": engine.standard, "kernel": run}
        differences = Comparison("", engine.arguments, both, comparison.wrong_calls(run)).differences["kernel"]
    note = f"it changes {' and '.join(run.changed)}, so each round is timed on what the last one left"
    return Outcome(engine.costs(op, run), differences, note if run.changed else "")


def _peer(op: Function, name: str, engine: Engine) -> Outcome:
    if is_patched(PEER):
        return Outcome(note="it is patched, so its functions are ours")
    if any(call.has_odd_rois() for call, _ in engine.standard.calls):
        return Outcome(note="a RoI is padding, past the batch or not finite, and that may crash it")
    module = copy.deepcopy(op) if isinstance(op, nn.Module) else None
    function = runs.torchvisions(name, module)
    try:
        # Its own float32 misses our tolerance at real sizes, since it rounds positions.
        return engine.enter(function, unrounded=None if module and list(module.parameters()) else function)
    except Exception as error:  # it takes fewer types and arguments than we do
        return Outcome(note=_first_line(error))


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


class Benchmark:
    """What `benchmark` measured. Ours is `"kernel"` on a GPU, and `"reference"` elsewhere or if it is your own.

    It is true if ours and every function that `against` added agree with the reference. With a reference of your own,
    it is false until you add a function.

    Attributes:
        costs: for each contender, the figures of `"forward"` and of `"backward"`, as far as they were timed. Each has
            `rounds`, and `seconds` as `min`, `q1`, `median`, `q3` and `max`. It also has `host_seconds`,
            `device_seconds`, `peak_bytes`, `launches` and `syncs`, which are None on a CPU.
        differences: for each contender, sentences on how it differs from the reference. Empty if it agrees.
    """

    def __init__(
        self, op: Function, engine: Engine, contenders: dict[str, Outcome], added: tuple[tuple[str, Function], ...] = ()
    ) -> None:
        self._op, self._engine, self._contenders, self._added = op, engine, contenders, added
        self._ours = next(iter(contenders))
        self.costs: dict[str, dict[str, Cost]] = {name: found.costs for name, found in contenders.items()}
        self.differences: dict[str, list[str]] = {name: found.differences for name, found in contenders.items()}

    def __bool__(self) -> bool:
        if self._engine.standard.is_the_users and not self._added:
            return False
        judged = (self._contenders[name] for name in (self._ours, *(name for name, _ in self._added)))
        return all(contender.checked and not contender.differences for contender in judged)

    def against(self, function: Callable[..., Any], name: str | None = None) -> "Benchmark":
        """This benchmark with one more contender: `function`, called with the same arguments.

        A Triton kernel on CPU tensors is checked in the interpreter, which suits small inputs only, and isn't timed.
        Nor is a function that changes its arguments. One under `torch.compile` is compiled before it is timed.
        """
        name = comparison.new_name(function, name, {"reference", "kernel", *self._contenders})
        return self._with(name, function, self._engine.enter(function))

    def _with(self, name: str, function: Function, outcome: Outcome) -> "Benchmark":
        return Benchmark(self._op, self._engine, self._contenders | {name: outcome}, (*self._added, (name, function)))

    def ratio(self, name: str, direction: str = "forward") -> float:
        """A contender's median latency over ours: above 1, the contender is slower.

        It raises `ValueError` if either differs from the reference or wasn't timed.
        """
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
        """The same contenders at each size. `make(size)` returns a tuple that replaces the first arguments.

        A contender that ran in the interpreter is neither checked nor timed. One that raises at some size, as when
        memory runs out, gets a note there. Either makes the sweep false.
        """
        sizes, results = [checked_int("sizes", size, 1) for size in sizes], {}
        if not sizes:
            raise ValueError("sizes must not be empty")
        for size in sizes:
            if not isinstance(first := make(size), tuple | list):
                raise TypeError(f"make must return a tuple of arguments, got {type(first).__name__}")
            args, kwargs = self._engine.arguments.starting_with(self._op, first)
            results[size] = benchmark(self._op, *args, **kwargs)
            for name, function in self._added:
                results[size] = results[size]._also(function, name, self._contenders[name].interpreted)
        return Sweep(results, unit)

    def _also(self, function: Function, name: str, interpreted: bool) -> "Benchmark":
        try:
            if not interpreted:  # that would only take long
                return self.against(function, name)
            untimed = Outcome(note=INTERPRETED, checked=False, interpreted=True)
        except Exception as error:  # such as running out of memory: the other sizes are still of use
            untimed = Outcome(note=f"raises {_first_line(error)}", checked=False)
        return self._with(name, function, untimed)

    def plot(self) -> Any:
        """A matplotlib figure of the latencies."""
        passes = {direction: self._costs_of(direction) for direction in self._engine.directions}
        wrong = [name for name, found in self.differences.items() if found]
        return comparison.drawing("benchmark.plots").bars(self._headline(), passes, wrong, self._place())

    def __repr__(self) -> str:
        return rendering.as_report(self._headline(), self._table(), self._notes())

    def _repr_html_(self) -> str:
        return rendering.as_html(self._headline(), self._table(), self._notes(), alarm="DIFFERS")

    def _place(self) -> str:
        return "GPU" if self._engine.on_gpu else "CPU"

    def _headline(self) -> str:
        on_gpu = self._engine.on_gpu
        name = machine.device_name(self._engine.device if on_gpu else torch.device("cpu"))
        what = (
            "your reference"
            if self._engine.standard.is_the_users
            else "the kernel"
            if on_gpu
            else "the NumPy reference"
        )
        return f"{comparison.name_of(self._op)}: {what} on {'' if on_gpu else 'a CPU, '}{name}"

    def _costs_of(self, direction: str) -> dict[str, Cost]:
        return {name: costs[direction] for name, costs in self.costs.items() if direction in costs}

    def _table(self) -> list[list[str]]:
        def line(name: str, found: Outcome, direction: str) -> tables.Line:
            cost, untimed = found.costs.get(direction), "no gradient" if found.costs else "not timed"
            answer = "DIFFERS" if found.differences else untimed if not cost else "agrees" * (name != "reference")
            return tables.Line(name, answer, cost)

        groups = [(one, [line(*pair, one) for pair in self._contenders.items()]) for one in self._engine.directions]
        return tables.contenders(groups, self._engine.on_gpu, f"the {self._ours}")

    def _notes(self) -> list[str]:
        notes = [f"{name}: {text}" for name, found in self._contenders.items() for text in found.differences]
        notes += [f"{name}: {found.note}" for name, found in self._contenders.items() if found.note]
        if self._engine.standard.is_the_users and not self._added:
            notes.append(f"{comparison.name_of(self._op)}: {comparison.UNOPPOSED}")
        if not self._engine.on_gpu:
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
        plots, panels = comparison.drawing("benchmark.plots"), dict[tuple[str, str], dict[str, list[Any]]]()
        for size, result in self.results.items():
            for direction in result._engine.directions:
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
            return "DIFFERS" if result.differences[name] else tables.milliseconds(cost)

        names = list(self._first.costs)
        return [["", self._unit, *(f"{name}, ms" for name in names)]] + [
            [direction, f"{size:,}", *(cell(result, name, direction) for name in names)]
            for direction in self._first._engine.directions
            for size, result in self.results.items()
        ]

    def _notes(self) -> list[str]:
        notes = {size: result._notes() for size, result in self.results.items()}
        common = [note for note in self._first._notes() if all(note in some for some in notes.values())]
        own = [(size, note) for size, some in notes.items() for note in some if note not in common]
        return [f"{self._unit} = {size:,}: {note}" for size, note in own] + common
