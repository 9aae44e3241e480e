"""What works without a patch works with it: where we can't do a job, the library's own code gets the call."""

import functools
import pkgutil
import types
import warnings
from collections.abc import Iterable
from typing import Any

import torch

from tritonops._core.torch_private import in_forward_mode, in_fx_trace, in_jit_trace, in_torch_func
from tritonops.patches._engine.parts import Function, Part
from tritonops.patches._engine.places import Place


def is_stock(thing: Any, kind: type, *methods: str) -> bool:
    """Whether `thing` is a `kind` in which neither a subclass nor an attribute overrides any of `methods`."""
    return isinstance(thing, kind) and all(
        name not in thing.__dict__ and _function(getattr(type(thing), name)) is _function(getattr(kind, name))
        for name in methods
    )


def _function(method: Any) -> Any:
    """A class method is bound anew at each look-up."""
    return method.__func__ if isinstance(method, types.MethodType) else method


class Guard:
    """Holds from `arm` to `disarm`, while the code that a replacement stands for is what it was."""

    def __init__(self, owner: Any) -> None:
        self.owner, self.armed = owner, False
        self.covered: list[tuple[Place, Any]] = []
        self.methods: list[tuple[type, str]] = []

    def arm(self, covered: Iterable[Place]) -> None:
        self.covered = [(place, _function(place.get())) for place in covered]
        bases = getattr(self.owner, "__mro__", ())
        self.methods = [(self.owner, place.key) for place, _ in self.covered if place.owner in bases]
        self.armed = True

    def disarm(self) -> None:
        self.armed = False

    def holds(self, args: tuple[Any, ...]) -> bool:
        if not self.armed:
            return False
        for place, function in self.covered:
            if _function(place.get()) is not function:
                return False
        return all(is_stock(args[0], kind, name) for kind, name in self.methods if args and isinstance(args[0], kind))


def stand_in(library: str, part: Part, original: Function, guard: Guard) -> Function:
    """Runs the part's replacement where that is right. To pickle and TorchScript it's `original`."""
    applies, retries, sole = part.applies, part.retries and not part.sole, part.sole
    replacement = functools.partial(part.replacement, original) if part.takes_original else part.replacement

    def choose(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        transformed = not sole and _is_transformed(args, kwargs)
        if transformed or not guard.holds(args) or (applies and not applies(*args, **kwargs)):
            return original(*args, **kwargs)
        if not retries:
            return replacement(*args, **kwargs)
        try:
            return replacement(*args, **kwargs)
        except (TypeError, ValueError) as refusal:
            reason = str(refusal)
        result = original(*args, **kwargs)
        warnings.warn(f"tritonops left a call of {original.__qualname__} to {library}: {reason}", stacklevel=3)
        return result

    _tritonops_choose = _with_own_code(choose, globals())

    def entry(*args: Any, **kwargs: Any) -> Any:
        # MMCV takes a `roi_align` whose code lacks this name for an early torchvision's, and shifts the caller's RoIs.
        aligned = None  # noqa: F841
        return _tritonops_choose(args, kwargs)

    # TorchScript reads the source of `__wrapped__`, but looks its names up in the globals of the function itself.
    namespace = getattr(original, "__globals__", globals())  # an autograd function's `apply` may be built in
    return functools.update_wrapper(_with_own_code(entry, namespace), original)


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
