"""Python runs this at startup under `python -m tritonops run`. It patches each library when that is first imported.

Until then it imports neither torch nor tritonops, so a script can still set their environment variables.
"""

import contextlib
import importlib.util
import json
import os
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


class PatchOnImport(Loader):
    def __init__(self, patches: dict[str, str]) -> None:
        self.patches = patches  # by the package whose import calls for it
        self.begun: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Libraries also ask this only to learn what is installed, so nothing is patched yet."""
        if name not in self.patches or self.patches[name] in self.begun:
            return None
        others = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, others), None)
        if spec and spec.loader:  # a folder that merely has the name has none
            spec.loader = self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        """Imports the real package, and `import` returns what is then in `sys.modules`."""
        package, name = module.__name__, self.patches[module.__name__]
        sys.modules.pop(package, None)
        self.begun.add(name)
        if package == name:
            importlib.import_module(package)  # a broken library gives the script the error that it would get alone
        patch = getattr(importlib.import_module("tritonops"), f"patch_{name}")
        with contextlib.suppress(ImportError):  # a package may be installed without the library that it is built on
            patch()
        importlib.import_module(package)


def run_the_one_that_this_hides() -> None:
    spec = PathFinder.find_spec(__name__, [folder for folder in sys.path if folder != os.path.dirname(__file__)])
    if spec and spec.loader:
        sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


settings = json.loads(os.environ.get("TRITONOPS_RUN", "{}"))
if settings.get("prefix") == sys.prefix:  # a child in another environment may not have tritonops
    sys.meta_path.insert(0, PatchOnImport(settings["patches"]))
run_the_one_that_this_hides()
