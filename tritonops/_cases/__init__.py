"""The case table: one entry per public function, one module per family. `check` and every generic test read it."""

import importlib
import pkgutil

from tritonops._cases.entry import Entry

_NAMES = (module.name for module in pkgutil.walk_packages(__path__, f"{__name__}."))
_MODULES = map(importlib.import_module, sorted(_NAMES, key=lambda name: name.rpartition(".")[2]))
# By `domain.family`.
FAMILIES: dict[str, tuple[Entry, ...]] = {
    module.__name__.removeprefix(f"{__name__}."): module.ENTRIES for module in _MODULES if hasattr(module, "ENTRIES")
}
TABLE = tuple(entry for family in FAMILIES.values() for entry in family)
