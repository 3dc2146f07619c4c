"""`train`: fit a network's shared weights, and optionally targets' adapters beside them."""

import contextlib
import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from acclimate import progress
from acclimate.api.budget import GENTLE_RATE, hold_out, length_for
from acclimate.api.scoring import evaluate
from acclimate.core import SOURCE
from acclimate.data.images import CPU, Images
from acclimate.data.labels import encode, lookalikes, numerals
from acclimate.data.loading import load_images
from acclimate.engine.inference import collect, outputs
from acclimate.engine.loop import fit, load_inputs, sign
from acclimate.engine.runtime import Runtime
from acclimate.engine.settings import Settings
from acclimate.engine.statistics import owned_layers
from acclimate.errors import InputError, listing
from acclimate.files import PathLike
from acclimate.model import Adaptable
from acclimate.nets.weights import replace_head
from acclimate.objectives import Supervised
from acclimate.objectives.augment import augment, is_photo
from acclimate.opening import create, preprocessing_of, resolve_net
from acclimate.seeds import seeded

STEPS = 2000
# A high rate with strong decay wipes the random start out of the filters, which leaves a backbone that
# normalisation alone can adapt much further, above all to noise.
FROM_SCRATCH = {"backbone_rate": 6e-3, "weight_decay": 0.2, "dropout": True}
UNNORMALISED = {"backbone_rate": 1e-3, "weight_decay": 0.05, "dropout": True}
FINE_TUNE = {"backbone_rate": 1e-3, "dropout": True}
FINE_TUNE_PHOTOS = {"backbone_rate": GENTLE_RATE, "dropout": True, "calibration": 512}
HEAD_ONLY = {"backbone_rate": 2e-2, "steps": 1000}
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

    `net` is a net's name, trained from scratch with the data's classes, or a model or its name, of which a copy is
    fine-tuned. `head_only` trains just the last linear layer. A hub's network gets a new head for the data's
    classes, as does any model with `head_only` if it lacks some of them. `targets` maps domain names to labelled
    data: their adapters are trained in the same run, without any effect on the shared weights.
    """
    given = Settings.parse(settings, "Settings")
    net = resolve_net(net) if isinstance(net, str) else net
    Runtime.choose(given.device, given.precision)
    if head_only and (isinstance(net, str) or targets):
        raise InputError("Training only the head needs a trained model, and no targets.")
    model, images = untrained(data, net, given.seed, new_classes=head_only)
    images, held_out = hold_out(images, given.seed)

    if head_only:
        _fit_head(model, images, HEAD_ONLY | settings)
    else:
        photos = is_photo(images.pixels)
        recipe: dict[str, Any] = FINE_TUNE_PHOTOS if photos else FINE_TUNE
        if isinstance(net, str):
            recipe = FROM_SCRATCH if owned_layers(model, SOURCE) else UNNORMALISED
        elif net._generic:
            # The gradients from an untrained head would undo the pretraining.
            _fit_head(model, images, HEAD_ONLY | given.model_dump(include={"seed", "device", "precision"}))
        for name in targets or {}:
            model.add(name)
        objectives = [Supervised(SOURCE, smoothing=SMOOTHING, augment=augment if photos else None)]
        objectives += [Supervised(name) for name in targets or {}]
        settings = recipe | (JOINT if targets else {}) | length_for(images, STEPS) | settings
        fit(
            model, {SOURCE: images, **(targets or {})}, objectives, backbone="source", checkpoint=checkpoint, **settings
        )

    if held_out is not None:
        score = evaluate(model, held_out, seed=given.seed, device=given.device, precision=given.precision)
        model._training[SOURCE]["held_out"] = {"accuracy": score.accuracy, "images": score.images}
    return model


def _fit_head(model: Adaptable, images: Images, settings: Mapping[str, Any]) -> None:
    """The rest of the network is fixed, so each image passes through it once."""
    given = Settings.parse(settings, "Settings")
    runtime, head = Runtime.choose(given.device, given.precision), model.net.get_submodule(_head_of(model))
    used = images.shuffled(given.seed)[: max(1, given.steps) * given.batch_size]
    batches = outputs(model, SOURCE, used, runtime, 32, given.seed, False)
    (features,) = collect(([batch.features] for batch in batches), len(used))
    alone = Adaptable(head.requires_grad_(), example=features, classes=numerals(len(model.classes)))
    objectives = [Supervised(SOURCE, smoothing=SMOOTHING)]
    fit(alone, {SOURCE: (features, used.labels)}, objectives, backbone="source", **{**settings, "precision": "fp32"})
    model._training[SOURCE] = alone._training[SOURCE] | {"method": "head only"}
    sign(model, SOURCE, images)


def _head_of(model: Adaptable) -> str:
    path = model._probe.head
    head = None if path is None else model.net.get_submodule(path)
    if not path or not isinstance(head, nn.Linear) or head.weight.shape != (len(model.classes), model._probe.features):
        raise InputError("Fitting a head needs a network that ends in one linear layer.")
    return path


def _for_classes(original: Adaptable, data: Any, seed: int, new_classes: bool) -> tuple[Adaptable, Images]:
    """A copy of the model with the data's classes, where its own are unknown or may go."""
    model = without_adapters(original)
    nameless = model.classes == numerals(len(model.classes)) and not original._training.get(SOURCE)
    if not (model._generic or new_classes or nameless):
        return model, load_inputs(model, data, labelled=True, seed=seed)
    images = load_images(data, model.preprocessing, None, labelled=True, seed=seed)
    if not model._generic:
        with contextlib.suppress(InputError):
            if isinstance(data, Images) or all(name.isdecimal() for name in images.classes):
                return model, load_inputs(model, data, labelled=True, seed=seed)
            labels = encode(images.classes, model.classes, images.name)[images.labels]
            return model, replace(images, labels=labels, classes=model.classes)
    _check_classes(images)
    # Outputs without names are taken to follow the sorted class folders, as torchvision's loader has them.
    if model._generic or not nameless or len(images.classes) != len(model.classes):
        replace_head(model.net, _head_of(model), len(images.classes))
    model.classes, model._generic = images.classes, False
    model._probe = replace(model._probe, classes=len(images.classes))
    return model, images


def _check_classes(images: Images) -> None:
    if len(images.classes) < 2:
        raise InputError(f"{images.name} has only the class '{images.classes[0]}'; training needs at least two.")
    for names in lookalikes(images.classes):
        progress.console.print(f"Note: {listing(map(repr, names))} are separate classes. If they are one, rename them.")


def untrained(data: Any, net: str | Adaptable, seed: int, new_classes: bool = False) -> tuple[Adaptable, Images]:
    """The model that training starts from, and the data as it takes them."""
    if isinstance(net, Adaptable):
        return _for_classes(net, data, seed, new_classes)
    if not isinstance(net, str):
        hint = " Wrap it first: Adaptable(net, example=batch)." if isinstance(net, nn.Module) else ""
        raise InputError(f"net must be a net's name or an Adaptable, not a {type(net).__name__}.{hint}")
    images = load_images(data, preprocessing_of(net), None, labelled=True, seed=seed)
    _check_classes(images)
    with seeded(CPU, "weights", seed):
        return create(net, images.classes), images


def without_adapters(model: Adaptable) -> Adaptable:
    """An independent copy of the shared weights."""
    return copy.deepcopy(model, {id(table): {} for table in (model._adapters, model._training, model._signatures)})
