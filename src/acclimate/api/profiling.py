"""`profile`: store statistics of the source domain in a model."""

from typing import Any

from acclimate.engine.inference import all_outputs
from acclimate.engine.inputs import load_inputs, signature_of
from acclimate.engine.runtime import Runtime
from acclimate.engine.settings import Precision
from acclimate.evaluation.misreadings import stop_if_misread, try_labels
from acclimate.model import Adaptable
from acclimate.shift.drift import appearance_of
from acclimate.shift.profiling import measure_profile
from acclimate.support import SOURCE
from acclimate.support.errors import InputError

MIN_IMAGES = 16
DESCRIBED = 1000, 256  # images that give the appearance, for a cheap and for a costly network


def profile(
    model: Adaptable, data: Any, *, seed: int = 0, device: str = "auto", precision: Precision = "auto"
) -> dict[str, Any]:
    """Measure the activations of the model's own images, class by class. `model.save` keeps the result.

    With a profile, `auto` can tell a change of appearance from a change of class mix. The weights stay as they are.

    Args:
        data: Images of the source domain, with or without labels.

    Returns:
        The number of "images" measured and of "groups", and whether those are "by_class".

    Example:
        >>> acclimate.profile(model, "photos/lab")
    """
    runtime = Runtime.choose(device, precision)
    images = load_inputs(model, data, labelled=None if model.task.codec.holds_classes else False, seed=seed)
    if len(images.take_windows(MIN_IMAGES)) < MIN_IMAGES:
        raise InputError(f"{images.name} has {len(images)} images; a profile needs at least {MIN_IMAGES}.")
    stop_if_misread(model, images, runtime)
    try_labels(model, images, runtime, seed)
    model.remember(images.readings)
    stored = measure_profile(model, images, runtime, seed).stored()
    model.update(SOURCE, profile=stored, signature=model.domain(SOURCE).signature or signature_of(model, images))
    sample = images.shuffled("appearance", seed).take_windows(model.budget.images(*DESCRIBED))
    model.update(SOURCE, appearance=appearance_of(model, sample, all_outputs(model, SOURCE, sample, runtime, seed, 32)))
    return stored.model_dump(include={"images", "groups", "by_class"})
