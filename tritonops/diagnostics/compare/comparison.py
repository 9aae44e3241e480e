"""`compare`: one call on the kernel, the reference and other implementations, side by side."""

import functools
import importlib
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor

from tritonops._core.tensors import tensors_in
from tritonops._core.wrapper import OPERATORS
from tritonops.diagnostics import nms_findings, rendering
from tritonops.diagnostics.agreement import difference, largest_magnitude
from tritonops.diagnostics.compare import runs
from tritonops.diagnostics.compare.runs import Arguments, Function, Run, identical
from tritonops.diagnostics.runner import INTERPRETER, find_runner

BFLOAT16 = "Triton's interpreter can't compute in bfloat16; convert to float32 after loading, or check it on a GPU"
UNOPPOSED = "it calls no operator of tritonops, so add a function to compare with it, by against()"


def compare(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Comparison":
    """Runs `op(*args, **kwargs)` on the kernel, on the reference and, if it has the function, on torchvision.

    The kernel runs on a GPU if there is one, wherever the tensors are, and otherwise in Triton's interpreter, which
    suits small inputs only. Gradients are compared for the differentiable arguments of our functions and modules, for
    tensors that require one, and for a module's parameters. The arguments and their `.grad` stay as they are.

    Upstream gradients are seeded. The kernel is judged a call at a time, as in `verify`. The interpreter and
    torchvision run in a second process, which takes a few seconds to start. So torchvision is unpatched there, and a
    crash in it costs only its column. Without Triton, the other columns still appear.

    For an operator that tritonops lacks, pass your own reference as `op`, and add your kernel with `against`. Its
    gradients are compared for the tensors that require one.

    Args:
        op: a function or module of tritonops, any function that calls them, or a reference of your own.
    """
    op, arguments, reference = begun(op, args, kwargs)
    results = {"reference": reference}
    if reference.is_the_users:
        return Comparison(name_of(op), arguments, results, [])
    runner = find_runner(next((tensor.device for tensor in tensors_in(arguments.values)), None))
    results["kernel"] = runs.on_kernel(op, arguments, runner)
    if peer := runs.on_torchvision(op, arguments, runner.device if runner else torch.device("cpu")):
        results["torchvision"] = peer
    return Comparison(name_of(op), arguments, results, wrong_calls(results["kernel"]))


def begun(op: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Function, Arguments, Run]:
    """Checks `op`, unwraps a partial, and runs the reference."""
    if not callable(op):
        raise TypeError(f"op must be a function or a module, such as tritonops.nms, got {type(op).__name__}")
    if isinstance(op, functools.partial):
        return begun(op.func, op.args + args, op.keywords | kwargs)
    arguments = Arguments.of(op, args, kwargs)
    reference = runs.on_reference(op, arguments)
    if reference.is_the_users and not reference.rows:  # any function would agree with it
        raise ValueError(f"op must return its results, and {name_of(op)} returned no tensor, array or number")
    return op, arguments, reference


def wrong_calls(kernel: Run) -> list[str]:
    return [fault for call, answer in kernel.calls if (fault := call.fault(answer))]


def new_name(function: Function, name: str | None, taken: Container[str]) -> str:
    if not callable(function):
        raise TypeError(f"function must be callable, got {type(function).__name__}")
    if (name := name or name_of(function)) in taken:
        raise ValueError(f"name must differ from those of the other columns, got {name!r}")
    return name


def drawing(module: str) -> Any:
    try:
        return importlib.import_module(f"tritonops.diagnostics.{module}")
    except ImportError as error:
        raise ImportError('plot() needs matplotlib: install it, or run pip install ".[plot]" in a clone') from error


class Comparison:
    """What `compare` found. It is true if the kernel and every function that `against` added agree with the reference.

    It is false if the kernel couldn't run. torchvision's column doesn't count. With a reference of your own there is
    no kernel of ours, and it is false until you add a function.

    Attributes:
        outputs: what each implementation that ran returned, on the CPU: `"reference"`, `"kernel"`, `"torchvision"`.
        gradients: for each of them, the gradients by argument name.
        differences: for each but the reference, sentences on how it differs. The list is empty if it agrees.
            For greedy NMS the last sentence names the box, its rival and their IoU.
    """

    def __init__(
        self,
        name: str,
        arguments: Arguments,
        results: dict[str, Run],
        wrong_calls: list[str],
        added: Sequence[str] = (),
    ) -> None:
        self._name, self._arguments, self._runs, self._wrong_calls = name, arguments, results, wrong_calls
        self._reference = results["reference"]
        self._ran = {title: run for title, run in results.items() if run.ran}
        self._added = tuple(added)
        others = {title: run for title, run in self._ran.items() if run is not self._reference}
        self._faults = {title: self._faults_of(run, self.lacks_gradients(title)) for title, run in others.items()}
        self._findings = {title: self._findings_of(run) for title, run in others.items()}
        self.outputs: dict[str, Any] = {title: run.outputs for title, run in self._ran.items()}
        self.gradients: dict[str, dict[str, Tensor]] = {title: run.gradients for title, run in self._ran.items()}
        self.differences: dict[str, list[str]] = {
            title: [*(f"{row} {text}" for row, text in faults.items()), *(f.text for f in self._findings[title])]
            for title, faults in self._faults.items()
        }
        for title, run in others.items():
            changed = [name for name in run.changed if name not in self._reference.changed]
            self.differences[title] += [f"changes its argument {name}" for name in changed]
        # The kernel is judged a call at a time, since the rest of a function can hide an error or magnify a rounding.
        if "kernel" in self._ran:
            self.differences["kernel"] = wrong_calls and (self.differences["kernel"] or wrong_calls)

    def __bool__(self) -> bool:
        judged = self._added if self._reference.is_the_users else ("kernel", *self._added)
        return bool(judged) and all(map(self._agrees, judged))

    def _agrees(self, name: str) -> bool:
        return self.differences.get(name) == []

    def against(self, function: Callable[..., Any], name: str | None = None) -> "Comparison":
        """This comparison with one more column: `function`, called with the same arguments.

        If it has no gradient at all, only its outputs are judged. It differs if it has only some of the gradients, or
        changes an argument.

        Triton kernels that it launches on CPU tensors run in the interpreter, in a second process, without
        `TRITON_INTERPRET`. The globals that a kernel names must be modules, other `@triton.jit` functions or values
        that pickle. Under `@triton.autotune` the first configuration runs. The interpreter has no `libdevice`, no
        inline assembly and no bfloat16 arithmetic. On GPU tensors a kernel runs compiled, as always.

        Raises:
            IndexError: an interpreted kernel was about to load or store outside its tensors' storages. The message has
                the kernel's line, the program, the nearest argument and the offset from its first element. A kernel
                that makes pointers from integers isn't checked.
            RuntimeError: it failed in another way in the second process. The message has the traceback.
        """
        name = new_name(function, name, {"kernel", *self._runs})
        results = self._runs | {name: runs.on_their_function(function, self._arguments)}
        return Comparison(self._name, self._arguments, results, self._wrong_calls, (*self._added, name))

    def assert_agrees(self, name: str | None = None, *, require_gradients: bool = False) -> None:
        """Raises `AssertionError` with the table, unless every function that `against` added agrees.

        Args:
            name: a column to judge instead. If no function was added, the default is the kernel.
            require_gradients: whether a forward-only function fails, and any under a forward-only reference of yours.
        """
        if self._reference.is_the_users and not self._added:
            raise AssertionError(self._headline())
        if name is None:
            for title in self._added or ("kernel",):
                self.assert_agrees(title, require_gradients=require_gradients)
            return
        columns = [title for title in self._runs if title != "reference"]
        if name not in columns:
            raise ValueError(f"name must be one of {', '.join(columns)}; got {name!r}")
        if not self._agrees(name):
            verdict = "differs from the reference" if name in self._ran else "did not run"
            raise AssertionError(f"{name} {verdict}\n\n{self!r}")
        if require_gradients and self.lacks_gradients(name):
            raise AssertionError(f"{name} has no gradient\n\n{self!r}")
        if require_gradients and self._reference.is_the_users and not self._reference.gradients:
            raise AssertionError(f"the reference has no gradient to judge that of {name} by\n\n{self!r}")

    def lacks_gradients(self, name: str) -> bool:
        """Whether that column is forward-only where the reference isn't."""
        return name != "kernel" and bool(self._reference.gradients) and not self._runs[name].gradients

    def doubt(self, name: str) -> str:
        """Why a column that differs may be right all the same (it ran on bfloat16 in the interpreter), or `""`."""
        interpreted = name != "kernel" and self._runs[name].where == INTERPRETER  # ours widen it by hand
        narrow = any(tensor.dtype == torch.bfloat16 for tensor in tensors_in(self._arguments.values))
        return BFLOAT16 if interpreted and narrow and self.differences[name] else ""

    def plot(self, image: Any = None) -> Any:
        """A matplotlib figure with a column for each implementation: boxes for NMS, meshes, or else heat maps.

        Args:
            image: a backdrop for the boxes, as anything that `imshow` takes.
        """
        plots = drawing("compare.plots")
        kept = {title: self._contests_of(run) for title, run in self._ran.items()}
        if kept["reference"]:
            return plots.kept_boxes({title: found for title, found in kept.items() if found}, self._findings, image)
        mesh_rows = {"output[0][0]", "output[1][0]"}
        makes_meshes = any(call.kind == "mesh" for call, _ in self._reference.calls)
        if makes_meshes and all(mesh_rows <= run.rows.keys() for run in self._ran.values()):
            return plots.meshes(self.outputs, self.differences)
        return plots.heat_maps({title: run.rows for title, run in self._ran.items()})

    def __repr__(self) -> str:
        return rendering.as_report(self._headline(), self._table(), self._notes())

    def _repr_html_(self) -> str:
        return rendering.as_html(self._headline(), self._table(), self._notes(), alarm="DIFFERS")

    def _headline(self) -> str:
        if self._reference.is_the_users:
            verdicts = [
                f"{title} {'agrees with' if self._agrees(title) else 'DIFFERS from'} it" for title in self._added
            ]
            return f"{self._name} is the reference: {'; '.join(verdicts) or UNOPPOSED}"
        if "kernel" not in self._ran:
            return f"{self._name}: the kernel did not run"
        agrees = self._agrees("kernel")
        if not self._reference.calls and self:
            return f"{self._name}: this call needs no kernel, so both routes are the same code"
        verdict = f"{self._name}: the kernel {'agrees with' if agrees else 'DIFFERS from'} the reference"
        differing = [title for title, found in self.differences.items() if found and title != "kernel"]
        return verdict + "".join(f"; {title} differs" for title in differing)

    def _table(self) -> list[list[str]]:
        table = [["", *self._ran], ["", *(run.where for run in self._ran.values())]]
        for row, expected in self._reference.rows.items():
            cells = [self._cell(title, row) for title in self._faults]
            table.append([row, f"{str(expected.dtype).removeprefix('torch.')} {list(expected.shape)}", *cells])
        return table

    def _cell(self, title: str, row: str) -> str:
        if row in self._faults[title]:
            return "DIFFERS" if self.differences[title] else "drifts"
        actual = self._runs[title].rows.get(row)
        return "no gradient" if actual is None else _closeness(actual, self._reference.rows[row])

    def _notes(self) -> list[str]:
        notes = [f"{title}: {text}" for title, found in self.differences.items() for text in found]
        notes += [f"{title} gave no result: {run.where}" for title, run in self._runs.items() if not run.ran]
        notes += [f"{title}: {doubt}" for title in self.differences if (doubt := self.doubt(title))]
        if self._agrees("kernel") and self._faults["kernel"]:
            notes.append(f"kernel: each call agrees; the drift is rounding that the rest of {self._name} magnifies")
        if not self._reference.gradients and self._reaches_a_gradient():
            notes.append("gradients were not compared: no input requires one, or no output has one")
        return notes + [stray for call, _ in self._reference.calls if (stray := call.stray_roi())]

    def _reaches_a_gradient(self) -> bool:
        if self._reference.is_the_users:
            return any(tensor.is_floating_point() for tensor in self._reference.rows.values())
        return any(OPERATORS[call.name].differentiable for call, _ in self._reference.calls)

    def _faults_of(self, run: Run, forward_only: bool) -> dict[str, str]:
        rows = run.rows
        expected = {row: t for row, t in self._reference.rows.items() if row.startswith("output") or not forward_only}
        # As in `verify`, gradients are judged on the scale of the upstream ones that reach our operators.
        scale = max((call.least_scale for call, _ in self._reference.calls if call.is_backward), default=1.0)
        faults = {row: "is not among the reference's" for row in rows if row not in expected and row.startswith("out")}
        for row, want in expected.items():
            if row not in rows:
                faults[row] = "is missing"
            elif found := difference(_like(rows[row], want), want, 1.0 if row.startswith("output") else scale):
                faults[row] = found.text
        return faults

    def _suppressions_of(self, run: Run) -> list[tuple[Any, list[Tensor], list[Tensor]]]:
        """Each NMS call of the reference, with `run`'s answer to it and the reference's."""
        wanted = [(call, results) for call, results in self._reference.calls if call.kind == "nms"]
        own = [results for call, results in run.calls if call.kind == "nms"]
        if own:
            return [(call, got, results) for (call, results), got in zip(wanted, own, strict=False)][:1]
        # A stranger's answer is among its outputs, at the places where the reference's is among ours.
        ours, theirs = self._reference.rows, run.rows
        for call, results in wanted:
            rows = [next((row for row in ours if identical(ours[row], result)), "") for result in results]
            if all(row in theirs and _same_kind(theirs[row], ours[row]) for row in rows):
                return [(call, [theirs[row] for row in rows], results)]
        return []

    def _findings_of(self, run: Run) -> list[nms_findings.Finding]:
        found = self._suppressions_of(run)
        return [f for call, got, want in found for f in nms_findings.findings(call.name, call.arguments, got, want)]

    def _contests_of(self, run: Run) -> list[Any]:
        found = self._suppressions_of(run)
        return [pair for call, got, _ in found for pair in nms_findings.contests(call.name, call.arguments, got)]


def name_of(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _like(actual: Tensor, expected: Tensor) -> Tensor:
    """Another implementation may answer in another width, such as NumPy's float64."""
    if actual.is_floating_point() != expected.is_floating_point() or actual.dtype == expected.dtype:
        return actual
    return actual if expected.dtype == torch.float64 else actual.to(expected.dtype)


def _same_kind(a: Tensor, b: Tensor) -> bool:
    return a.is_floating_point() == b.is_floating_point() and a.dim() == b.dim() and a.shape[1:] == b.shape[1:]


def _closeness(actual: Tensor, expected: Tensor) -> str:
    if identical(_like(actual, expected), expected):
        return "identical"
    return f"agrees, to {largest_magnitude(actual.double() - expected.double()):.1e}"
