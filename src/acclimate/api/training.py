"""`train`: fit a network's shared weights, and optionally targets' adapters beside them."""

import copy
import glob
from collections.abc import Mapping
from typing import Any

from torch import nn

from acclimate.api.budget import hold_out, steps_for
from acclimate.api.scoring import evaluate
from acclimate.core import SOURCE
from acclimate.core.sites import key
from acclimate.data.images import CPU, Images
from acclimate.data.loading import load_images
from acclimate.engine.loop import fit, load_inputs
from acclimate.engine.runtime import Runtime
from acclimate.engine.settings import Settings
from acclimate.engine.statistics import owned_layers
from acclimate.errors import InputError
from acclimate.files import PathLike
from acclimate.model import Adaptable
from acclimate.objectives import Supervised
from acclimate.opening import create, preprocessing_of, resolve_net
from acclimate.seeds import seeded

STEPS = 2000
# A high rate with strong decay wipes the random start out of the filters, which leaves a backbone that
# normalisation alone can adapt much further, above all to noise.
FROM_SCRATCH = {"backbone_rate": 6e-3, "weight_decay": 0.2, "dropout": True}
UNNORMALISED = {"backbone_rate": 1e-3, "weight_decay": 0.05, "dropout": True}
FINE_TUNE = {"backbone_rate": 1e-3, "dropout": True}
HEAD_ONLY = {"backbone_rate": 2e-2, "statistics": "stored"}
# While the backbone still moves, an adapter that strays far from the source's tensors cannot keep up with it.
JOINT = {"adapter_rate": 0.02}
SMOOTHING = 0.1


def train(
    data: Any,
    net: str | Adaptable = "digit-32",
    *,
    targets: Mapping[str, Any] | None = None,
    head_only: bool = False,
    checkpoint: PathLike | None = None,
    **settings: Any,
) -> Adaptable:
    """Train a new model on labelled data.

    `net` is a net's name, trained from scratch with the data's classes, or a model or its file, of which a copy
    is fine-tuned. `head_only` trains just the last linear layer. `targets` maps domain names to labelled data:
    their adapters are trained in the same run, without any effect on the shared weights.
    """
    given = Settings.parse(settings, "Settings")
    net = resolve_net(net) if isinstance(net, str) else net
    Runtime.choose(given.device, given.precision)
    model, images = untrained(data, net, given.seed)
    recipe: dict[str, Any] = FINE_TUNE
    if isinstance(net, str):
        recipe = FROM_SCRATCH if owned_layers(model, SOURCE) else UNNORMALISED
    if head_only:
        if isinstance(net, str) or model._probe.head is None:
            raise InputError("Training only the head needs a trained model that ends in a linear layer.")
        recipe = HEAD_ONLY | {"layers": [key(glob.escape(model._probe.head), "*")]}

    images, held_out = hold_out(images, given.seed)
    for name in targets or {}:
        model.add(name)
    objectives = [Supervised(SOURCE, smoothing=SMOOTHING), *(Supervised(name) for name in targets or {})]
    settings = recipe | (JOINT if targets else {}) | {"steps": steps_for(images, STEPS)} | settings
    everything = {SOURCE: images, **(targets or {})}
    fit(model, everything, objectives, backbone="source", checkpoint=checkpoint, **settings)

    if held_out is not None:
        score = evaluate(model, held_out, seed=given.seed, device=given.device, precision=given.precision)
        model._training[SOURCE]["held_out"] = {"accuracy": score.accuracy, "images": score.images}
    return model


def untrained(data: Any, net: str | Adaptable, seed: int) -> tuple[Adaptable, Images]:
    """The model that training starts from, and the data as it takes them."""
    if isinstance(net, Adaptable):
        model = without_adapters(net)
        return model, load_inputs(model, data, labelled=True, seed=seed)
    if not isinstance(net, str):
        hint = " Wrap it first: Adaptable(net, example=batch)." if isinstance(net, nn.Module) else ""
        raise InputError(f"net must be a net's name or an Adaptable, not a {type(net).__name__}.{hint}")
    images = load_images(data, preprocessing_of(net), None, labelled=True, seed=seed)
    if len(images.classes) < 2:
        raise InputError(f"{images.name} has only the class '{images.classes[0]}'; training needs at least two.")
    with seeded(CPU, "weights", seed):
        return create(net, images.classes), images


def without_adapters(model: Adaptable) -> Adaptable:
    """An independent copy of the shared weights."""
    return copy.deepcopy(model, {id(model._adapters): {}, id(model._views): {}, id(model._training): {}})
