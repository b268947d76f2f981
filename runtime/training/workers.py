"""Threads that share one job, the caller among them."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

from normfold.runtime.base.cores import cores

MAX_WORKERS = 8
"""Each holds its own copy of some gradients. Further cores join ONNX Runtime's sessions."""


class Workers:
    def __init__(self, most: int = MAX_WORKERS) -> None:
        self.count = min(most, cores(), MAX_WORKERS)
        self.cores_each = max(cores() // self.count, 1)
        self._pool = ThreadPoolExecutor(self.count)

    def run(self, tasks: int, work: Callable[[int, int], object]) -> None:
        """Call `work(worker, task)`. A worker always gets the same tasks, in the same order."""

        def share(worker: int) -> None:
            for task in range(worker, tasks, self.count):
                work(worker, task)

        others = [self._pool.submit(share, worker) for worker in range(1, min(self.count, tasks))]
        try:
            share(0)
        finally:  # After Ctrl-C too: the buffers must outlive the runs that write to them.
            wait(others)
        for other in others:
            other.result()
