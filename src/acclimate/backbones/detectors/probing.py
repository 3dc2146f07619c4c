"""Measuring a detector by running it."""

from typing import Any

import torch
from torch import Tensor, nn

from acclimate.backbones.backbone import Backbone
from acclimate.backbones.detectors.family import Family
from acclimate.backbones.layers import WEIGHTED, norm_layers, weighted_layers
from acclimate.backbones.outputs import tensors_in
from acclimate.backbones.probing import check_feature_layer, cost_of, with_features
from acclimate.backbones.views import FAILURES, hooked_view
from acclimate.support.errors import InputError, brief

SMALL = 128  # pixels a side. A pass at a publisher's 800 takes seconds, and shows no more.


@torch.no_grad()
def probe_detector(net: nn.Module, family: Family, example: Tensor, feature_layer: str | None, free: bool) -> Backbone:
    """Run a detector to find its cost and features: by default the input of its last normalisation layer.

    `free` says that it takes inputs of any size.
    """
    check_feature_layer(net, feature_layer)
    shape = (example.shape[1], *(min(side, SMALL) if free else side for side in example.shape[2:]))
    batch = torch.linspace(0, 99, 2 * torch.Size(shape).numel()).sin().abs().view(2, *shape).to(example)
    norms = dict(norm_layers(net))
    by_image: dict[str, bool] = {}  # in the order in which they run. A head that sees proposals has other rows.
    costs = []

    def note(path: str, layer: nn.Module, args: tuple[Any, ...], result: Any) -> None:
        outputs = next(iter(tensors_in(result).values()))
        by_image[path] = len(outputs) == len(batch)
        if isinstance(layer, WEIGHTED):
            costs.append(cost_of(layer, outputs))

    view = hooked_view(net, {*norms, *weighted_layers(net), *filter(None, [feature_layer])}, note)
    given = batch.clone()
    try:
        family.detect(view, given)
    except InputError:
        raise
    except (*FAILURES, KeyError, AttributeError) as error:
        raise InputError(f"The detector fails on an input of shape {tuple(batch.shape)}: {brief(error)}") from error
    if feature_layer is not None and not by_image.get(feature_layer):
        raise InputError(f"The layer '{feature_layer}' gives no features for each image. Name one that does.")
    usable = [path for path, whole in by_image.items() if whole]
    last = next(reversed([path for path in usable if path in norms] or usable), None)
    backbone = Backbone(
        output=None,
        activation=None,
        heads=(),
        batch_axes={path: None for path, whole in by_image.items() if not whole and path in norms},
        head=last,
        feature_layer=feature_layer,
        last_linear=None,
        width=family.width,
        maps=False,
        cost=sum(costs) * example[0].numel() / batch.numel(),
        edits_input=not torch.equal(given, batch),
        ends_in_head=False,  # so it stays in float32. In bf16, a corner near 1,000 has steps of four pixels.
        detector=family,
    )
    return with_features(net, backbone, batch, f"the input of {last}")
