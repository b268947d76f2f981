"""Helper threads for kernels that release the GIL.

Numba's own pools do not suit a library: one aborts when two threads call it, and OpenMP's spins
between calls, which starves ONNX Runtime, and does not survive a fork. These sleep when idle. The
caller always works too, so a helper that is late or busy delays nothing.
"""

import contextlib
import os
import threading
from collections.abc import Callable
from queue import SimpleQueue


class Helpers:
    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._queue: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._lock = threading.Lock()
        self._started = 0

    def offer(self, work: Callable[[], object], count: int) -> None:
        """Have up to `count` helpers call `work`."""
        if self._started < count:
            # No thread can start while Python shuts down.
            with self._lock, contextlib.suppress(RuntimeError):
                while self._started < count:
                    threading.Thread(target=self._serve, name="normfold", daemon=True).start()
                    self._started += 1
        for _ in range(min(count, self._started)):
            self._queue.put(work)

    def _serve(self) -> None:
        while True:
            self._queue.get()()
