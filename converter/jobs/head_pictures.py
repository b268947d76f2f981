"""How pictures are prepared for a new head. It learns from them so, and must then get them so."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from normfold.converter.jobs.tuning import Tuning
from normfold.converter.passes.interface.options import ImageInput
from normfold.runtime.base.types import Array
from normfold.runtime.engines.first_norms import as_flags, usual_fits, usual_preprocessing
from normfold.runtime.graph.interface import ImageRecipe, TensorSpec, input_specs, mark_recipe
from normfold.runtime.samples.fitting import channel_axis
from normfold.runtime.samples.options import ImageOptions
from normfold.runtime.samples.pixels import picture_channels
from normfold.runtime.samples.read import are_pictures
from normfold.runtime.training.dataset import Dataset

_STANDARD_ERRORS = 2.5

Losses = Callable[[Dataset], Array]
"""Of a trial head, for each of the same few samples."""


def settle_preprocessing(job: Tuning, losses: Losses) -> str | None:
    """Record the preprocessing in the model, which gives a package an image input.

    Where nothing names one, it is the usual one that suits the model, and its flags are returned.
    """
    spec, *others = input_specs(job.model)
    if others or not are_pictures(job.data.rows[spec.name]):
        return None
    flags = (job.settings.images or ImageOptions()).or_recorded(spec)
    recipe, chosen = replace(spec.recipe or ImageRecipe(), resize=flags.resize), None
    if spec.image is None and (channels := picture_channels(spec)) is not None:
        if spec.dtype.kind == "f":
            if not flags.normalises:
                flags = _best_usual(job, spec, channels, flags, losses)
                job.data, chosen = job.read(flags), as_flags(flags)
            scale = flags.scale or 1 / 255
            recipe = replace(recipe, scale=scale, mean=flags.mean, std=flags.std, bgr=flags.bgr)
        elif job.takes_options and not job.settings.app.images:
            image = ImageInput(color="BGR" if flags.bgr else "RGB")
            app = replace(job.settings.app, images={spec.name: image})
            job.settings = replace(job.settings, coreml=app)
    mark_recipe(job.model, recipe)
    return chosen


def _best_usual(
    job: Tuning, spec: TensorSpec, channels: int, given: ImageOptions, losses: Losses
) -> ImageOptions:
    """Of those that the first norms allow, the likeliest, unless another does better beyond chance.

    A few samples cannot rank choices that are close. Channels last is the mark of TensorFlow.
    """
    usual = usual_preprocessing(channels)
    custom = "0 to 1" if channels == 1 else "-1 to 1" if channel_axis(spec) == -1 else "ImageNet's"
    names = [fit.name for fit in usual_fits(job.model, spec.name) or ()]
    names = names or sorted(usual, key=lambda name: name != custom)
    choices = [replace(usual[n], resize=given.resize, bgr=given.bgr or usual[n].bgr) for n in names]
    if len(choices) == 1:
        return choices[0]
    found = np.array([losses(job.read(choice)) for choice in choices])
    gains = found[0] - found
    clear = gains.mean(1) > _STANDARD_ERRORS * gains.std(1) / np.sqrt(gains.shape[1])
    return choices[int((gains.mean(1) * clear).argmax())]
