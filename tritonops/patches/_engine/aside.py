"""What works without a patch works with it: where we can't do a job, the library's own code gets the call."""

import functools
import pkgutil
import types
import warnings
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch.compiler import is_compiling

from tritonops._core.torch_private import in_forward_mode, in_fx_trace, in_jit_trace, in_torch_func
from tritonops.patches._engine.devices import cannot_run_there, device_without_kernels
from tritonops.patches._engine.guard import Guard, stand_ins
from tritonops.patches._engine.parts import Function, Part, Refusal
from tritonops.patches._engine.trial import Trial, checking


class Tally(NamedTuple):
    """Calls, by the short name of their part."""

    served: Counter[str]
    stepped_aside: Counter[str]


def stand_in(library: str, part: Part, original: Function, guard: Guard, tally: Tally, trial: Trial | None) -> Function:
    """Runs the part's replacement where that is right. To pickle and TorchScript it's `original`."""
    applies, sole, occasional, slower_on_cpu = part.applies, part.sole, part.occasional, part.slower_on_cpu
    refusals = (Refusal, TypeError, ValueError) if part.retries and not sole else ()
    replacement = functools.partial(part.replacement, original) if part.takes_original else part.replacement
    served, stepped_aside = counting(tally.served, part.kind), counting(tally.stepped_aside, part.kind)

    def retried(reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        stepped_aside()
        result = original(*args, **kwargs)
        if reason:
            warnings.warn(f"tritonops left a call of {original.__qualname__} to {library}: {reason}", stacklevel=4)
        return result

    def choose(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not sole and checking.runs_original:
            return original(*args, **kwargs)
        if (not sole and _is_transformed(args, kwargs)) or not guard.holds(args) or (trial and is_compiling()):
            if guard.armed:
                stepped_aside()
            return original(*args, **kwargs)
        device = None if sole or not part.kind else device_without_kernels(args, kwargs)
        if device and (device != "cpu" or (slower_on_cpu and slower_on_cpu(*args, **kwargs))):
            try:
                result = original(*args, **kwargs)
            except RuntimeError as error:
                # Unread code can't check us there, and may have written to its inputs before it failed.
                if trial or not cannot_run_there(error):
                    raise
            else:
                stepped_aside()
                return result
        if trial:
            try:
                result, agreed = trial.call(args, kwargs)
            except Refusal as refusal:
                reason = str(refusal)
            else:
                (served if agreed else stepped_aside)()
                return result
            return retried(reason, args, kwargs)
        if applies and not applies(*args, **kwargs):
            if not occasional:
                stepped_aside()
            return original(*args, **kwargs)
        try:
            result = replacement(*args, **kwargs)
        except refusals as refusal:
            reason = str(refusal)
        else:
            served()
            return result
        return retried(reason, args, kwargs)

    _tritonops_choose = _with_own_code(choose, globals())

    def entry(*args: Any, **kwargs: Any) -> Any:
        # MMCV takes a `roi_align` whose code lacks this name for an early torchvision's, and shifts the caller's RoIs.
        aligned = None  # noqa: F841
        return _tritonops_choose(args, kwargs)

    # TorchScript reads the source of `__wrapped__`, but looks its names up in the globals of the function itself.
    namespace = getattr(original, "__globals__", globals())  # an autograd function's `apply` may be built in
    either = functools.update_wrapper(_with_own_code(entry, namespace), original)
    stand_ins.add(either)
    return either


def counting(counter: Counter[str], kind: str | None) -> Function:
    def count() -> None:
        if kind:
            counter[kind] += 1

    def count_anywhere() -> None:
        if is_compiling():  # a graph that read the counter would be compiled anew for each value
            from tritonops._core import while_compiling

            while_compiling.once(count)
        else:
            count()

    return count_anywhere


def _with_own_code(function: Function, namespace: dict[str, Any]) -> Function:
    """torch.compile allows a code object only a few compilations, so stand-ins mustn't share one."""
    return types.FunctionType(function.__code__.replace(), namespace, closure=function.__closure__)


def _is_transformed(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if torch.compiler.is_compiling():
        from tritonops._core import while_compiling

        return while_compiling.exports_or_transforms()
    return in_jit_trace() or in_torch_func() or in_forward_mode() or in_fx_trace(args, kwargs)


class Portable:
    """A stand-in that objects may keep. Its pickle names the original, and so opens without tritonops."""

    def __init__(self, function: Function) -> None:
        functools.update_wrapper(self, function)
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"{self._function.__module__}:{self._function.__qualname__}",)

    def __deepcopy__(self, _memo: Any) -> "Portable":
        return self
