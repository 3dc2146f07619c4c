"""The model that training starts from: a new one, or a copy with a head for the data's classes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from acclimate.backbones import builtin
from acclimate.backbones.parts import known_parts
from acclimate.backbones.weights import replace_head
from acclimate.data.images import CPU, Images
from acclimate.data.labels import UnknownClassError, lookalikes, numerals
from acclimate.data.loading import load_images
from acclimate.data.matching import (
    CLASS_ORDER,
    LABELS,
    NAMED_BY_POSITION,
    UnknownOrderError,
    is_nameless,
    remembered_order,
)
from acclimate.data.preprocessing import Preprocessing
from acclimate.engine.inference import all_outputs
from acclimate.engine.inputs import check_range, load_inputs, load_under
from acclimate.engine.runtime import Runtime
from acclimate.model import Adaptable
from acclimate.model.description import Description, Given, Origin, Size
from acclimate.model.factories import task_named
from acclimate.model.opening import usual_inputs
from acclimate.model.preparing import described
from acclimate.support import SOURCE, progress
from acclimate.support.errors import InputError, listing
from acclimate.support.readings import ambiguous, readings_of
from acclimate.support.seeds import seeded
from acclimate.tasks import Task, task_for, task_of_net
from acclimate.tasks.records import Defaults

DEFAULT_NET = Defaults.net
ORDER_SAMPLE = 256, 8  # images that show the order of a network's outputs: at least, and for each class
SIGMAS = 3
TRAINING_DATA = "the training data"


def heads_of(model: Adaptable) -> tuple[str, ...]:
    heads = model.backbone.heads
    head: Any = model.net.get_submodule(heads[0]) if heads and heads[0] else None
    if head is None or len(head.weight) != model.backbone.width:
        raise InputError("Fitting a head needs a network that ends in a linear or convolutional layer. Add one.")
    return heads


def _for_classes(original: Adaptable, data: Any, seed: int, new_classes: bool) -> tuple[Adaptable, Images]:
    """Return a copy of the model, and the images. The copy takes the data's classes if its own can be replaced."""
    model = original.bare()
    generic = original.origin.generic
    if generic:  # how the publisher's masks were numbered says nothing about the user's
        model.readings = {name: reading for name, reading in model.readings.items() if name != "reduce labels"}
    nameless = is_nameless(model.classes, model.readings) and not original.domain(SOURCE).training
    if not (generic or new_classes or nameless) or not model.task.codec.names_classes:
        model.origin = replace(model.origin, headless=False)
        return model, load_inputs(model, data, labelled=True, seed=seed)
    images = load_under(model, data, None, labelled=True, seed=seed)
    if nameless and (order := remembered_order(len(model.classes), model.readings)):
        model.classes = order
        nameless = False
    if not generic and (matched := _under_own_classes(model, data, images, seed)) is not None:
        if nameless:  # its outputs take the names of the training data's classes
            model.classes = remembered_order(len(model.classes), matched.readings) or model.classes
            named = readings_of({CLASS_ORDER: list(model.classes)}, "declared", TRAINING_DATA)
            matched = replace(matched, classes=model.classes, readings={**matched.readings, **named})
        return model, matched
    _check_lookalikes(images.classes)
    if not generic and nameless and len(images.classes) == len(model.classes):
        _sort_outputs(model, images, seed)
    else:
        count = model.task.wrapping.outputs_for(images.classes)
        for path in heads_of(model):
            replace_head(model.net, path, count)
        model.backbone = replace(model.backbone, width=count)
        model.readings = {**model.readings, **readings_of({"number of outputs": count}, "declared", TRAINING_DATA)}
    model.name_classes(images.classes, TRAINING_DATA)
    model.origin = replace(model.origin, generic=False, headless=False)
    return model, images


def _under_own_classes(model: Adaptable, data: Any, images: Images, seed: int) -> Images | None:
    """Return the images with labels mapped to the model's classes, or None if the data has other classes."""
    as_many = len(images.classes) == len(model.classes)
    try:
        labels = model.task.codec.renumber(images.labels, images.classes, model.classes, images.name)
        if labels is None or isinstance(data, Images):
            matched = load_inputs(model, data, labelled=True, seed=seed)
            # A few numbered folders are as likely to be new classes.
            by_position = LABELS in matched.readings and matched.readings[LABELS].value == NAMED_BY_POSITION
            return None if by_position and not as_many else matched
    except UnknownOrderError:
        if not as_many:
            raise
        return None
    except UnknownClassError as error:
        if error.names and model.classes != numerals(len(model.classes)):
            progress.note(f"Note: the model gets a new head, as it lacks {listing(map(repr, error.names))}.")
        return None
    readings = {name: reading for name, reading in images.readings.items() if name != CLASS_ORDER}
    return replace(images, labels=labels, classes=model.classes, readings=readings)


def _sort_outputs(model: Adaptable, images: Images, seed: int) -> None:
    """Reorder the head's unnamed outputs to match the data's classes, if predictions clearly show another order."""
    if model.task.codec.form != "one":
        return
    count = len(images.classes)
    sample = images.shuffled(CLASS_ORDER, seed)[: max(ORDER_SAMPLE[0], ORDER_SAMPLE[1] * count)]
    logits = all_outputs(model, SOURCE, sample, Runtime(model.device, bf16=False), seed, 32).logits
    order = _clear_order(sample.labels, model.task.predict(logits).argmax(1), count)
    if order is None:
        return
    for path in heads_of(model):
        head = model.net.get_submodule(path)
        if model.backbone.width == 1:
            replace_head(model.net, path, 1)
            continue
        for tensor in (*head.parameters(), *head.buffers()):
            if tensor.shape[:1] == (count,):
                tensor.data = tensor.data[order]


def _clear_order(labels: Tensor, answers: Tensor, count: int) -> Tensor | None:
    """Return the output index for each class, or None if no order clearly beats the present one.

    Half of the images choose the order. On the others it must win a sign test: wins − losses > 3 √(wins + losses).
    """
    from scipy.optimize import linear_sum_assignment

    confusion = torch.eye(count) / 2  # ties keep their place
    confusion.index_put_((labels[::2], answers[::2]), torch.tensor(1.0), accumulate=True)
    order = torch.from_numpy(linear_sum_assignment(confusion.numpy(), maximize=True)[1])
    right_now = labels[1::2] == answers[1::2]
    right_then = order[labels[1::2]] == answers[1::2]
    wins = int((right_then & ~right_now).sum())
    losses = int((right_now & ~right_then).sum())
    return order if wins - losses > SIGMAS * math.sqrt(wins + losses) else None


def _check_lookalikes(classes: Sequence[str]) -> None:
    for names in lookalikes(classes):
        remedy = "Spell them alike, or give them names that differ by more than case and spacing."
        raise ambiguous(f"The labels {listing(map(repr, names))}", "one class", "several", remedy)


def untrained(
    data: Any,
    net: str | Adaptable,
    seed: int,
    new_classes: bool = False,
    task: str | Task | None = None,
    inputs: str | None = None,
    size: Size | None = None,
) -> tuple[Adaptable, Images]:
    """Return the model that training starts from, and the data loaded as its inputs."""
    if isinstance(net, Adaptable):
        return _for_classes(net, data, seed, new_classes)
    if not isinstance(net, str):
        hint = " Wrap it first: Adaptable(net, example=batch)." if isinstance(net, nn.Module) else ""
        raise InputError(f"net must be a net's name or an Adaptable, not a {type(net).__name__}.{hint}")
    task_given = task is not None
    task = task_named(task or task_of_net(net) or task_for(None))
    net = task.defaults.net if net == DEFAULT_NET else net
    declared = builtin.input_of(net)
    wanted = Preprocessing.parse(declared | Given(size=size).fields, net)
    images = load_images(data, wanted, None, labelled=True, seed=seed, lister=task.annotations.list_data)
    wanted = wanted.model_copy(update={"size": tuple(images.stored(slice(1)).shape[2:])})  # a window may have shrunk
    _check_lookalikes(images.classes)
    kind = inputs or usual_inputs(wanted.size if size is None else declared["size"])

    readings = readings_of(described(wanted), "declared", net)
    readings |= readings_of({"classes": list(images.classes)}, "declared", TRAINING_DATA)
    if inputs is None:
        readings |= readings_of({"inputs": kind}, "default", f"the size of {net}")
    if not task_given:
        readings |= readings_of({"task": task.name}, "declared" if task_of_net(net) else "default", net)
    if size is not None:
        readings |= readings_of({"input size": list(wanted.size)}, "given", "--size")
    with seeded(CPU, "weights", seed):
        module = builtin.build(net, task.wrapping.outputs_for(images.classes))
    description = Description(Origin(net), readings, known_parts(module))
    model = Adaptable(module, preprocessing=wanted, task=task, inputs=kind, _description=description)
    check_range(model, images)
    return model, images
