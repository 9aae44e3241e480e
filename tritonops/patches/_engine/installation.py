"""Putting a library's replacements in place, and taking them out."""

import inspect
from collections.abc import Mapping

from tritonops.patches._engine import places
from tritonops.patches._engine.aside import Guard, Portable, stand_in
from tritonops.patches._engine.parts import Library, Part
from tritonops.patches._engine.recognition import objections_to


class Installation:
    def __init__(self, library: Library, found: Mapping[str, places.Place]) -> None:
        self.library, self._found = library, found
        self._undo: list[places.Undo] = []
        # Everything is judged before anything is replaced, and guarded after, since one part may cover another.
        self.objections = objections_to(library, found)
        try:
            guards = [(part, self._install(part)) for part in library.parts if not self.objections[part.name]]
            for part, guard in guards:
                guard.arm(found[name] for name in part.covers)
        except BaseException:
            self.remove()
            raise

    def remove(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _install(self, part: Part) -> Guard:
        library, place = self.library, self._found[part.name]
        guard, original, binding = Guard(place.owner), place.get(), None
        kind = places.autograd_function_of(original)
        if inspect.isclass(place.owner) and not kind:
            method = inspect.getattr_static(*place)
            if isinstance(method, staticmethod | classmethod):
                original, binding = method.__func__, type(method)
        either = stand_in(library.name, part, original, guard)
        self._undo.append(guard.disarm)  # for the copies that others have taken
        if kind:
            self._undo.append(places.put_as_apply(kind, either))
            if kind is not place.owner:
                either.__module__, either.__qualname__ = place.owner.__name__, place.key  # for pickle
                self._undo.append(places.put_in_modules(place, either, library.importers, ()))
        elif part.held_as:
            for name in part.held_as:
                self._undo.append(places.put_over_attribute(self._found[name], original, Portable(either)))
        elif inspect.isclass(place.owner):
            self._undo.append(places.put_in_class(place, binding(either) if binding else either))
        else:
            spared = [library.full(name) for name in part.spares]
            if either.__module__ in spared:
                either.__module__ = place.owner.__name__  # where pickle will find it
            self._undo.append(places.put_in_modules(place, either, library.importers, spared))
        return guard
