"""Moving each layer's statistics by as much as a site's moments differ from the source's.

AdaBN takes any change in the moments for a change in appearance, and so also "corrects" a change in class mix. Here the
site's mean μt and variance vt are compared with the μs and vs that the source would have under the site's mix:

    r = (vt + ε) / (vs + ε)        mean ← μt − (μs − mean)·√r        variance ← (variance + ε)·r − ε

With no shift, that leaves the stored statistics as they are, whatever the mix.
"""

import math
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from acclimate.adapters import Adapter
from acclimate.backbones.layers import AFFINE, STATISTICS, has_statistics, is_frozen, key, own_tensors
from acclimate.backbones.moments import Moments, Recorder, measurable_layers
from acclimate.backbones.outputs import Outputs, check_outputs
from acclimate.data.images import Images
from acclimate.engine.inference import summarise
from acclimate.engine.runtime import Network, Runtime
from acclimate.model import Adaptable, Domain
from acclimate.summaries.profile import Profile
from acclimate.support import parallel

EPSILON = 1e-5
BATCH_VALUES = 64 * 3 * 224 * 224
MAX_SCALE = 3.0  # of a layer without statistics, where a channel may be all but constant


class Expected(NamedTuple):
    """A layer's moments in the source, and the variance of that estimate of the mean."""

    mean: Tensor
    variance: Tensor
    error: Tensor
    images: float


class Pass(NamedTuple):
    adapter: Adapter
    outputs: Outputs
    moments: dict[str, Moments]


Reference = Mapping[str, Expected]


def under_mix(profile: Profile, shares: Tensor) -> Reference:
    images = 1 / float((shares.square() / profile.counts).sum())  # the effective number
    return {
        path: Expected(*layer.mixed(shares), layer.scatter / images, images) for path, layer in profile.layers.items()
    }


def as_stored(net: nn.Module) -> Reference:
    """Return the running statistics as a reference, for want of a profile. Frozen layers are left out."""
    tracking = [(path, layer) for path, layer in net.named_modules() if has_statistics(layer) and not is_frozen(layer)]
    stored = {path: own_tensors(layer) for path, layer in tracking}
    return {
        path: Expected(tensors["running_mean"].float(), tensors["running_var"].float(), torch.zeros(()), torch.inf)
        for path, tensors in stored.items()
    }


def shift_of(moments: Moments, expected: Expected) -> tuple[Tensor, Tensor, float]:
    """The site's mean and variance, and how far they lie from the source's, in deviations.

    Both differences are shrunk by the share of their size that sampling explains (James and Stein 1961), so a few
    images of an unshifted site change next to nothing.
    """
    device = moments.means.device
    expected = Expected(
        expected.mean.to(device), expected.variance.to(device), expected.error.to(device), expected.images
    )
    mean, variance = moments.pooled()
    count = len(moments.means)
    unit = expected.variance + EPSILON
    offset = mean - expected.mean
    ratio = ((variance + EPSILON) / unit).log()
    offset_noise = (moments.means.var(0, correction=0) / count + expected.error) / unit
    ratio_noise = (moments.spreads(mean) / (variance + EPSILON)).var(0, correction=0) * (
        1 / count + 1 / expected.images
    )
    offset = offset * (1 - offset_noise.sum() / (offset.square() / unit).sum().clamp(min=1e-12)).clamp(min=0)
    ratio = ratio * (1 - ratio_noise.sum() / ratio.square().sum().clamp(min=1e-12)).clamp(min=0)
    size = (offset.square() / unit + ratio.square() / 4).mean().sqrt()
    return expected.mean + offset, unit * ratio.exp() - EPSILON, float(size)


def mean_shift(moments: Mapping[str, Moments], reference: Reference) -> float:
    """The root mean square over layers of `shift_of`'s size."""
    squares = [shift_of(moments[path], expected)[2] ** 2 for path, expected in reference.items() if path in moments]
    return (sum(squares) / max(1, len(squares))) ** 0.5


def adjustable_layers(model: Adaptable, adapter: Adapter) -> list[str]:
    own = adapter.tensors().keys()
    return [
        path
        for path in measurable_layers(model.net)
        if any(own >= {key(path, name) for name in pair} for pair in (STATISTICS, AFFINE))
    ]


@torch.no_grad()
def align(
    model: Adaptable, start: Adapter, images: Images, reference: Reference, layers: Collection[str], runtime: Runtime
) -> Pass:
    """Return a copy of `start` with `layers` aligned to `reference` in order, in one pass, with outputs and moments."""
    adapter = model.built(start)
    view = Domain(adapter).view(model.net)
    own = adapter.tensors()

    def mover(path: str) -> Callable[[Moments], bool] | None:
        if path not in layers or path not in reference:
            return None
        layer = view.get_submodule(path)
        before = {name: tensor.detach().clone() for name, tensor in own_tensors(layer).items()}
        return partial(_move, layer, before, reference[path], key(path, "running_mean") in own)

    paths = measurable_layers(view)
    recorders = {path: Recorder(view, path, model.backbone, len(images), mover(path)) for path in paths}
    # As many as fit, since a layer is set from the images seen so far before the next layer sees them.
    batch_size = max(16, min(512, BATCH_VALUES // math.prod(model.inputs.shape)))
    outputs = summarise("Measuring", Network(view, model, runtime), images, runtime.device, batch_size=batch_size)
    in_order = sorted(recorders.items(), key=lambda entry: entry[1].first_run)
    moments = {path: found for path, recorder in in_order if (found := recorder.moments) is not None}
    for recorder in recorders.values():
        recorder.clear()  # a recorder and its layer refer to each other, so they outlive this call
    # All processes must come to the same choices.
    parallel.follow_leader([*outputs, *own.values(), *(part for found in moments.values() for part in found)])
    check_outputs(outputs.logits, ["the site"])
    return Pass(adapter, outputs, moments)


def _move(
    layer: nn.Module, before: Mapping[str, Tensor], expected: Expected, owns_statistics: bool, moments: Moments
) -> bool:
    live = own_tensors(layer)
    if not has_statistics(layer) and not torch.equal(live["weight"], before["weight"]):
        return False  # later outputs have been moved already, so the first batch decides
    mean, variance, _ = shift_of(moments, expected)
    source_mean = expected.mean.to(mean)
    scale = ((variance + EPSILON) / (expected.variance.to(mean) + EPSILON)).sqrt()
    if not has_statistics(layer):
        scale = scale.clamp(1 / MAX_SCALE, MAX_SCALE)
        live["weight"].copy_(before["weight"] / scale)
        live["bias"].copy_((before["bias"] - mean) / scale + source_mean)
        return True
    eps = getattr(layer, "eps", EPSILON)
    new_mean = mean - (source_mean - before["running_mean"]) * scale
    deviation = (before["running_var"] + eps).sqrt() * scale
    if owns_statistics:
        live["running_mean"].copy_(new_mean)
        live["running_var"].copy_((deviation.square() - eps).clamp(min=0))
    else:
        live["weight"].copy_(before["weight"] / scale)
        live["bias"].copy_(before["bias"] + before["weight"] * (before["running_mean"] - new_mean) / deviation)
    return False
