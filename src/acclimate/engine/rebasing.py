"""Giving an adapter the statistics of some images without changing what it computes.

Training on batch statistics, or estimating new ones, then moves a layer only by as much as the batches differ from
those images. With the images' mean m and variance s in place of the stored μ and v, these keep the layer's function:

    γ ← γ·√(s + ε) / √(v + ε)        β ← β + γ·(m − μ) / √(v + ε)
"""

import torch

from acclimate.adapters import Adapter
from acclimate.backbones.layers import AFFINE, STATISTICS, key
from acclimate.backbones.moments import Moments, Recorder, measurable_layers
from acclimate.data.images import Images
from acclimate.engine.inference import summarise
from acclimate.engine.runtime import Network, Runtime
from acclimate.engine.statistics import trainable
from acclimate.model import Adaptable, Domain
from acclimate.support import parallel

USUAL = 0.9  # a quantile of the images' spreads at a layer
OUTLYING = 100  # times that


def owns_batch_norms(model: Adaptable, adapter: Adapter) -> bool:
    """Whether the adapter has batch norms' statistics, and the scales and offsets of all those layers."""
    own = adapter.tensors()
    paths = [path for path, layer in model.net.named_modules() if trainable(layer) and key(path, "running_mean") in own]
    return bool(paths) and all(key(path, name) in own for path in paths for name in AFFINE)


@torch.no_grad()
def rebased(model: Adaptable, adapter: Adapter, images: Images, runtime: Runtime, seed: int) -> Adapter:
    """Return a copy with the statistics of `images` and the same function. Layers not fully owned are unchanged."""
    adapter = model.built(adapter)
    own = adapter.tensors()
    names = (*AFFINE, *STATISTICS)
    paths = [path for path in measurable_layers(model.net) if all(key(path, name) in own for name in names)]
    if not paths:
        return adapter
    view = Domain(adapter).view(model.net)
    recorders = {path: Recorder(view, path, model.backbone, len(images)) for path in paths}
    summarise("Measuring", Network(view, model, runtime), images, runtime.device, seed)
    for path, recorder in recorders.items():
        if (moments := recorder.moments) is None:
            continue
        scale, offset, mean, variance = (own[key(path, name)] for name in names)
        true_mean, true_variance = _without_outliers(moments).pooled()
        epsilon = getattr(view.get_submodule(path), "eps", 1e-5)
        slope = scale * (variance + epsilon).rsqrt()
        offset.add_(slope * (true_mean - mean))
        scale.copy_(slope * (true_variance + epsilon).sqrt())
        mean.copy_(true_mean)
        variance.copy_(true_variance)
    parallel.follow_leader(own.values())
    return adapter


def _without_outliers(moments: Moments) -> Moments:
    """Leave out the rare images whose activations explode, as they can in a MobileNet that is far from its source.

    One of them would set the variance, and so γ. Every batch without it would then be amplified as much.
    """
    spreads = moments.spreads(moments.means.median(0).values).mean(1)
    outlying = spreads > OUTLYING * spreads.quantile(USUAL)
    return Moments(*(part[~outlying] for part in moments))
