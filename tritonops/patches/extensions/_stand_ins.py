"""The modules that stand in, one of each for the process."""

import functools
import importlib
import types
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from tritonops._core.tensors import map_tensors
from tritonops.patches._engine.patch import installed
from tritonops.patches._libraries import EXTENSIONS, SUPPLIED

_operators: list[torch.library.Library] = []  # torch forgets what a library has defined once it is collected


class ArgumentError(ValueError, RuntimeError):
    """Compiled code raises the second, and its callers catch that."""


class StandIn(types.ModuleType):
    def __repr__(self) -> str:
        return f"<module {self.__name__!r}, supplied by tritonops>"


@functools.cache
def stand_in_for(name: str) -> StandIn:
    adapters, module = importlib.import_module(f"tritonops.compat.extensions.{SUPPLIED[name]}"), StandIn(name)
    for entry in adapters.__all__:
        setattr(module, entry, _served(name, entry, getattr(adapters, entry)))
    for entry in getattr(adapters, "LACKING", ()):
        setattr(module, entry, functools.partial(_lacking, f"{name}.{entry}"))
    for entry in getattr(adapters, "OPERATORS", ()):
        _define(name, entry, getattr(adapters, entry))
    return module


def _served(module: str, entry: str, adapter: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(adapter)
    def entry_point(*args: Any, **kwargs: Any) -> Any:
        supply: Any = installed.get(EXTENSIONS.name)
        if supply is None or not supply.selection.has(module):
            raise NotImplementedError(f"{module}.{entry} can't run: no tritonops.patch_extensions() supplies it now")
        try:
            with torch.no_grad():  # autograd doesn't see compiled code
                result = adapter(*args, **kwargs)
        except ValueError as error:
            raise ArgumentError(f"{entry}: {error}") from None
        if args:  # the others only describe the build
            supply.count[module]()
        return map_tensors(torch.Tensor.detach, result)  # a caller's autograd function may not change a view in place

    return entry_point


def _lacking(entry: str, *_args: Any, **_kwargs: Any) -> NoReturn:
    raise NotImplementedError(f"{entry} is compiled code that tritonops has no stand-in for")


def _define(module: str, entry: str, adapter: Callable[..., Any]) -> None:
    """As `torch.ops.<package>.<entry>`, unless the real extension has done so, which can't be taken back."""
    package = module.partition(".")[0]
    if not hasattr(getattr(torch.ops, package), entry):
        _operators.append(library := torch.library.Library(package, "FRAGMENT"))
        library.define(entry + torch.library.infer_schema(adapter, mutates_args=()))
        library.impl(entry, _served(module, entry, adapter), "CompositeExplicitAutograd")
        library.impl(entry, torch.library.fallthrough_kernel, "Autograd")
