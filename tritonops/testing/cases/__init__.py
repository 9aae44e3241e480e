"""The case table: one entry per public function, one module per family. Every generic test reads it."""

import importlib
import pkgutil

from tritonops.testing.table import Entry

_FAMILIES = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
TABLE: tuple[Entry, ...] = tuple(
    entry for family in _FAMILIES for entry in importlib.import_module(f"{__name__}.{family}").ENTRIES
)
