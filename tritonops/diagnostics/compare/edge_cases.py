"""`compare_cases`: an operator's rows of the case table, run on a user's function."""

import inspect
from collections.abc import Callable
from typing import Any

from tritonops._cases import TABLE
from tritonops._core.tensors import moved, tensors_in
from tritonops.diagnostics import machine, rendering
from tritonops.diagnostics.compare import comparison
from tritonops.diagnostics.compare.comparison import Comparison
from tritonops.patches._libraries import Names, Selection


def compare_cases(
    op: Callable[..., Any], function: Callable[..., Any], *, device: Any = None, only: Names = None, skip: Names = None
) -> "CaseComparison":
    """Runs `function` on the edge cases that test `op`, and compares each answer with the reference's.

    `function` gets `op`'s required arguments by position and the others by name. A case with an argument that it
    doesn't take is skipped, as are the largest cases on a CPU. The cases are float32.

    Args:
        op: a function of tritonops, such as `tritonops.box_iou`.
        function: the implementation to check.
        device: where its tensors are. The default is the GPU if there is one.
        only: the names of the cases to run, as the table shows them. A large case that is named runs on a CPU too.
        skip: the names of cases to leave out.
    """
    entry = next((entry for entry in TABLE if entry.function is op), None)
    if entry is None:
        raise ValueError(f"op must be a function of tritonops, such as tritonops.nms, got {op!r:.80}")
    name = comparison.new_name(function, None, ())
    name = f"your {name}" if name in ("reference", "kernel") else name
    device, result = device or machine.best_device(), CaseComparison(entry.name, name)
    required = [name for name, one in inspect.signature(op).parameters.items() if one.default is one.empty]
    chosen = Selection.checked((sample.name for sample in entry.samples), only, skip)
    for sample in (sample for sample in entry.samples if chosen.has(sample.name)):
        if sample.large and str(device).startswith("cpu") and only is None:
            result.skipped[sample.name] = "it is too large for a CPU"
            continue
        kwargs = moved(sample.make(), device)
        result.inputs[sample.name] = dict(kwargs)
        args = tuple(kwargs.pop(name) for name in required if name in kwargs)
        if unknown := _not_taken(function, kwargs):
            result.skipped[sample.name] = f"{name} takes no {unknown[0]}"
            continue
        _, arguments, reference = comparison.begun(op, args, kwargs)
        try:
            found = Comparison(entry.name, arguments, {"reference": reference}, []).against(function, name)
        except Exception as error:
            result.differences[sample.name] = [f"raises {type(error).__name__}: {error}".splitlines()[0]]
        else:
            result.comparisons[sample.name], result.differences[sample.name] = found, found.differences[name]
    return result


def _not_taken(function: Callable[..., Any], kwargs: dict[str, Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # a built-in has no signature
        return []
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return [] if takes_all else [name for name in kwargs if name not in parameters]


class CaseComparison:
    """What `compare_cases` found. It is true if some cases ran, and all of those agree.

    Attributes:
        differences: for each case that ran, how the function differs or what it raised. Empty if it agrees.
        comparisons: the `Comparison` of each case in which it returned, to print or to plot.
        skipped: for each other case, why.
        inputs: the arguments of each case that was made, by name, to run it again or under a debugger.
    """

    def __init__(self, op: str, name: str) -> None:
        self._op, self._name = op, name
        self.differences: dict[str, list[str]] = {}
        self.comparisons: dict[str, Comparison] = {}
        self.skipped: dict[str, str] = {}
        self.inputs: dict[str, dict[str, Any]] = {}

    def __bool__(self) -> bool:
        return bool(self.differences) and not any(self.differences.values())

    def assert_agrees(self, *, require_gradients: bool = False) -> None:
        """Raises `AssertionError` with the table, unless this is true."""
        if not self:
            raise AssertionError(repr(self))
        for found in self.comparisons.values():
            found.assert_agrees(require_gradients=require_gradients)

    def __repr__(self) -> str:
        return rendering.as_report(self._headline(), self._table(), [])

    def _repr_html_(self) -> str:
        return rendering.as_html(self._headline(), self._table(), [], alarm="DIFFERS")

    def _headline(self) -> str:
        wrong, ran = sum(map(bool, self.differences.values())), len(self.differences)
        verdict = f"DIFFERS from the reference in {wrong} of" if wrong else "agrees with the reference in all"
        outcome = f"{verdict} {ran} cases" if ran else "ran in no case"
        return f"{self._op}: {self._name} {outcome}" + f"; {len(self.skipped)} skipped" * bool(self.skipped)

    def _table(self) -> list[list[str]]:
        results = {
            case: ["DIFFERS", found[0]] if found else self._agreed(case) for case, found in self.differences.items()
        }
        results |= {case: ["skipped", why] for case, why in self.skipped.items()}
        shapes = {case: _shapes(arguments) for case, arguments in self.inputs.items()}
        return [
            ["Case", "Input shapes", "Result", ""],
            *([case, shapes.get(case, ""), *cells] for case, cells in results.items()),
        ]

    def _agreed(self, case: str) -> list[str]:
        return ["agrees", "no gradient" * self.comparisons[case].lacks_gradients(self._name)]


def _shapes(arguments: dict[str, Any]) -> str:
    """Of the tensors, in the order of the call. A list shows its first."""
    found = filter(None, map(tensors_in, arguments.values()))
    return ", ".join(f"{list(first.shape)}" + f" and {len(rest)} more" * bool(rest) for first, *rest in found)
