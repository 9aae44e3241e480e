"""A patch as its user sees it."""

import threading
import warnings
from collections import Counter, defaultdict
from types import TracebackType

from tritonops.patches._engine.aside import Tally
from tritonops.patches._engine.installation import Installation
from tritonops.patches._engine.survey import (
    Verdicts,
    all_left_alone,
    installed_version,
    is_absent,
    notes_of,
    run_probes,
    survey_all,
)
from tritonops.patches._libraries import LIBRARIES, Library, Names, Selection

installed: dict[str, Installation] = {}
undone: defaultdict[str, Tally] = defaultdict(lambda: Tally(Counter(), Counter()))  # for the last line of `run`
# Nothing is imported under it: under `python -m tritonops run`, a thread asks for it while holding an import's lock.
changing = threading.RLock()


class Patch:
    """What a `patch_` function did. As a context manager, it leaves the library as it found it.

    Attributes:
        served: a `Counter` of the calls that tritonops has served, by the short name of their part.
        stepped_aside: the same for the calls that a replaced part has left to the library.
        notes: what else it did, in sentences.
    """

    def __init__(self, installation: Installation, before: Selection | None, notes: tuple[str, ...] = ()) -> None:
        self.served: Counter[str] = installation.tally.served
        self.stepped_aside: Counter[str] = installation.tally.stepped_aside
        self.notes = notes
        self._library, self._verdicts, self._before = installation.library, installation.chosen, before

    @property
    def replaced(self) -> tuple[str, ...]:
        """The dotted names of the functions and methods that lead to tritonops."""
        return tuple(name for name, verdict in self._verdicts.items() if not verdict.objection)

    @property
    def by_behaviour(self) -> tuple[str, ...]:
        """Those of them whose code we haven't read, and that are checked against it as they run."""
        return tuple(name for name in self.replaced if self._verdicts[name].trial)

    @property
    def skipped(self) -> dict[str, str]:
        """For each one that was chosen but left alone, why. `<module>.*` stands for all in a module."""
        objections = {name: why for name, verdict in self._verdicts.items() if (why := verdict.objection)}
        unsupported = self._library.unsupported if self.replaced else {}
        return objections | {self._library.full(name): why for name, why in unsupported.items()}

    def undo(self) -> None:
        """Restores the library, however often it was patched."""
        with changing:
            if self._library.name in installed:
                installation = installed.pop(self._library.name)
                installation.remove()
                for total, calls in zip(undone[self._library.name], installation.tally, strict=True):
                    total.update(calls)

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, _kind: type | None, _error: BaseException | None, _traceback: TracebackType | None) -> None:
        if self._before is None:
            self.undo()
        elif is_patched(self._library.name):
            installation_of(self._library, self._before)

    def __repr__(self) -> str:
        tried = self.by_behaviour
        lines = [f"tritonops replaced {len(self.replaced)} parts of {self._library.name}"]
        lines += [f"  {name}{' (matched by behaviour)' * (name in tried)}" for name in self.replaced]
        lines += [f"  left alone: {name} ({reason})" for name, reason in self.skipped.items()]
        return "\n".join([*lines, *self.notes])


def is_patched(name: str) -> bool:
    return name in installed


def patch_library(name: str, only: Names = None, skip: Names = None) -> Patch:
    """The body of `patch_<name>`. It raises only for its arguments, or if the library isn't installed."""
    library = LIBRARIES[name]
    selection = Selection.checked(library.kinds, only, skip)
    try:
        version = installed_version(name)
    except Exception as error:  # an old release, or a build for another torch, raises almost anything
        if is_absent(name, error):
            raise ImportError(f"patch_{name} needs {name} to be installed") from error
        nothing = Installation(library, selection)
        nothing.update(selection, all_left_alone(name, error))
        warnings.warn(f"tritonops left all of {name} alone: {nothing.verdicts[f'{name}.*'].objection}", stacklevel=3)
        return Patch(nothing, None)
    installation, before, new = installation_of(library, selection)
    if surprises := [f"{part} ({verdict.objection})" for part, verdict in new.items() if verdict.is_surprise]:
        warnings.warn(f"tritonops left these parts of {name} {version} alone: {'; '.join(surprises)}", stacklevel=3)
    return Patch(installation, before, notes_of(library))


def installation_of(
    library: Library, selection: Selection, kind: type[Installation] = Installation
) -> tuple[Installation, Selection | None, Verdicts]:
    """Also what was chosen before, if it was patched already, and the verdicts that are new."""
    judged = getattr(installed.get(library.name), "verdicts", {})
    new = survey_all(library, selection, judged)
    run_probes(new.values())
    with changing:
        before = installed[library.name].selection if library.name in installed else None
        installation = installed.setdefault(library.name, kind(library, selection))
        news = {name: verdict for name, verdict in new.items() if name not in installation.verdicts}
        installation.update(selection, judged | new)  # another thread may have undone it since
    installation.catch_up()
    return installation, before, news
