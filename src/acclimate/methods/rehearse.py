"""Rehearsal: fit a model of the site's camera, and train on the labelled source as that camera would show it."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from acclimate.adapters import Adapter, Filter
from acclimate.data.images import CPU, Images
from acclimate.data.noise import Effect
from acclimate.engine.inputs import signature_of
from acclimate.engine.rebasing import rebased
from acclimate.engine.statistics import calibrate, owned_layers, trainable
from acclimate.evaluation.rehearsal import Rehearsal, in_a_sentence
from acclimate.methods.base import Method
from acclimate.methods.denoise import restore
from acclimate.methods.site import Fitted, Site
from acclimate.model import Domain
from acclimate.objectives import Supervised
from acclimate.shift.camera import Camera
from acclimate.shift.camera_fit import fit_camera
from acclimate.shift.camera_scale import estimate_zoom, zoomed
from acclimate.shift.camera_words import differences
from acclimate.support.errors import InputError
from acclimate.support.seeds import derive

# Each pair is for a cheap and for a costly network.
EPOCHS = 4, 2  # counted in the site's images, so that the cost stays in proportion to predicting them
LEAST_STEPS = 150, 20
MOST_STEPS = 1000, 300
BATCH = 32, 16
STATISTICS = 512, 96  # images
RESAMPLED = 4096  # images, at least, that are drawn under the mix
SHOWN = 6
CAUTION = "This method does harm where a class that the site lacks looks like a change of camera."
RESIZE = (
    "Things look about {:.1f} times as large at the site as in the source. An adapter makes up for only a part of "
    "that: crop or resize the site's images to the source's scale."
)


@dataclass(frozen=True, kw_only=True)
class CameraTransform(Effect):
    """Applies a fitted camera and zoom."""

    camera: Camera
    zoom: float

    def apply(self, images: Tensor, generator: torch.Generator | None) -> Tensor:
        camera = self.camera if images.is_cpu else copy.deepcopy(self.camera).to(images.device)
        return camera(zoomed(images, self.zoom, generator), generator)


@dataclass(frozen=True)
class Simulation:
    source: Images  # as the site's camera would show them
    camera_transform: CameraTransform
    resampled: Images  # the plain source, drawn under the mix of classes to train on
    rehearsal: Rehearsal


def can_rehearse(site: Site) -> bool:
    return site.model.has_traits and site.source is not None and len(site.source.labelled()) > 1


def simulate(site: Site) -> Simulation:
    """Fit a camera to the site, and return the source as it would show it. Runs no network and reads no site label."""
    if site.source is None or not can_rehearse(site):
        raise InputError("rehearse needs a network that takes images, and at least two labelled ones as --source.")
    source = site.source.labelled()
    seed = site.given.seed
    zoom = estimate_zoom(source, site.images, seed) if site.model.inputs.kind == "photos" else 1.0
    # A label such as a count does not survive a crop.
    fit = fit_camera(source, site.images, seed, zoom, may_zoom=site.model.task.defaults.augment or source.by_class)
    camera_transform = CameraTransform("camera", 0.0, camera=fit.camera, zoom=fit.enlargement)
    simulated = replace(source, noise=replace(camera_transform, earlier=source.noise))
    if fit.enlargement != 1 and not source.by_class:
        simulated = simulated.without_labels()  # a zoom moves the objects away from their labels

    words = differences(fit)
    explained = max(0.0, 1 - fit.after / fit.before) if fit.before else 0.0
    resampled = _resample(source, fit.mix, seed)
    sides = {"Source": resampled, "Simulated": replace(resampled, noise=simulated.noise), "Site": site.images}
    shown = {name: next(images.shuffled("shown", seed)[:SHOWN].batches(SHOWN, CPU)) for name, images in sides.items()}
    return Simulation(
        simulated,
        camera_transform,
        resampled,
        Rehearsal(words, in_a_sentence(words), fit.before, explained, fit.zoom, shown),
    )


def train_on(site: Site, simulation: Simulation) -> Fitted:
    model = site.model
    source = simulation.resampled
    settings = _length(site) | dict(site.settings)
    seed = site.given.seed
    count = settings.get("calibration", model.budget.images(*STATISTICS))
    clean = source.shuffled("statistics", seed).take_windows(count)
    simulated = replace(clean, noise=simulation.source.noise)
    estimates = bool(count) and site.given.statistics == "batch"

    def estimate(frozen_too: bool) -> None:
        size = settings["batch_size"]
        calibrate(model, site.name, simulated, site.runtime, size, prior=site.given.prior, frozen_too=frozen_too)

    start = site.adapter if site.start is None else site.start
    if estimates and site.start is None:
        start = rebased(model, start, clean, site.runtime, seed)
    if isinstance(start, Filter):
        start = _undoing(site, start, simulation)
    model.put(site.name, Domain(model.built(start)))
    if estimates and not all(trainable(model.net.get_submodule(path)) for path in owned_layers(model, site.name)):
        estimate(frozen_too=True)  # now, as training will leave those layers' statistics alone

    def through_camera(images: Tensor) -> Tensor:
        return simulation.camera_transform(model.inputs.perturb(images) if model.task.defaults.augment else images)

    start = model.adapter(site.name)
    objectives = [Supervised(site.name, augment=through_camera)] if [*start.parameters()] else []
    fitted = replace(site, backbone="frozen").fit(start, objectives, settings | {"calibration": 0}, source)
    if estimates:
        estimate(frozen_too=False)
    # `fit` recorded the source images as the domain's, so record the site's instead.
    used = fitted.domain.training["settings"] | {"calibration": count}
    training = {"backbone": "frozen", "images": len(site.images), "settings": used}
    domain = Domain(fitted.domain.adapter, training, signature_of(model, site.images))
    return Fitted(domain, fitted.history, rehearsal=simulation.rehearsal)


def _undoing(site: Site, start: Adapter, simulation: Simulation) -> Adapter:
    """Return `start` with its filter fitted to undo the camera. A zoom is left out, since it moves the pixels."""
    camera = replace(simulation.camera_transform, zoom=1.0)
    fitted = restore(replace(site, checkpoint=None), start, simulation.resampled, lambda images: (camera(images), 1.0))
    assert fitted.domain.adapter is not None
    return fitted.domain.adapter


def rehearse(site: Site) -> Fitted:
    simulation = simulate(site)
    zoom = simulation.rehearsal.zoom
    return replace(train_on(site, simulation), notes=(RESIZE.format(zoom),) if zoom != 1 else ())


def _resample(source: Images, mix: Tensor, seed: int) -> Images:
    """Resample the source: half by the site's fitted class mix, which is a rough estimate, and half evenly."""
    if len(mix) == 1:
        return source
    groups = source.labels.unique(return_inverse=True)[1]
    weights = (mix + 1 / len(mix)) / groups.bincount()
    generator = torch.Generator().manual_seed(derive("lessons", seed))
    return source[torch.multinomial(weights[groups], max(len(source), RESAMPLED), True, generator=generator)]


def _length(site: Site) -> dict[str, Any]:
    budget = site.model.budget
    own = site.model.task.defaults.length
    size = (own and own.batch_size) or budget.images(*BATCH)
    steps = math.ceil(budget.images(*EPOCHS) * len(site.images) / size)
    return {"steps": min(budget.images(*MOST_STEPS), max(budget.images(*LEAST_STEPS), steps)), "batch_size": size}


REHEARSE = Method(rehearse, source="required", trains_backbone=False, caution=CAUTION)
