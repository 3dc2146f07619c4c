"""`train`: fit a network's shared weights, and optionally targets' adapters beside them."""

import copy
import glob
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

import torch
from torch import nn

from acclimate.api import profiling
from acclimate.api.scoring import evaluate
from acclimate.backbones import builtin
from acclimate.backbones.weights import replace_head
from acclimate.data.images import CPU, Images
from acclimate.data.labels import UnknownClassError, encode, lookalikes, numerals
from acclimate.data.loading import load_images
from acclimate.data.scene_loading import load_scenes
from acclimate.data.scenes import Scenes
from acclimate.data.targets import AsGiven
from acclimate.engine.inference import collect, outputs
from acclimate.engine.inputs import load_inputs, load_under, signature_of
from acclimate.engine.loop import fit
from acclimate.engine.runtime import Runtime
from acclimate.engine.settings import Settings
from acclimate.engine.statistics import owned_layers
from acclimate.methods.budget import GENTLE_RATE, hold_out, length_for
from acclimate.model import Adaptable
from acclimate.model.opening import create, load, names_model, preprocessing_of, task_named
from acclimate.objectives import Supervised
from acclimate.support import SOURCE, progress
from acclimate.support.errors import InputError, listing
from acclimate.support.files import PathLike
from acclimate.support.seeds import seeded
from acclimate.tasks import Task

DEFAULT_NET = "digit-32"
STEPS, SEGMENTER_STEPS = 2000, 600
# A high rate with strong decay wipes the random start out of the filters, which leaves a backbone that
# normalisation alone can adapt much further, above all to noise.
FROM_SCRATCH = {"backbone_rate": 6e-3, "weight_decay": 0.2, "dropout": True}
UNNORMALISED = {"backbone_rate": 1e-3, "weight_decay": 0.05, "dropout": True}
FINE_TUNE = {"backbone_rate": 1e-3, "dropout": True}
FINE_TUNE_LARGE = {"backbone_rate": GENTLE_RATE, "dropout": True, "calibration": 512}
NEW_DECODER = {"backbone_rate": 2e-3, "weight_decay": 0.01, "dropout": True}
HEAD_ONLY = {"backbone_rate": 2e-2, "steps": 1000}
# A photo network has features enough to hit smoothed labels exactly, through directions that mean nothing at another
# site. From Office-31's amazon to dslr, decay in place of smoothing gained 18 points on each of two ResNets, and
# held-out amazon lost none. On the few features of a small network it costs two.
PHOTO_HEAD_DECAY = 1.0
# While the backbone still moves, an adapter that strays far from the source's tensors cannot keep up with it.
JOINT = {"adapter_rate": 0.02}
SMOOTHING = 0.1


def train(
    data: Any,
    net: str | Adaptable = DEFAULT_NET,
    *,
    targets: Mapping[str, Any] | None = None,
    head_only: bool = False,
    checkpoint: PathLike | None = None,
    task: str | Task | None = None,
    inputs: str | None = None,
    **settings: Any,
) -> Adaptable:
    """Train a new model on labelled data.

    `net` is a net's name, trained from scratch with the data's classes, or a model or its name, of which a copy is
    fine-tuned. `head_only` trains just the last linear layer. A hub's network gets a new head for the data's
    classes, as does any model with `head_only` if it lacks some of them. `targets` maps domain names to labelled
    data: their adapters are trained in the same run, without any effect on the shared weights. `task` and
    `inputs` go with a net's name, and are as for `Adaptable`.
    """
    given = Settings.parse(settings, "Settings")
    if isinstance(net, str) and names_model(net):
        net = load(net, task=task, inputs=inputs)
    elif isinstance(net, Adaptable) and (task or inputs):
        raise InputError("A model has its task and inputs already. Give them to Adaptable or load.")
    Runtime.choose(given.device, given.precision)
    if head_only and (isinstance(net, str) or targets):
        raise InputError("Training only the head needs a trained model, and no targets.")
    model, images = untrained(data, net, given.seed, head_only, task, inputs)
    images, held_out = hold_out(images, given.seed)

    if head_only:
        _fit_head(model, images, HEAD_ONLY | settings)
    else:
        large = model.inputs.large
        recipe: dict[str, Any] = FINE_TUNE_LARGE if large else FINE_TUNE
        if isinstance(net, str):
            recipe = FROM_SCRATCH if owned_layers(model, SOURCE) else UNNORMALISED
        elif net.origin.headless and model.task.spatial:
            recipe = NEW_DECODER
        elif net.origin.generic:
            # The gradients from an untrained head would undo the pretraining.
            _fit_head(model, images, HEAD_ONLY | given.model_dump(include={"seed", "device", "precision"}))
        for name in targets or {}:
            model.add(name)
        objectives = [Supervised(SOURCE, smoothing=SMOOTHING, augment=model.inputs.perturb if large else None)]
        objectives += [Supervised(name) for name in targets or {}]
        length = length_for(model, images, STEPS)
        if model.task.spatial and recipe in (FROM_SCRATCH, NEW_DECODER):
            length |= {"steps": SEGMENTER_STEPS, "calibration": 512}
        settings = recipe | (JOINT if targets else {}) | length | settings
        fit(
            model, {SOURCE: images, **(targets or {})}, objectives, backbone="source", checkpoint=checkpoint, **settings
        )

    if len(images) >= profiling.MIN_IMAGES:
        profiling.profile(model, images, seed=given.seed, device=given.device, precision=given.precision)
    if held_out is not None:
        score = evaluate(model, held_out, seed=given.seed, device=given.device, precision=given.precision)
        scored = {"accuracy": score.accuracy, "images": score.images, "metrics": score.metrics}
        model.update(SOURCE, training={**model.domain(SOURCE).training, "held_out": scored})
    return model


def _fit_head(model: Adaptable, images: Images, settings: Mapping[str, Any]) -> None:
    """The rest of the network is fixed, so each image passes through it once."""
    given = Settings.parse(settings, "Settings")
    runtime, heads = Runtime.choose(given.device, given.precision), _heads_of(model)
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
    by_head.probe = replace(model.probe, feature_layer=None)
    batches = outputs(by_head, SOURCE, used, runtime, 32, given.seed, False)
    (features,) = collect(([batch.features] for batch in batches), len(used))
    alone = Adaptable(head.requires_grad_(), example=features, task=model.task)
    rows = torch.arange(len(used))
    data = replace(used, pixels=features, rows=rows, names=used.items, noise=None)
    decay = PHOTO_HEAD_DECAY if model.inputs.large and model.task.one_class else 0.0
    objectives = [Supervised(SOURCE, smoothing=0.0 if decay else SMOOTHING)]
    settings = {"weight_decay": decay, **settings, "precision": "fp32"}
    fit(alone, {SOURCE: data}, objectives, backbone="source", **settings)
    training = {**alone.domain(SOURCE).training, "method": "head only"}
    model.update(SOURCE, training=training, signature=signature_of(model, images))


def _heads_of(model: Adaptable) -> tuple[str, ...]:
    heads = model.probe.heads
    if (
        not heads
        or not heads[0]
        or len(cast(nn.Linear, model.net.get_submodule(heads[0])).weight) != model.probe.outputs
    ):
        raise InputError("Fitting a head needs a network that ends in a linear or convolutional layer. Add one.")
    return heads


def _for_classes(original: Adaptable, data: Any, seed: int, new_classes: bool) -> tuple[Adaptable, Images]:
    """A copy of the model with the data's classes, where its own are unknown or may go."""
    model, generic = original.bare(), original.origin.generic
    nameless = model.classes == numerals(len(model.classes)) and not original.domain(SOURCE).training
    if not (generic or new_classes or nameless) or (isinstance(model.task.coding, AsGiven) and not model.task.spatial):
        return model, load_inputs(model, data, labelled=True, seed=seed)
    images = load_under(model, data, None, labelled=True, seed=seed)
    if not generic and (matched := _under_own_classes(model, data, images, seed)) is not None:
        return model, matched
    _check_classes(model.task, images)
    # Outputs without names are taken to follow the sorted class folders, as torchvision's loader has them.
    if generic or not nameless or len(images.classes) != len(model.classes):
        count = model.task.outputs_for(images.classes)
        for path in _heads_of(model):
            replace_head(model.net, path, count)
        model.probe = replace(model.probe, outputs=count)
    model.classes, model.origin = images.classes, replace(model.origin, generic=False, headless=False)
    return model, images


def _under_own_classes(model: Adaptable, data: Any, images: Images, seed: int) -> Images | None:
    """The images with the model's own classes, unless they have others."""
    numbered = all(name.isdecimal() for name in images.classes)
    if not model.task.categorical and numbered and len(images.classes) != len(model.classes):
        return None
    try:
        if isinstance(data, Images) or numbered or model.task.spatial:
            return load_inputs(model, data, labelled=True, seed=seed)
        positions = encode(images.classes, model.classes, images.name)
    except UnknownClassError as error:
        if model.classes != numerals(len(model.classes)):
            progress.note(f"Note: the model gets a new head, as it lacks {listing(map(repr, error.names))}.")
        return None
    if model.task.categorical:
        return replace(images, labels=positions[images.labels], classes=model.classes)
    labels = images.labels.new_full((len(images), len(model.classes)), torch.nan)
    return replace(images, labels=labels.index_copy_(1, positions, images.labels), classes=model.classes)


def _check_classes(task: Task, images: Images) -> None:
    if task.categorical and len(images.classes) < 2:
        raise InputError(f"{images.name} has only the class '{images.classes[0]}'; training needs at least two.")
    for names in lookalikes(images.classes):
        progress.note(f"Note: {listing(map(repr, names))} are separate classes. If they are one, rename them.")


def untrained(
    data: Any,
    net: str | Adaptable,
    seed: int,
    new_classes: bool = False,
    task: str | Task | None = None,
    inputs: str | None = None,
) -> tuple[Adaptable, Images]:
    """The model that training starts from, and the data as it takes them."""
    if isinstance(net, Adaptable):
        return _for_classes(net, data, seed, new_classes)
    if not isinstance(net, str):
        hint = " Wrap it first: Adaptable(net, example=batch)." if isinstance(net, nn.Module) else ""
        raise InputError(f"net must be a net's name or an Adaptable, not a {type(net).__name__}.{hint}")
    task = task_named(task or ("segmentation" if net == builtin.SEGMENTER else "classification"))
    if task.spatial:
        net = builtin.SEGMENTER if net == DEFAULT_NET else net
        wanted = preprocessing_of(net)
        images = load_scenes(data, wanted, wanted.size, None, labelled=True, seed=seed)
        wanted = wanted.model_copy(update={"size": cast(Scenes, images).window})
    else:
        wanted = preprocessing_of(net)
        images = load_images(data, wanted, None, labelled=True, seed=seed, coding=task.coding)
    _check_classes(task, images)
    with seeded(CPU, "weights", seed):
        return create(net, images.classes, task, wanted, inputs=inputs), images
