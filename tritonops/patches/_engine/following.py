"""Under `python -m tritonops run`: patching each module when the script imports it, and telling what came of it."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from tritonops.patches._engine.installation import Installation
from tritonops.patches._engine.patch import changing, installed, undone
from tritonops.patches._engine.survey import notes_of, survey
from tritonops.patches._libraries import EXTENSIONS, LIBRARIES, Library, Selection
from tritonops.patches.extensions._supply import Supply

_followed: dict[str, Installation] = {}


def _installation(library: Library, kind: type[Installation], only: list[str] | None, skip: list[str]) -> Installation:
    with changing:
        if library.name not in _followed:
            selection = Selection(None if only is None else _own(library, only), _own(library, skip))
            _followed[library.name] = installed.setdefault(library.name, kind(library, selection))
            _followed[library.name].update(_followed[library.name].selection, {})
        return _followed[library.name]


def _own(library: Library, kinds: list[str]) -> tuple[str, ...]:
    """`run` takes the names of all its patches together."""
    return tuple(kind for kind in kinds if kind in library.kinds)


def supply_extensions(only: list[str] | None, skip: list[str]) -> None:
    _installation(EXTENSIONS, Supply, only, skip)


def follow(name: str, sections: Iterable[str], only: list[str] | None, skip: list[str]) -> None:
    """Once the script has undone the patch, or chosen other parts, that holds for later imports too."""
    library = LIBRARIES[name]
    installation = _installation(library, Installation, only, skip)
    verdicts = survey(library, sections, installation.selection, installation.verdicts)
    with changing:
        if installed.get(name) is installation:
            installation.update(installation.selection, verdicts)


def outcome() -> dict[str, Any]:
    """In plain data, since it may have to reach another process. Parts are `"<library> <short name>"`."""
    told: dict[str, Any] = {"served": Counter(), "stepped_aside": Counter(), "left_alone": {}, "details": []}
    for name, tally in *undone.items(), *((name, installation.tally) for name, installation in installed.items()):
        for key, counter in tally._asdict().items():
            told[key].update({f"{name} {kind}": calls for kind, calls in counter.items()})
    for name, installation in (_followed | installed).items():
        for part, verdict in installation.chosen.items():
            if verdict.is_surprise:
                told["left_alone"][f"{name} {verdict.part.kind or verdict.part.name}"] = 0
                told["details"].append(f"left alone: {part} ({verdict.objection})")
            elif verdict.trial and verdict.trial.rule:
                told["details"].append(f"matched by behaviour: {part}")
        told["details"] += notes_of(installation.library)
    return told
