"""Under `python -m tritonops run`: patching each module when the script imports it, and telling what came of it."""

from collections.abc import Iterable
from typing import Any

from tritonops.patches._engine.installation import Installation
from tritonops.patches._engine.patch import changing, installed
from tritonops.patches._engine.survey import notes_of, survey
from tritonops.patches._libraries import LIBRARIES, Selection

_followed: dict[str, Installation] = {}


def follow(name: str, sections: Iterable[str], only: list[str] | None, skip: list[str]) -> None:
    """Once the script has undone the patch, or chosen other parts, that holds for later imports too."""
    library = LIBRARIES[name]
    with changing:
        if name not in _followed:
            selection = Selection(None if only is None else tuple(only), tuple(skip))
            _followed[name] = installed.setdefault(name, Installation(library, selection))
    installation = _followed[name]
    verdicts = survey(library, sections, installation.selection, installation.verdicts)
    with changing:
        if installed.get(name) is installation:
            installation.update(installation.selection, verdicts)


def outcome() -> dict[str, Any]:
    """In plain data, since it may have to reach another process. Parts are `"<library> <short name>"`."""
    told: dict[str, Any] = {"served": {}, "stepped_aside": {}, "left_alone": {}, "details": []}
    for name, installation in _followed.items():
        for key, counter in installation.tally._asdict().items():
            told[key] |= {f"{name} {kind}": calls for kind, calls in counter.items()}
        for part, verdict in installation.chosen.items():
            if verdict.is_surprise:
                told["left_alone"][f"{name} {verdict.part.kind or verdict.part.name}"] = 0
                told["details"].append(f"left alone: {part} ({verdict.objection})")
            elif verdict.trial and verdict.trial.rule:
                told["details"].append(f"matched by behaviour: {part}")
        told["details"] += notes_of(installation.library)
    return told
