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
        notes: what else it did, in sentences.
    """

    def __init__(self, installation: Installation, was_patched: bool) -> None:
        library, objections = installation.library, installation.objections
        self.replaced = tuple(library.full(name) for name, why in objections.items() if not why)
        self.skipped = {library.full(name): why for name, why in objections.items() if why}
        self.notes = library.notes
        self._library, self._was_patched = library.name, was_patched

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
        lines += [f"  left alone: {name} ({reason})" for name, reason in self.skipped.items()]
        return "\n".join([*lines, *self.notes])


def is_patched(name: str) -> bool:
    return name in _installed


def patch_library(name: str) -> Patch:
    """The body of `patch_<name>`."""
    try:
        version = installed_version(name)
    except ImportError as error:
        raise ImportError(f"patch_{name} needs {name} to be installed") from error
    if name in _installed:  # perhaps just now: under `python -m tritonops run`, importing a library patches it
        return Patch(_installed[name], was_patched=True)
    installation = Installation(declared(name))
    objections = installation.objections
    unknown = [
        f"{installation.library.full(part.name)} ({objections[part.name]})"
        for part in installation.library.parts
        if objections[part.name] and not (part.optional and objections[part.name] == LACKING)
    ]
    _installed[name] = installation
    if unknown:
        warnings.warn(f"tritonops left these parts of {name} {version} alone: {'; '.join(unknown)}", stacklevel=3)
    return Patch(installation, was_patched=False)
