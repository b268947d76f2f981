"""Apple's Core AI runtime, called with none of our code."""

import asyncio
import warnings

from tools import need

coreai_onnx = need("coreai_onnx")
authoring, runtime = need("coreai.authoring"), need("coreai.runtime")


def save_as_it_is(proto, path):
    with warnings.catch_warnings(action="ignore"):
        coreai_onnx.convert(proto).save_asset(path)
    return path


def apple_outputs(path, *runs):
    """The outputs of a saved asset for each dict of inputs."""

    async def run_all():
        async with authoring.AIModelAsset.load(path).executable() as model:
            main = model.load_function("main")
            found = [await main({k: runtime.NDArray(x) for k, x in run.items()}) for run in runs]
            return [{name: y.numpy().copy() for name, y in run.items()} for run in found]

    return asyncio.run(run_all())
