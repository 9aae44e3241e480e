"""Makes a kernel give wrong answers, for the tests of the tools that must notice."""

from unittest import mock

from tritonops._core.wrapper import OPERATORS


def spoiled_kernel(name, spoil):
    """Inside, the operator's kernel still runs, but its result passes through `spoil`."""
    correct = OPERATORS[name].on_kernel
    return mock.patch.object(OPERATORS[name], "on_kernel", lambda args: spoil(correct(args)))


def nudged(index, by=0.25):
    def spoil(result):
        result[index] += by
        return result

    return spoil
