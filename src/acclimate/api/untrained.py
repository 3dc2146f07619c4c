"""The model that training starts from: a new one, or a copy with a head for the data's classes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from torch import nn

from acclimate.backbones.weights import replace_head
from acclimate.data.images import CPU, Images
from acclimate.data.labels import UnknownClassError, lookalikes, numerals
from acclimate.data.loading import load_images
from acclimate.engine.inputs import check_range, load_inputs, load_under
from acclimate.model import Adaptable
from acclimate.model.opening import Size, create, preprocessing_of, task_named, usual_inputs
from acclimate.support import SOURCE, progress
from acclimate.support.errors import InputError, listing
from acclimate.support.seeds import seeded
from acclimate.tasks import Task, task_for, task_of_net
from acclimate.tasks.records import Defaults

DEFAULT_NET = Defaults.net


def heads_of(model: Adaptable) -> tuple[str, ...]:
    heads = model.backbone.heads
    if (
        not heads
        or not heads[0]
        or len(cast(nn.Linear, model.net.get_submodule(heads[0])).weight) != model.backbone.width
    ):
        raise InputError("Fitting a head needs a network that ends in a linear or convolutional layer. Add one.")
    return heads


def _for_classes(original: Adaptable, data: Any, seed: int, new_classes: bool) -> tuple[Adaptable, Images]:
    """A copy of the model with the data's classes, where its own are unknown or may go."""
    model = original.bare()
    generic = original.origin.generic
    if generic:  # how the publisher's masks were numbered says nothing about the user's
        model.readings = {name: reading for name, reading in model.readings.items() if name != "reduce labels"}
    nameless = model.classes == numerals(len(model.classes)) and not original.domain(SOURCE).training
    if not (generic or new_classes or nameless) or not model.task.codec.names_classes:
        return model, load_inputs(model, data, labelled=True, seed=seed)
    images = load_under(model, data, None, labelled=True, seed=seed)
    if not generic and (matched := _under_own_classes(model, data, images, seed)) is not None:
        return model, matched
    _note_lookalikes(images.classes)
    # Outputs without names are taken to follow the sorted class folders, as torchvision's loader has them.
    if generic or not nameless or len(images.classes) != len(model.classes):
        count = model.task.outputs_for(images.classes)
        for path in heads_of(model):
            replace_head(model.net, path, count)
        model.backbone = replace(model.backbone, width=count)
    model.classes = images.classes
    model.know("classes", list(images.classes), "declared", "the training data")
    model.origin = replace(model.origin, generic=False, headless=False)
    return model, images


def _under_own_classes(model: Adaptable, data: Any, images: Images, seed: int) -> Images | None:
    """The images with the model's own classes, unless they have others."""
    try:
        labels = model.task.codec.renumber(images.labels, images.classes, model.classes, images.name)
        if labels is None or isinstance(data, Images):
            return load_inputs(model, data, labelled=True, seed=seed)
    except UnknownClassError as error:
        if error.names and model.classes != numerals(len(model.classes)):
            progress.note(f"Note: the model gets a new head, as it lacks {listing(map(repr, error.names))}.")
        return None
    return replace(images, labels=labels, classes=model.classes)


def _note_lookalikes(classes: Sequence[str]) -> None:
    for names in lookalikes(classes):
        progress.note(f"Note: {listing(map(repr, names))} are separate classes. If they are one, rename them.")


def untrained(
    data: Any,
    net: str | Adaptable,
    seed: int,
    new_classes: bool = False,
    task: str | Task | None = None,
    inputs: str | None = None,
    size: Size | None = None,
) -> tuple[Adaptable, Images]:
    """The model that training starts from, and the data as it takes them."""
    if isinstance(net, Adaptable):
        return _for_classes(net, data, seed, new_classes)
    if not isinstance(net, str):
        hint = " Wrap it first: Adaptable(net, example=batch)." if isinstance(net, nn.Module) else ""
        raise InputError(f"net must be a net's name or an Adaptable, not a {type(net).__name__}.{hint}")
    task_given = task is not None
    task = task_named(task or task_of_net(net) or task_for(None))
    net = task.defaults.net if net == DEFAULT_NET else net
    wanted = preprocessing_of(net, size)
    images = load_images(data, wanted, None, labelled=True, seed=seed, lister=task.list_data)
    wanted = wanted.model_copy(update={"size": tuple(images.stored(slice(1)).shape[2:])})  # a window may have shrunk
    _note_lookalikes(images.classes)
    kind = inputs or usual_inputs(wanted.size if size is None else preprocessing_of(net).size)
    with seeded(CPU, "weights", seed):
        model = create(net, images.classes, task, wanted, inputs=kind)
    check_range(model, images)
    model.know("classes", list(model.classes), "declared", "the training data")
    if inputs is None:
        model.know("inputs", kind, "declared", f"the size of {net}")
    if not task_given:
        model.know("task", task.name, "declared", net)
    if size is not None:
        model.know("input size", list(wanted.size), "given", "--size")
    return model, images
