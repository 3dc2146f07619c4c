"""`drift`: whether a domain's images have changed, how, and what to do."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

from torch import Tensor

from acclimate.backbones.outputs import Outputs
from acclimate.data.images import Images
from acclimate.engine.inference import all_outputs, summarise
from acclimate.engine.inputs import load_inputs
from acclimate.engine.runtime import Network, Runtime
from acclimate.engine.settings import Precision
from acclimate.model import Adaptable
from acclimate.shift.drift import DISTANCE, LEAST_IMAGES, Sample, departure, known_appearance, traits_of, upside_down
from acclimate.support import SOURCE
from acclimate.support.errors import InputError
from acclimate.support.results import Summarised

MOST = 1000  # images

Cause = Literal["frozen", "appearance", "content", "class-mix"]


@dataclass(frozen=True, repr=False)
class Drift(Summarised):
    """What `drift` returns: a score for each cause, and an appearance distance to each domain. Above 1 is drift."""

    drifted: bool
    cause: Cause | None
    domain: str
    nearest: str
    scores: dict[str, float]
    distances: dict[str, float]
    images: int
    advice: str

    def _rows(self) -> dict[str, object]:
        scores = ", ".join(f"{cause} {score:.2f}" for cause, score in self.scores.items())
        return {"Images": f"{self.images:,}", "Scores (above 1 is drift)": scores, "Advice": self.advice}


def drift(
    model: Adaptable,
    data: Any,
    domain: str | None = None,
    *,
    seed: int = 0,
    device: str = "auto",
    precision: Precision = "auto",
) -> Drift:
    """Test whether new images still look like those that a domain was fitted on.

    Args:
        data: The new images. Up to 1,000 are used, and no label is read.
        domain: The default is the one added domain, the source if there is none, and the nearest if there are several.

    Example:
        >>> acclimate.drift(model, "photos/today", "field")
    """
    runtime = Runtime.choose(device, precision)
    if not model.has_traits:
        raise InputError("Drift is measured on images, and this model takes other inputs.")
    known = {name: found for name in model.domains if (found := known_appearance(model.domain(name)))}
    domain = model.domains[-1] if domain is None and (len(model.domains) <= 2 or not known) else domain
    if domain is not None and model.domain(domain) and domain not in known:
        remedy = "Run `profile` on its own images" if domain == SOURCE else "Fit it with `adapt`"
        raise InputError(
            f"Drift cannot be measured, because no summary is stored of the images of '{domain}'. {remedy}."
        )
    images = (
        load_inputs(model, data, labelled=False, seed=seed, split="test").shuffled("drift", seed).take_windows(MOST)
    )
    if len(images) < LEAST_IMAGES:
        raise InputError(f"{images.name} has {len(images)} images; drift needs at least {LEAST_IMAGES}.")

    values = traits_of(images, seed)
    distances = {name: appearance.distance(values) / DISTANCE for name, appearance in known.items()}
    # Among domains that all fit, the one that was asked about goes first, and the source last.
    nearest = min(distances, key=lambda name: (round(distances[name], 1), name != domain, name == SOURCE))
    domain = nearest if domain is None else domain
    model.check_base([domain])
    seen = all_outputs(model, domain, images, runtime, seed)
    sample = Sample.of(model.task, values, seen)
    scores = departure(model, model.domain(domain), sample)
    is_turned = False
    if "content" in scores and max(scores["frozen"], scores["appearance"]) <= 1:
        turned = Sample.of(model.task, values, _turned_over(model, domain, images, runtime, seed))
        score = upside_down(known[domain], sample, turned)
        is_turned = score > 1
        scores["content"] = max(scores["content"], score)
    cause = next((cause for cause in get_args(Cause) if scores.get(cause, 0) > 1), None)
    advice = _advice(cause, domain, nearest if distances[nearest] <= 1 else None, is_turned, "content" in scores)
    if model.domain(domain).appearance is None and model.task.label_free.decisions(seen) is not None:
        advice += f" '{domain}' has no record of its classes, so a new class mix may look like a new appearance."
    return Drift(cause is not None, cause, domain, nearest, scores, distances, len(images), advice)


def _turned_over(model: Adaptable, domain: str, images: Images, runtime: Runtime, seed: int) -> Outputs:
    """Return the outputs for the images rotated by 180°. Image statistics cannot show that they are upside down."""

    class Turning(Network):
        def summary(self, images: Tensor) -> Outputs:
            return super().summary(images.flip(2, 3))

    model = model.on(runtime.device)
    return summarise("Turning them over", Turning(model.view(domain), model, runtime), images, runtime.device, seed)


def _advice(cause: Cause | None, domain: str, fitting: str | None, is_turned: bool, saw_content: bool) -> str:
    if cause is None:
        return f"No drift: these images look like those of '{domain}'."
    if cause == "frozen":
        return "Most of these images are the same picture. Check the camera, and do not adapt to them."
    if cause == "class-mix":
        mixed = f"The images look like those of '{domain}', but the class mix has changed."
        if saw_content:
            return f"{mixed} No new adapter is needed."
        return f"{mixed} Look at some: '{domain}' has no record of its features, so new content would look the same."
    if is_turned:
        return f"The images are upside down: turned over, they fit '{domain}'. Check the camera."
    changed = f"The images no longer look like those of '{domain}'"
    if cause == "content":
        changed = (
            f"The light and sharpness match the images of '{domain}', but the network sees other things in the images"
        )
    elif fitting:
        return f"{changed}, but like those of '{fitting}'. Use that, once `compare` confirms it."
    start = "" if domain == SOURCE else ", with this adapter as --start"
    return f"{changed}. Check the camera. If the change is permanent, run `adapt` on these images{start}."
