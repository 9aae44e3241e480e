"""Recognising the code that a replacement stands for."""

import ast
import functools
import hashlib
import importlib.resources
import inspect
import json
from typing import Any

from tritonops.patches._libraries import Library

FILE = "fingerprints.json"
_IGNORED_FIELDS = ("annotation", "returns", "type_comment", "type_params", "kind", "ctx", "decorator_list")


@functools.cache
def known_in(package: str) -> dict[str, dict[str, list[str]]]:
    """The `releases` of each package that we have read, and the fingerprints that their `functions` have had."""
    return json.loads(importlib.resources.files(package).joinpath(FILE).read_text(encoding="utf-8"))


def known_releases(library: Library) -> str:
    releases = known_in(library.package)["releases"]
    return ", ".join(f"{package} {' or '.join(versions)}" for package, versions in releases.items())


@functools.cache
def fingerprint(function: Any) -> str:
    """A digest of its logic, the same under any formatting, comments, docstrings, annotations and Python version.

    Nor do its decorators count, whose wrappers have code of their own.
    """
    return hashlib.sha256(" ".join(_words(_parsed(inspect.getsource(function.__code__)), [])).encode()).hexdigest()[:12]


def _parsed(source: str) -> ast.AST:
    """A method goes into a block: it can't be dedented if a string or comment in it starts further left."""
    tree: Any = ast.parse(f"if True:\n{source}").body[0] if source[0].isspace() else ast.parse(source)
    return tree.body[0]


def _words(node: Any, words: list[str]) -> list[str]:
    if isinstance(node, list):
        words.append("[")
        for item in node:
            _words(item, words)
        words.append("]")
    elif not isinstance(node, ast.AST):
        words.append(repr(node))
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        words.append(type(node).__name__)
        for name in node._fields:
            if name not in _IGNORED_FIELDS:
                _words(getattr(node, name), words)
    return words
