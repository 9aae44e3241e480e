"""Makes Triton's interpreter quicker, in the processes that we start for it."""

from typing import Any

KNOWN_VERSIONS = ("3.6.", "3.8.")  # this reaches into Triton


def prepare_once_a_launch() -> None:
    """The interpreter patches its language anew at every nested call, which is a third of its time."""
    import triton
    from triton.runtime import interpreter

    if not triton.__version__.startswith(KNOWN_VERSIONS):
        return
    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched: set[str] = set()

    def patch_once(function: Any) -> Any:
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def fresh_launch(self: Any, *args: Any, **kwargs: Any) -> Any:
        patched.clear()
        return launch(self, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, fresh_launch
