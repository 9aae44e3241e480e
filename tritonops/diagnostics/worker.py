"""A second Python process, for Triton's interpreter (a choice made at import) and for code that may crash.

`multiprocessing` won't do: forking breaks CUDA, and spawning runs the user's script again.
"""

import atexit
import contextlib
import importlib.util
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from tritonops.diagnostics.interpreter import prepare_once_a_launch

R = TypeVar("R")
# These would keep a call from its kernel. TRITONOPS_TUNING stays, so that the user's own binaries are the ones checked.
REROUTING_VARIABLES = ("TRITONOPS_BACKEND", "TRITONOPS_VERIFY", "TRITONOPS_RUN")
# Replies get a descriptor of their own before anything is imported that might print. A parent that is killed can't
# close its worker, so a thread watches for that. Windows doesn't tell, and there a worker finishes its call first.
_START = """
import os, sys, threading, time
replies = os.dup(1)
os.dup2(2, 1)
def follow_parent():
    while os.name != "posix" or os.getppid() == int(sys.argv[1]):
        time.sleep(0.2)
    os._exit(1)
threading.Thread(target=follow_parent, daemon=True).start()
sys.path[:] = sys.argv[2:]
from tritonops.diagnostics.worker import serve
serve(replies)
"""


class WorkerError(RuntimeError):
    """The function raised, or its process died. The first line says which; a traceback may follow."""


class Worker:
    """Starts at the first call, and again after a failure, since a GPU error spoils its process for good."""

    def __init__(self, interprets: bool) -> None:
        self._interprets = interprets
        self._forget()
        atexit.register(self.close)
        if hasattr(os, "register_at_fork"):  # a forked child would read its parent's replies
            os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._process: Any = None
        self._lock = threading.Lock()

    def call(self, function: Callable[..., R], *args: Any, timeout: float | None = None) -> R:
        request = pickle.dumps((function, args))
        with self._lock:
            self._process = self._process or self._start()
            process: Any = self._process
            alarm, started = threading.Timer(timeout, process.kill) if timeout else None, time.monotonic()
            try:
                if alarm:
                    alarm.start()
                process.stdin.write(request)
                process.stdin.flush()
                failure, result = pickle.load(process.stdout)
            except (EOFError, OSError, pickle.UnpicklingError):
                late = timeout and time.monotonic() - started >= timeout
                failure = f"its process was killed: it took more than {timeout:g} s" if late else _obituary(process)
            except BaseException:  # after an interrupt, the next call would read this one's reply
                self.close()
                raise
            finally:
                if alarm:
                    alarm.cancel()
            if failure:
                self.close()
                raise WorkerError(failure)
            return result

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            process.wait()
            for pipe in process.stdin, process.stdout:
                with contextlib.suppress(OSError):
                    pipe.close()

    def _start(self) -> subprocess.Popen[bytes]:
        variables = {name: value for name, value in os.environ.items() if not name.startswith(REROUTING_VARIABLES)}
        variables["TRITON_INTERPRET"] = str(int(self._interprets))
        command = [sys.executable, "-c", _START, str(os.getpid()), *map(os.path.abspath, sys.path)]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables)


def _obituary(process: subprocess.Popen[bytes]) -> str:
    try:
        status = process.wait(10)
    except subprocess.TimeoutExpired:
        return "its process sent a garbled reply"
    if status >= 0:
        return f"its process exited with status {status}"
    return f"its process died: {signal.strsignal(-status)}" + ", perhaps for lack of memory" * (
        -status == signal.SIGKILL
    )


def serve(descriptor: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    if os.environ["TRITON_INTERPRET"] == "1" and importlib.util.find_spec("triton"):
        prepare_once_a_launch()
        # It computes in NumPy, masked lanes included; a GPU doesn't warn either.
        warnings.filterwarnings("ignore", module="triton.runtime.interpreter")
    with open(0, "rb") as requests, open(descriptor, "wb") as replies:
        while requests.peek(1):
            try:
                function, args = pickle.load(requests)
                reply = pickle.dumps((None, function(*args)))
            except Exception as error:
                headline = " ".join(f"{type(error).__name__}: {error}".split())
                reply = pickle.dumps((f"{headline}\n{traceback.format_exc()}", None))
            replies.write(reply)
            replies.flush()
