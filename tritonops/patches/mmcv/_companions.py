"""Importing the libraries that are built on MMCV, whose last releases refuse the last releases of what they need."""

import collections.abc
import contextlib
import importlib
import importlib.util
import sys
import warnings
from collections.abc import Iterator
from unittest import mock

# In the order in which they need each other, with the module that imports their operators.
COMPANIONS = {"mmdet": "mmdet.models", "mmrotate": "mmrotate.models", "mmdet3d": "mmdet3d.models"}
# The releases that we have run them on, and for each the version to show them.
_SHOWN_AS = {"mmcv": (("2.2.", "2.3."), "2.1.0"), "mmdet": (("3.2.", "3.3.", "3.4.", "3.5."), "3.1.0")}


def import_companions() -> tuple[list[str], list[str]]:
    """The packages that are installed and import, and notes for the user."""
    imported, notes = [], []
    for package, module in COMPANIONS.items():
        if importlib.util.find_spec(package) is None:
            continue
        try:
            notes += _import_past_refusal(package)
            # MMRotate 1.0.0rc1 takes this name from where it was until Python 3.9.
            with mock.patch.object(collections, "Sequence", collections.abc.Sequence, create=True):
                importlib.import_module(module)
        except Exception as error:  # the user may not need this one, and if so will meet the error again
            notes.append(f"{package} is installed but can't be imported ({type(error).__name__}: {error}).")
            warnings.warn(notes[-1], stacklevel=1)
        else:
            imported.append(package)
    return imported, notes


def _import_past_refusal(package: str) -> list[str]:
    try:
        importlib.import_module(package)
    except AssertionError as refusal:
        with _older_versions():
            version = importlib.import_module(package).__version__
        said = str(refusal).partition(" Please")[0]
        return [f'{package} {version} refuses to import ("{said}"), but works, so its version check was passed over.']
    return []


@contextlib.contextmanager
def _older_versions() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for package in _SHOWN_AS.keys() & sys.modules.keys():
            module, (tried, shown) = sys.modules[package], _SHOWN_AS[package]
            if module.__version__.startswith(tried):
                stack.enter_context(mock.patch.object(module, "__version__", shown))
        yield
