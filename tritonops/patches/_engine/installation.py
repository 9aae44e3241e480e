"""Putting a library's replacements in place, and taking them out."""

import inspect
from collections import Counter

from tritonops.patches._engine import places
from tritonops.patches._engine.aside import Portable, Tally, stand_in
from tritonops.patches._engine.guard import Guard, unpatched
from tritonops.patches._engine.recognition import Verdict
from tritonops.patches._engine.survey import Verdicts, is_chosen, run_probes
from tritonops.patches._libraries import Library, Selection


class Installation:
    """A library's patch, from its first part until it is undone. Only `catch_up` may import."""

    def __init__(self, library: Library, selection: Selection) -> None:
        self.library, self.selection = library, selection
        self.verdicts: Verdicts = {}
        self.tally = Tally(Counter(), Counter())
        self._guards: dict[str, Guard] = {}
        self._undo: dict[str, list[places.Undo]] = {}

    @property
    def chosen(self) -> Verdicts:
        return {name: verdict for name, verdict in self.verdicts.items() if is_chosen(verdict.part, self.selection)}

    def update(self, selection: Selection, verdicts: Verdicts) -> None:
        """Leaves in place exactly the parts that are chosen and fit. A part keeps its first verdict."""
        self.selection, self.verdicts = selection, self.verdicts | verdicts | self.verdicts
        chosen = self.chosen
        for name in [name for name in self._undo if name not in chosen]:
            self._take_out(name)
        for name, verdict in chosen.items():
            if name not in self._undo and not verdict.objection:
                try:
                    self._install(name, verdict)
                except Exception as error:  # in another version, a name may stand for what can't be replaced
                    self._take_out(name)
                    verdict.trial, verdict.refusal = None, f"it can't be replaced ({type(error).__name__}: {error})"
        for guard in self._guards.values():
            guard.accept_stand_ins()

    def catch_up(self) -> None:
        """After an update, outside the engine's lock. Under `run`, probes have waited for a first call."""
        run_probes(self.chosen.values())

    def remove(self) -> None:
        for name in reversed([*self._undo]):
            self._take_out(name)

    def _take_out(self, name: str) -> None:
        self._guards.pop(name, None)
        for undo in reversed(self._undo.pop(name)):
            undo()

    def _install(self, name: str, verdict: Verdict) -> None:
        library, part, undo = self.library, verdict.part, self._undo.setdefault(name, [])
        place = verdict.places[part.name]
        guard, original, binding = Guard(place.owner, verdict.covered + verdict.unread), place.get(), None
        kind = places.autograd_function_of(original)
        if inspect.isclass(place.owner) and not kind:
            method = inspect.getattr_static(*place)
            if isinstance(method, staticmethod | classmethod):
                original, binding = method.__func__, type(method)
            original = unpatched(original)  # it may be inherited from a class that is patched too
        either = stand_in(library.name, part, original, guard, self.tally, verdict.trial)
        self._guards[name] = guard
        undo.append(guard.disarm)  # for the copies that others have taken
        if kind:
            undo.append(places.put_as_apply(kind, either))
            if kind is not place.owner:
                either.__module__, either.__qualname__ = place.owner.__name__, place.key  # for pickle
                undo.append(places.put_in_modules(place, either, library.importers, ()))
        elif part.held_as:
            for holder in part.held_as:
                undo.append(places.put_over_attribute(verdict.places[holder], original, Portable(either)))
        elif inspect.isclass(place.owner):
            undo.append(places.put_in_class(place, binding(either) if binding else either))
        else:
            spared = [library.full(module) for module in part.spares]
            if either.__module__ in spared:
                either.__module__ = place.owner.__name__  # where pickle will find it
            undo.append(places.put_in_modules(place, either, library.importers, spared))
