"""How a library's patch is declared."""

import importlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

Function = Callable[..., Any]

# The module of each library's `LIBRARY`. It may import that library, so it's named here and imported when needed.
DECLARED_IN = {
    "mmcv": "tritonops.patches.mmcv._parts",
    "torchvision": "tritonops.patches.torchvision._parts",
    "transformers": "tritonops.patches.transformers._parts",
    "ultralytics": "tritonops.patches.ultralytics._parts",
}


@dataclass(frozen=True)
class Part:
    """One thing that is replaced. Names are relative to the library's package, unless they start with a companion.

    Attributes:
        name: `module.function` or `module.Class.method`, which may be a static, class or inherited method. An autograd
            function's `apply` is replaced in its class and under this name, but not in a subclass.
        replacement: takes the same arguments. It doesn't inherit the original's decorators.
        known: the fingerprints of `name` and `covers` together, one for each version that it was written for.
        covers: the other code whose job the replacement does. If a user replaces some of that, at any time, or
            overrides it in the object whose method `name` is, the original runs.
        applies: takes the call's arguments, and says whether the replacement is right for them.
        like: in place of `known`, for a documented function: one whose first parameters and defaults it must have.
        takes_original: the replacement gets the original before the call's arguments.
        retries: after a `TypeError` or `ValueError` the original gets the call. Turn it off where the replacement may
            by then have drawn random numbers or run a user's module.
        held_as: `module.Class.attribute`s in which objects keep the function. It's then replaced only where they read
            it from there, so objects of any age use ours and pickle as before.
        spares: modules in which the function keeps its name, because pickles look for it there.
        sole: the original can't run here, so the replacement gets every call, whatever transforms it.
        optional: some supported versions lack it, which is worth no warning.
    """

    name: str
    replacement: Function
    known: Collection[str] = ()
    _: KW_ONLY
    covers: tuple[str, ...] = ()
    applies: Callable[..., bool] | None = None
    like: Function | None = None
    takes_original: bool = False
    retries: bool = True
    held_as: tuple[str, ...] = ()
    spares: tuple[str, ...] = ()
    sole: bool = False
    optional: bool = False


@dataclass(frozen=True)
class Library:
    """A package's parts. A replaced function is followed into the modules under `importers` that took it by name.

    `unsupported` names what a user might expect to be replaced, and says why it isn't. That is worth no warning.
    `companions` are other packages that have parts, and `notes` what else the user should know that the patch did.
    """

    name: str
    parts: tuple[Part, ...]
    importers: tuple[str, ...] = ()
    unsupported: Mapping[str, str] = field(default_factory=dict)
    companions: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def full(self, name: str) -> str:
        return name if name.partition(".")[0] in self.companions else f"{self.name}.{name}"


def is_absent(name: str, error: Exception) -> bool:
    """Whether `error`, from importing the library, means that it isn't installed rather than broken."""
    return isinstance(error, ModuleNotFoundError) and error.name == name


def declared(name: str) -> Library:
    return importlib.import_module(DECLARED_IN[name]).LIBRARY


def installed_version(name: str) -> str:
    """Imports the library."""
    return getattr(importlib.import_module(name), "__version__", "of unknown version")
