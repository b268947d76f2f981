"""The script that holds Apple's Core AI runtime in a process of its own; see `process.py`.

It reads pickled requests, `(method, *arguments)`, and answers each with `(error, result)`. It
imports nothing of normfold, so that it starts quickly.
"""

import asyncio
import os
import pickle
from contextlib import AsyncExitStack
from typing import Any

from coreai import runtime
from coreai.authoring import AIModelAsset


class _Asset:
    def __init__(self, stack: AsyncExitStack) -> None:
        self._stack = stack

    async def describe(self, path: str) -> dict[str, Any]:
        asset = AIModelAsset.load(path)
        summary = asset.summary()
        return {
            "functions": {
                name: (summary.function_inputs(name), summary.function_outputs(name))
                for name in summary.function_names
            },
            "ops": summary.operation_distribution,
            "stored": summary.storage_types,
            "computed": summary.compute_types,
            "metadata": asset.metadata.creator_defined_metadata,
            "description": asset.metadata.model_description,
        }

    async def has_devices(self) -> bool:
        return bool(runtime.SpecializationOptions.is_supported())

    async def load(self, path: str, function: str, device: str | None) -> list[str]:
        """Returns the names of the function's states. `device` is None off Apple's devices."""
        executable = AIModelAsset.load(path).executable(_specialization(device))
        model = await self._stack.enter_async_context(executable)
        self._function = model.load_function(function)
        return list(self._function.desc.state_names)

    async def run(self, feeds: dict[str, Any]) -> dict[str, Any]:
        results = await self._function({name: runtime.NDArray(x) for name, x in feeds.items()})
        return {name: result.numpy() for name, result in results.items()}


def _specialization(device: str | None) -> Any:
    options = runtime.SpecializationOptions
    if device is None or device == "auto":
        return None
    if device == "cpu":
        return options.cpu_only()
    kinds = runtime.ComputeUnitKind
    return options.from_preferred_compute_unit_kind(
        kinds.neural_engine() if device == "ane" else kinds.gpu()
    )


async def _serve() -> None:
    requests, answers = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever native code prints must stay out of the answers.
    async with AsyncExitStack() as stack:
        asset = _Asset(stack)
        while requests.peek():
            method, *arguments = pickle.load(requests)
            answer: tuple[str | None, Any]
            try:
                answer = None, await getattr(asset, method)(*arguments)
            except Exception as error:
                answer = str(error) or type(error).__name__, None
            pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
            answers.flush()


if __name__ == "__main__":
    asyncio.run(_serve())
