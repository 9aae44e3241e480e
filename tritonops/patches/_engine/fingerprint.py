"""Recognising the code that a replacement stands for."""

import ast
import hashlib
import inspect
from collections.abc import Iterator
from typing import Any

_IGNORED_FIELDS = ("annotation", "returns", "type_comment", "type_params", "kind", "ctx", "decorator_list")


def fingerprint(*functions: Any) -> str:
    """A digest of their logic, the same under any formatting, comments, docstrings, annotations and Python version.

    Their decorators don't count either.
    """
    trees = (_parsed(inspect.getsource(function)) for function in functions)
    return hashlib.sha256(" ".join(word for tree in trees for word in _words(tree)).encode()).hexdigest()[:12]


def _parsed(source: str) -> ast.AST:
    """A method goes into a block: it can't be dedented if a string or comment in it starts further left."""
    tree: Any = ast.parse(f"if True:\n{source}").body[0] if source[0].isspace() else ast.parse(source)
    return tree.body[0]


def _words(node: Any) -> Iterator[str]:
    if isinstance(node, list):
        yield "["
        for item in node:
            yield from _words(item)
        yield "]"
    elif not isinstance(node, ast.AST):
        yield repr(node)
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        yield type(node).__name__
        for name, value in ast.iter_fields(node):
            if name not in _IGNORED_FIELDS:
                yield from _words(value)
