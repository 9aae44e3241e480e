"""Importing MMCV, and the libraries built on it, whose last releases refuse the last releases of what they need."""

import collections.abc
import contextlib
import sys
from collections.abc import Callable, Iterator
from unittest import mock

from tritonops.patches.mmcv._extension import provide_extension

# The releases that we have run them on, and for each the version to show them.
_SHOWN_AS = {"mmcv": (("2.2.", "2.3."), "2.1.0"), "mmdet": (("3.2.", "3.3.", "3.4.", "3.5."), "3.1.0")}

notes: dict[str, str] = {}  # for the user, by module


def load(module: str, run_its_code: Callable[[], object]) -> None:
    if module == "mmcv":
        run_its_code()
        if note := provide_extension():
            notes[module] = note
    elif module == "mmrotate.models":  # 1.0.0rc1 takes this name from where it was until Python 3.9
        with mock.patch.object(collections, "Sequence", collections.abc.Sequence, create=True):
            run_its_code()
    else:
        _load_past_refusal(module, run_its_code)


def _load_past_refusal(package: str, run_its_code: Callable[[], object]) -> None:
    try:
        run_its_code()
    except AssertionError as refusal:
        with _older_versions(package):
            run_its_code()
        said, version = str(refusal).partition(" Please")[0], sys.modules[package].__version__
        notes[package] = (
            f'{package} {version} refuses to import ("{said}"), but works, so its version check was passed over.'
        )


@contextlib.contextmanager
def _older_versions(importer: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for package in _SHOWN_AS.keys() & sys.modules.keys() - {importer}:
            module, (tried, shown) = sys.modules[package], _SHOWN_AS[package]
            if module.__version__.startswith(tried):
                stack.enter_context(mock.patch.object(module, "__version__", shown))
        yield
