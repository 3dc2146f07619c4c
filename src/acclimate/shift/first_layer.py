"""How well inputs fit what a network's first normalisation layer expects. Later ones also move with the content."""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor

from acclimate.backbones.moments import Moments, Recorder, measurable_layers
from acclimate.engine.runtime import Network, Runtime
from acclimate.model import Adaptable
from acclimate.shift.alignment import Reference, as_stored, mean_shift, under_mix
from acclimate.summaries.profile import Profile
from acclimate.support import SOURCE


class _MeasuredError(Exception):
    """Ends a pass early."""


def expectation(model: Adaptable) -> Reference:
    """Return the source's moments, from the profile or else the running statistics. Empty if there is neither."""
    if stored := model.domain(SOURCE).profile:
        profile = Profile.restored(stored)
        return under_mix(profile, profile.shares)
    # An untrained layer's running mean is still zero.
    return {path: layer for path, layer in as_stored(model.net).items() if layer.mean.any()}


def misfit_to(reference: Reference, model: Adaptable, runtime: Runtime) -> Callable[[Tensor], float]:
    """Return a function that gives a batch's shift at the first normalisation layer, in deviations.

    `model` is on the runtime's device.
    """

    def stop(moments: Moments) -> bool:
        raise _MeasuredError

    view = model.view(SOURCE)
    paths = [path for path in measurable_layers(view) if path in reference]
    recorders = {path: Recorder(view, path, model.backbone, then=stop) for path in paths}
    network = Network(view, model, runtime)

    @torch.no_grad()
    def misfit(images: Tensor) -> float:
        for recorder in recorders.values():
            recorder.clear()
        with contextlib.suppress(_MeasuredError):
            network.outputs(images)
        moments = {path: found for path, recorder in recorders.items() if (found := recorder.moments) is not None}
        return mean_shift(moments, reference)

    return misfit
