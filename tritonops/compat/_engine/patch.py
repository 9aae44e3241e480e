"""A patch as its user sees it."""

import warnings
from types import TracebackType

from tritonops.compat._engine.installation import Installation
from tritonops.compat._engine.parts import declared, installed_version
from tritonops.compat._engine.recognition import LACKING

_installed: dict[str, Installation] = {}


class Patch:
    """What a `patch_` function did. As a context manager, it leaves the library as it found it.

    Attributes:
        replaced: the dotted names of the functions and methods that now lead to tritonops.
        skipped: for each one that was left alone, why.
    """

    def __init__(self, library: str, objections: dict[str, str | None], was_patched: bool) -> None:
        self.replaced = tuple(f"{library}.{name}" for name, why in objections.items() if not why)
        self.skipped = {f"{library}.{name}": why for name, why in objections.items() if why}
        self._library, self._was_patched = library, was_patched

    def undo(self) -> None:
        """Restores the library, however often it was patched."""
        if self._library in _installed:
            _installed.pop(self._library).remove()

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, _kind: type | None, _error: BaseException | None, _traceback: TracebackType | None) -> None:
        if not self._was_patched:
            self.undo()

    def __repr__(self) -> str:
        lines = [f"tritonops replaced {len(self.replaced)} parts of {self._library}"]
        lines += [f"  {name}" for name in self.replaced]
        return "\n".join(lines + [f"  left alone: {name} ({reason})" for name, reason in self.skipped.items()])


def is_patched(name: str) -> bool:
    return name in _installed


def patch_library(name: str) -> Patch:
    """The body of `patch_<name>`."""
    if name in _installed:
        return Patch(name, _installed[name].objections, was_patched=True)
    try:
        version = installed_version(name)
    except ImportError as error:
        raise ImportError(f"patch_{name} needs {name} to be installed") from error
    installation = Installation(declared(name))
    objections = installation.objections
    unknown = [
        f"{name}.{part.name} ({objections[part.name]})"
        for part in installation.library.parts
        if objections[part.name] and not (part.optional and objections[part.name] == LACKING)
    ]
    _installed[name] = installation
    if unknown:
        warnings.warn(f"tritonops left these parts of {name} {version} alone: {'; '.join(unknown)}", stacklevel=3)
    return Patch(name, objections, was_patched=False)
