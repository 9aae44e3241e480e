"""Makes Triton's interpreter quicker, in the processes that we start for it."""

import contextlib
from typing import Any
from unittest import mock


def prepare_once_a_launch() -> bool:
    """The interpreter patches its language anew at every nested call, which is a third of its time.

    This reaches into Triton, so it is kept only if a kernel with nested calls then runs. Returns whether it is.
    """
    with contextlib.suppress(Exception), contextlib.ExitStack() as undo:
        from triton.runtime import interpreter

        from tritonops.diagnostics._probe import nested_calls_work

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

        undo.enter_context(mock.patch.object(interpreter, "_patch_lang", patch_once))
        undo.enter_context(mock.patch.object(interpreter.GridExecutor, "__call__", fresh_launch))
        if nested_calls_work() and nested_calls_work():  # the second launch must patch anew
            undo.pop_all()
            return True
    return False
