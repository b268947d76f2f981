"""Calling Apple's Core AI runtime, which is kept in another process.

Its native code ends the process on some files and inputs, logs to the terminal, and needs an event
loop. From here a crash is an error with a message, and the caller may be in a loop of its own.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from normfold.runtime.base.errors import NormfoldError

_LOG_LINES = 2  # Of what it printed during a call that failed; a stack trace may follow them.


def require_coreai() -> None:
    if not (find_spec("coreai") and find_spec("coreai_onnx")):
        raise NormfoldError(
            "An .aimodel needs the coreai extra: pip install 'normfold[coreai]'. Apple builds it "
            "only for Linux on x86-64 and for macOS 26 or later on Apple silicon."
        )


class CoreAIProcess:
    """One `worker.py`, which ends with `close` or when this object goes."""

    def __init__(self) -> None:
        require_coreai()
        stack = contextlib.ExitStack()
        self.close = weakref.finalize(self, stack.close)
        # It compiles into temporary files, which a crash would leave behind.
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="normfold-"))
        self._log, self._lock = Path(folder, "log"), threading.Lock()
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("worker.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=os.environ | {"TMPDIR": folder, "PYTHONPATH": os.pathsep.join(sys.path)},
            )
        stack.callback(_end, self._process)

    def call(self, failure: str, method: str, *arguments: object) -> Any:
        """What the worker's method returns. `failure` starts the message of any error."""
        process = self._process
        assert process.stdin is not None and process.stdout is not None
        with self._lock:
            if not self.close.alive:
                raise NormfoldError(f"{failure}: Apple's runtime has ended. Load the model again.")
            os.truncate(self._log, 0)
            try:
                pickle.dump((method, *arguments), process.stdin, pickle.HIGHEST_PROTOCOL)
                process.stdin.flush()
                error, result = pickle.load(process.stdout)
            except (BrokenPipeError, EOFError, pickle.UnpicklingError):
                error = self._last_words()
                self.close()
            except BaseException:  # Interrupted: the next call would get this one's answer.
                self.close()
                raise
        if error is not None:
            raise NormfoldError(f"{failure}: {error.strip().rstrip('.')}.")
        return result

    def _last_words(self) -> str:
        status = self._process.wait()
        lines = self._log.read_text(errors="replace").strip().splitlines()
        if status >= 0:  # Python's own error, whose last line says most.
            return f"Apple's runtime stopped ({' '.join(lines[-1:])})"
        said = "".join(f"; {line}" for line in lines[:_LOG_LINES] if line)
        return f"Apple's runtime crashed ({signal.strsignal(-status)}{said})"


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()
