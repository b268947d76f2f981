"""How pictures are prepared for a new head. It learns from them so, and must then get them so."""

from collections.abc import Callable
from dataclasses import replace

from normfold.converter.jobs.tuning import Tuning
from normfold.converter.passes.interface.options import ImageInput
from normfold.runtime.engines.first_norms import as_flags, usual_fits, usual_preprocessing
from normfold.runtime.graph.interface import ImageRecipe, input_specs, mark_recipe
from normfold.runtime.samples.options import ImageOptions
from normfold.runtime.samples.pixels import picture_channels
from normfold.runtime.samples.read import are_pictures
from normfold.runtime.training.dataset import Dataset


def settle_preprocessing(job: Tuning, loss: Callable[[Dataset], float]) -> str | None:
    """Record the preprocessing in the model, which gives a package an image input.

    Where nothing names one, it is the usual one that the first norms agree with or, failing that,
    under which a trial head has the least `loss`. Its flags are then returned.
    """
    spec, *others = input_specs(job.model)
    if others or not are_pictures(job.data.rows[spec.name]):
        return None
    flags = (job.settings.images or ImageOptions()).or_recorded(spec)
    recipe, chosen = replace(spec.recipe or ImageRecipe(), resize=flags.resize), None
    if spec.image is None and (channels := picture_channels(spec)) is not None:
        if spec.dtype.kind == "f":
            if not flags.normalises:
                flags = _best_usual(job, spec.name, channels, flags, loss)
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
    job: Tuning, name: str, channels: int, given: ImageOptions, loss: Callable[[Dataset], float]
) -> ImageOptions:
    usual = usual_preprocessing(channels)
    names = [fit.name for fit in usual_fits(job.model, name) or ()] or list(usual)
    choices = [replace(usual[n], resize=given.resize, bgr=given.bgr or usual[n].bgr) for n in names]
    return choices[0] if len(choices) == 1 else min(choices, key=lambda c: loss(job.read(c)))
