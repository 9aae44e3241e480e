"""The libraries that we race. Each is imported at its first use, and any may be missing.

So use a `Library` only inside functions. Where no library has an operator, its peer is what users write in torch.
"""

import functools
import importlib
import os
import tempfile
from typing import Any, NoReturn
from unittest import mock


class Library:
    """Stands for a module. If that is missing, only a call into it fails, so that our side of a race still runs."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        try:
            with mock.patch.dict(os.environ, _offline() if self._name.startswith("ultralytics") else {}):
                module = importlib.import_module(self._name)
        except ImportError as error:
            return _Missing(str(error))
        return vars(self).setdefault(attribute, getattr(module, attribute))


class _Missing:
    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __getattr__(self, _attribute: str) -> "_Missing":
        return self

    def __call__(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        raise ImportError(self._reason)


def _offline() -> dict[str, str]:
    """Without these, importing Ultralytics looks up public hosts and writes to the user's settings."""
    switches = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false"}
    return switches | {"YOLO_CONFIG_DIR": _settings_folder().name}


@functools.cache
def _settings_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="tritonops-")


torchvision = Library("torchvision")
