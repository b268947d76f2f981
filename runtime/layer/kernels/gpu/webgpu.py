"""A wgpu device, its buffers, and the command buffer that launches are recorded into."""

import threading
from typing import Any

import numpy as np

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array
from normfold.runtime.engines.gpu_adapter import describe
from normfold.runtime.layer.kernels.gpu.arrays import MemoryPool
from normfold.runtime.layer.kernels.gpu.plan import divide_up
from normfold.runtime.layer.kernels.gpu.sources import GRID_WIDTH

BufferRange = tuple[Any, int, int]
"""A buffer, and the offset and size of the part that is bound."""

ALIGNMENT = 256
"""Of a window and of a launch's arguments: the most that any adapter asks for."""

_MOST_LAUNCHES = 256  # In one command buffer, so that the GPU starts on a long run of work.
_MOST_IDLE_BYTES = 1 << 30
_MOST_BIND_GROUPS = 1024
_FIRST_HEAP_BYTES = 1 << 20
_STORAGE = "STORAGE | COPY_SRC | COPY_DST"


class Recorder:
    """Launches gather in one command buffer, which is submitted when the host needs the device.

    `tensors` lends whole buffers, and `vectors` offsets in `heap`, of which 0 is never one.
    """

    def __init__(self, adapter: Any) -> None:
        self.has_half = "shader-f16" in adapter.features
        try:
            device = adapter.request_device_sync(
                required_features=["shader-f16"] if self.has_half else []
            )
        except RuntimeError as error:
            raise NormfoldError(f"wgpu cannot open {describe(adapter)}: {error}") from error
        self._device = device
        self.largest_binding: int = min(device.limits["max-storage-buffer-binding-size"], 1 << 31)
        self.tensors, self.vectors = MemoryPool(self._new_tensor), MemoryPool(self._new_vector)
        self.heap, self._heap_used = self._buffer(_FIRST_HEAP_BYTES), ALIGNMENT
        self._unused = [(self._buffer(ALIGNMENT), 0, ALIGNMENT) for _ in range(3)]
        self._uniforms = self._buffer(_MOST_LAUNCHES * ALIGNMENT, "UNIFORM | COPY_DST")
        kinds = [{"type": "uniform", "has_dynamic_offset": True}]
        kinds += [{"type": prefix + "storage"} for prefix in ("", "read-only-", "read-only-", "")]
        self._layout = device.create_bind_group_layout(
            entries=[
                {"binding": index, "visibility": "COMPUTE", "buffer": kind}
                for index, kind in enumerate(kinds)
            ]
        )
        self._pipeline_layout = device.create_pipeline_layout(bind_group_layouts=[self._layout])
        self._bind_groups: dict[tuple[BufferRange | None, ...], Any] = {}
        self._launches: list[tuple[Any, Any, int]] = []
        self._arguments = bytearray()
        self._lock = threading.RLock()

    def compile(self, source: str, kernel: str) -> Any:
        stage = {"module": self._device.create_shader_module(code=source), "entry_point": kernel}
        return self._device.create_compute_pipeline(layout=self._pipeline_layout, compute=stage)

    def launch(
        self, pipeline: Any, blocks: int, windows: tuple[BufferRange | None, ...], arguments: bytes
    ) -> None:
        with self._lock:
            group = self._bind_groups.get(windows) or self._bind(windows)
            self._launches.append((pipeline, group, blocks))
            self._arguments += arguments.ljust(ALIGNMENT, b"\0")
            if len(self._launches) == _MOST_LAUNCHES:
                self.submit()

    def submit(self) -> None:
        with self._lock:
            launches, arguments = self._launches, self._arguments
            if not launches:
                return
            self._launches, self._arguments = [], bytearray()
            encoder = self._device.create_command_encoder()
            work, current = encoder.begin_compute_pass(), None
            for index, (pipeline, group, blocks) in enumerate(launches):
                if pipeline is not current:
                    work.set_pipeline(current := pipeline)
                work.set_bind_group(0, group, [index * ALIGNMENT])
                work.dispatch_workgroups(min(blocks, GRID_WIDTH), divide_up(blocks, GRID_WIDTH))
            work.end()
            self._device.queue.write_buffer(self._uniforms, 0, arguments)
            self._device.queue.submit([encoder.finish()])

    def write(self, buffer: Any, offset: int, values: Array) -> None:
        """Write to a buffer, or to the heap for None. Up to three bytes after them are lost."""
        data = values.reshape(-1).view(np.uint8)
        if data.size % 4:
            data = np.pad(data, (0, -data.size % 4))
        with self._lock:
            self.submit()  # A write overtakes recorded launches, which may still use this memory.
            self._device.queue.write_buffer(buffer or self.heap, offset, data)
            self._device.queue.submit([])  # Frees wgpu's staging copy.

    def read(self, buffer: Any, offset: int, size: int) -> Array:
        """The bytes of a buffer, or of the heap for None."""
        skip = offset % 4
        with self._lock:
            self.submit()
            words = divide_up(skip + size, 4)
            data = self._device.queue.read_buffer(buffer or self.heap, offset - skip, 4 * words)
        return np.frombuffer(data, np.uint8, size, skip)

    def _bind(self, windows: tuple[BufferRange | None, ...]) -> Any:
        bound = [(self._uniforms, 0, ALIGNMENT), (self.heap, 0, self.heap.size)]
        bound += [window or unused for window, unused in zip(windows, self._unused, strict=True)]
        entries = [
            {"binding": index, "resource": {"buffer": buffer, "offset": offset, "size": size}}
            for index, (buffer, offset, size) in enumerate(bound)
        ]
        if len(self._bind_groups) >= _MOST_BIND_GROUPS:
            self._bind_groups.clear()
        group = self._device.create_bind_group(layout=self._layout, entries=entries)
        return self._bind_groups.setdefault(windows, group)

    def _buffer(self, size: int, usage: str = _STORAGE) -> Any:
        import wgpu

        if size > (most := self._device.limits["max-buffer-size"]):
            raise NormfoldError(
                f"A tensor of {size:,} bytes is more than this adapter's limit of {most:,}. "
                "Use smaller batches; `statistics` can pool them."
            )
        try:
            return self._device.create_buffer(size=size, usage=usage)
        except wgpu.GPUError as error:
            raise NormfoldError(f"The GPU has no room for {size:,} more bytes.") from error

    def _new_tensor(self, size: int) -> Any:
        with self._lock:
            idle = list(self.tensors.idle.items())
            if sum(each * len(buffers) for each, buffers in idle) > _MOST_IDLE_BYTES:
                self.submit()
                self._bind_groups.clear()  # They keep buffers alive too.
                for _, buffers in idle:
                    buffers.clear()
            return self._buffer(size)

    def _new_vector(self, size: int) -> int:
        with self._lock:
            offset, end = self._heap_used, self._heap_used + size
            if end > self.largest_binding:
                raise NormfoldError(
                    f"Weights and statistics need more than the {self.largest_binding:,} bytes "
                    "that this adapter can bind. Keep fewer layers or states on it."
                )
            if end > self.heap.size:
                self.submit()
                larger = self._buffer(min(2 * end, self.largest_binding))
                encoder = self._device.create_command_encoder()
                encoder.copy_buffer_to_buffer(self.heap, 0, larger, 0, offset)
                self._device.queue.submit([encoder.finish()])
                self.heap = larger
                self._bind_groups.clear()
            self._heap_used = end
            return offset
