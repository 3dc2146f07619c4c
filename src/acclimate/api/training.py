"""`train`: fit a network's shared weights, and optionally targets' adapters beside them."""

import copy
import glob
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from acclimate.api import profiling
from acclimate.api.scoring import evaluate
from acclimate.api.untrained import DEFAULT_NET, heads_of, untrained
from acclimate.backbones.output_choice import undecided
from acclimate.data.images import Images
from acclimate.engine.inference import all_outputs
from acclimate.engine.inputs import load_inputs, load_under, signature_of
from acclimate.engine.loop import fit
from acclimate.engine.runtime import Runtime
from acclimate.engine.settings import Settings
from acclimate.engine.statistics import owned_layers
from acclimate.engine.units import standard_units
from acclimate.evaluation.misreadings import stop_if_misread
from acclimate.methods.defaults import GENTLE_RATE, hold_out, length_for
from acclimate.model import Adaptable
from acclimate.model.budget import LONG
from acclimate.model.description import Size
from acclimate.model.opening import load, names_model, with_output
from acclimate.objectives import Supervised
from acclimate.shift.enrichment import enriched
from acclimate.support import SOURCE
from acclimate.support.errors import InputError
from acclimate.support.files import PathLike
from acclimate.tasks import Task

STEPS = 2000
# A high rate with strong decay wipes the random start out of the filters, which leaves a backbone that
# normalisation alone can adapt much further, above all to noise.
FROM_SCRATCH = {"backbone_rate": 6e-3, "weight_decay": 0.2, "dropout": True}
UNNORMALISED = {"backbone_rate": 1e-3, "weight_decay": 0.05, "dropout": True}
FINE_TUNE = {"backbone_rate": 1e-3, "dropout": True}
FINE_TUNE_PRETRAINED = {"backbone_rate": GENTLE_RATE, "dropout": True, "calibration": 512}
NEW_DECODER = {"backbone_rate": 2e-3, "weight_decay": 0.01, "dropout": True}
HEAD_ONLY = {"backbone_rate": 2e-2, "steps": 1000}
# A pretrained network has features enough to hit smoothed labels exactly, through directions that mean nothing at
# another site. So its head gets this decay in place of smoothing.
PRETRAINED_HEAD_DECAY = 1.0
# While the backbone still moves, an adapter that strays far from the source's tensors cannot keep up with it.
JOINT = {"adapter_rate": 0.02}
SMOOTHING = 0.1


def train(
    data: Any,
    net: str | Adaptable = DEFAULT_NET,
    *,
    targets: Mapping[str, Any] | None = None,
    head_only: bool = False,
    enrich: bool = False,
    checkpoint: PathLike | None = None,
    task: str | Task | None = None,
    inputs: str | None = None,
    size: Size | None = None,
    **settings: Any,
) -> Adaptable:
    """Train a new model on labelled images.

    A hub's network gets a new head for the data's classes, as does any model with `head_only` if it lacks some of them.
    `task`, `inputs` and `size` go with a network's name, and are as for `load`.

    Args:
        data: The source's images with their labels.
        net: A built-in network's name, to train from scratch. Or a model or its name, of which a copy is fine-tuned.
        targets: Labelled data by domain name. Those adapters train in the same run, without changing the shared
            weights.
        head_only: Whether to train only the last linear layer.
        enrich: Whether to show the images through random cameras, with other blur, colour, tone and noise.
        checkpoint: A file from which an interrupted run continues.
        **settings: Training settings, such as `steps` and `seed`.

    Example:
        >>> model = acclimate.train("photos/lab", "timm:resnet18.a1_in1k", head_only=True)
    """
    given = Settings.parse(settings, "Settings")
    run = given.model_dump(include={"seed", "device", "precision"})
    if isinstance(net, str) and names_model(net):
        net = load(net, task=task, inputs=inputs, size=size)
    elif isinstance(net, Adaptable) and (task or inputs or size):
        raise InputError("A model has its task, inputs and size already. Give them to Adaptable or load.")
    runtime = Runtime.choose(given.device, given.precision)
    if head_only and (isinstance(net, str) or targets):
        raise InputError("Training only the head needs a trained model, and no targets.")
    if isinstance(net, Adaptable) and net.backbone.rivals:
        data = load_under(net, data, None, labelled=True, seed=given.seed)
        net = _with_fitting_output(net, data)
    model, images = untrained(data, net, given.seed, head_only, task, inputs, size)
    model.remember(images.readings)
    if isinstance(net, Adaptable):
        stop_if_misread(net, images, runtime)
    images, held_out = hold_out(images, given.seed)

    if enrich and not model.has_traits:
        raise InputError("Only images can be enriched with random cameras.")
    domains = {SOURCE: enriched(images) if enrich else images}
    for name, target in (targets or {}).items():
        model.check_free(name)
        domains[name] = load_inputs(model, target, labelled=True, seed=given.seed)
    with standard_units(model, domains) as domains:
        if head_only:
            _fit_head(model, domains[SOURCE], HEAD_ONLY | settings)
        else:
            if isinstance(net, Adaptable) and net.origin.generic and not _has_new_decoder(net):
                # The gradients from an untrained head would undo the pretraining.
                _fit_head(model, domains[SOURCE], HEAD_ONLY | run)
            for name in targets or {}:
                model.add(name)
            augment = model.inputs.perturb if model.pretrained or model.task.defaults.augment_source else None
            objectives = [Supervised(SOURCE, smoothing=SMOOTHING, augment=augment)]
            objectives += [Supervised(name) for name in targets or {}]
            settings = _default_settings(net, model, images) | (JOINT if targets else {}) | settings
            fit(model, domains, objectives, backbone="source", checkpoint=checkpoint, **settings)

    if enrich:
        model.update(SOURCE, signature=signature_of(model, images))  # routing must know the source as it really is
    if len(images) >= profiling.MIN_IMAGES:
        profiling.profile(model, images, **run)
    if held_out is not None:
        score = evaluate(model, held_out, **run)
        scored = {"accuracy": score.accuracy, "images": score.images, "metrics": score.metrics}
        model.update(SOURCE, training={**model.domain(SOURCE).training, "held_out": scored})
    return model


def _with_fitting_output(net: Adaptable, images: Images) -> Adaptable:
    """Return the model with the output selected that has one value for each of the data's classes."""
    key = next((key for key, width in net.backbone.rivals.items() if width == len(images.classes)), None)
    if key is None:
        raise undecided(net.backbone.rivals)
    return with_output(net, key, "the only one as wide as the training data's classes")


def _default_settings(net: str | Adaptable, model: Adaptable, images: Images) -> dict[str, Any]:
    """Return the default training settings. New layers get the long schedule, however costly the network is."""
    new_layers = {**length_for(model, images, STEPS, LONG), **model.task.defaults.from_scratch}
    if isinstance(net, str):
        return (FROM_SCRATCH if owned_layers(model, SOURCE) else UNNORMALISED) | new_layers
    if _has_new_decoder(net):
        return NEW_DECODER | new_layers
    return {**(FINE_TUNE_PRETRAINED if model.pretrained else FINE_TUNE), **length_for(model, images, STEPS)}


def _has_new_decoder(net: Adaptable) -> bool:
    return net.origin.headless and net.backbone.maps


def _fit_head(model: Adaptable, images: Images, settings: Mapping[str, Any]) -> None:
    """Train only the head. A single linear head trains on cached features, so each image passes only once."""
    given = Settings.parse(settings, "Settings")
    runtime = Runtime.choose(given.device, given.precision)
    heads = heads_of(model)
    head = model.net.get_submodule(heads[0])
    if len(heads) > 1 or not isinstance(head, nn.Linear):
        # Twin or convolutional heads do not read one row of features, so they train inside the network.
        layers = [f"{glob.escape(path)}.*" for path in heads]
        settings = {**settings, **length_for(model, images, given.steps), "layers": layers, "statistics": "stored"}
        for path in heads:
            model.net.get_submodule(path).requires_grad_()
        fit(model, {SOURCE: images}, [Supervised(SOURCE, smoothing=SMOOTHING)], backbone="source", **settings)
        return
    used = images.shuffled(given.seed)[: max(1, given.steps) * given.batch_size]
    by_head = copy.copy(model)
    by_head.backbone = replace(model.backbone, feature_layer=None)
    features = all_outputs(by_head, SOURCE, used, runtime, given.seed, batch_size=32).features
    alone = Adaptable(head.requires_grad_(), example=features, task=model.task)
    data = used.with_pixels(features)
    decay = PRETRAINED_HEAD_DECAY if model.pretrained and images.by_class else 0.0
    objectives = [Supervised(SOURCE, smoothing=0.0 if decay else SMOOTHING)]
    settings = {"weight_decay": decay, **settings}
    fit(alone, {SOURCE: data}, objectives, backbone="source", **settings)
    training = {**alone.domain(SOURCE).training, "method": "head only"}
    model.update(SOURCE, training=training, signature=signature_of(model, images))
