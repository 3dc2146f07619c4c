"""Giving an adapter the source's true statistics without changing what it computes.

A pretrained network's stored statistics are those of other, augmented images, so replacing them does harm even
without a shift. With the source's own mean m and variance s in place of μ and v, these keep the layer's function:

    γ ← γ·√(s + ε) / √(v + ε)        β ← β + γ·(m − μ) / √(v + ε)

New statistics then move a layer only by as much as the new images differ from the source's.
"""

import torch

from acclimate.adapters import Adapter
from acclimate.backbones.layers import AFFINE, STATISTICS, key
from acclimate.backbones.moments import Recorder, measurable_layers
from acclimate.data.images import Images
from acclimate.engine.inference import summarise
from acclimate.engine.runtime import Network, Runtime
from acclimate.model import Adaptable, Domain
from acclimate.support import parallel


@torch.no_grad()
def rebased(model: Adaptable, adapter: Adapter, source: Images, runtime: Runtime, seed: int) -> Adapter:
    """A copy. Layers of which the adapter lacks the scales or the statistics stay as they are."""
    adapter = model.built(adapter)
    own = adapter.tensors()
    names = (*AFFINE, *STATISTICS)
    paths = [path for path in measurable_layers(model.net) if all(key(path, name) in own for name in names)]
    if not paths:
        return adapter
    view = Domain(adapter).view(model.net)
    recorders = {path: Recorder(view, path, model.backbone) for path in paths}
    summarise("Statistics of the source", Network(view, model, runtime), source, runtime.device, seed)
    for path, recorder in recorders.items():
        if (moments := recorder.moments) is None:
            continue
        scale, offset, mean, variance = (own[key(path, name)] for name in names)
        true_mean, true_variance = moments.pooled()
        epsilon = getattr(view.get_submodule(path), "eps", 1e-5)
        slope = scale * (variance + epsilon).rsqrt()
        offset.add_(slope * (true_mean - mean))
        scale.copy_(slope * (true_variance + epsilon).sqrt())
        mean.copy_(true_mean)
        variance.copy_(true_variance)
    parallel.follow_leader(own.values())
    return adapter
