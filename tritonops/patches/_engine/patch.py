"""A patch as its user sees it."""

import threading
import warnings
from collections.abc import Mapping
from types import TracebackType

from tritonops.patches._engine.installation import Installation
from tritonops.patches._engine.parts import Library, declared, installed_version, is_absent
from tritonops.patches._engine.places import places_of
from tritonops.patches._engine.recognition import LACKING

EVERYTHING = "*"
_installed: dict[str, Installation] = {}
# Nothing is imported under it: under `python -m tritonops run`, a thread asks for it while holding an import's lock.
_changing = threading.RLock()


class Patch:
    """What a `patch_` function did. As a context manager, it leaves the library as it found it.

    Attributes:
        replaced: the dotted names of the functions and methods that now lead to tritonops.
        skipped: for each one that was left alone, why. `<library>.*` stands for all of them.
        notes: what else it did, in sentences.
    """

    def __init__(self, library: Library, objections: Mapping[str, str | None], was_patched: bool) -> None:
        objections = {**objections, **library.unsupported}
        self.replaced = tuple(library.full(name) for name, why in objections.items() if not why)
        self.skipped = {library.full(name): why for name, why in objections.items() if why}
        self.notes = library.notes
        self._library, self._was_patched = library.name, was_patched

    def undo(self) -> None:
        """Restores the library, however often it was patched."""
        with _changing:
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
    """The body of `patch_<name>`. It raises only if the library isn't installed."""
    try:
        version = installed_version(name)
        installation, was_patched = _installation(name)
    except Exception as error:  # an old release, or a build for another torch, raises almost anything
        if is_absent(name, error):
            raise ImportError(f"patch_{name} needs {name} to be installed") from error
        reason = f"it is broken, or of a version that tritonops can't work with ({type(error).__name__}: {error})"
        warnings.warn(f"tritonops left all of {name} alone: {reason}", stacklevel=3)
        return Patch(Library(name, ()), {EVERYTHING: reason}, was_patched=False)
    library, objections = installation.library, installation.objections
    unknown = [
        f"{library.full(part.name)} ({objections[part.name]})"
        for part in library.parts
        if objections[part.name] and not (part.optional and objections[part.name] == LACKING)
    ]
    if unknown and not was_patched:
        warnings.warn(f"tritonops left these parts of {name} {version} alone: {'; '.join(unknown)}", stacklevel=3)
    return Patch(library, objections, was_patched)


def _installation(name: str) -> tuple[Installation, bool]:
    """And whether it was there already, as it is if importing the library has just patched it."""
    library = declared(name)
    found = places_of(library)
    with _changing:
        was_patched = name in _installed
        if not was_patched:
            _installed[name] = Installation(library, found)
        return _installed[name], was_patched
